"""The command line: `python -m tests.corpus.generator [PATTERN ...] --output DIR`."""

from __future__ import annotations

import argparse
import fnmatch
import importlib.util
import json
import sys
import time
from pathlib import Path

from .cpu import deepspeed  # isort: split

import transformers

from . import cases, extra_cases, run_cases
from .build import build
from .case import CURRENT, Case
from .describe import judge
from .forks import in_forks

SETS = {"zero": cases.CASES, "zero-extra": extra_cases.CASES, "zero-runs": run_cases.CASES}


def unmet_need(case: Case) -> str | None:
    if case.release != deepspeed.__version__:
        return f"DeepSpeed {case.release}"
    if not transformers.__version__.startswith(f"{case.transformers}."):
        return f"transformers {case.transformers}"
    for name in case.needs:
        if not importlib.util.find_spec(name):
            return name
    if "trl" in case.needs and not hasattr(importlib.import_module("trl"), "AutoModelForCausalLMWithValueHead"):
        return "a release of trl that has the value head"
    return None


def make(case: Case, folder: Path, judge_only: bool) -> None:
    started = time.monotonic()
    if not judge_only:
        build(case, folder)
    if deepspeed.__version__ == CURRENT:
        in_forks(judge, cwd=folder)
    verdict = json.loads((folder / "case.json").read_text())["stock"]
    print(f"{case.name} ({time.monotonic() - started:.1f} s): {verdict}")


def main() -> int:
    parser = argparse.ArgumentParser(description="Write tiny DeepSpeed checkpoints.")
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN", help="globs on case names")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="gets one folder per case")
    parser.add_argument("--set", choices=SETS, help="only the cases of this archive")
    parser.add_argument("--judge", action="store_true", help="only fill in `stock` in existing cases")
    options = parser.parse_args()
    known = SETS[options.set] if options.set else [case for group in SETS.values() for case in group]
    chosen = [case for case in known if any(fnmatch.fnmatch(case.name, p) for p in options.patterns)]
    if not chosen:
        parser.error("no case matches")
    failures = 0
    for case in chosen:
        folder = options.output.resolve() / case.name
        if options.judge and not folder.exists():
            continue
        if not options.judge and (need := unmet_need(case)):
            print(f"{case.name} skipped: needs {need}")
            continue
        try:
            make(case, folder, options.judge)
        except ChildProcessError as error:
            failures += 1
            print(f"{case.name} FAILED, {error}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
