"""The command line of the sweep."""

import argparse
import fnmatch
import functools
import os
import shutil
import sys
import tempfile
from pathlib import Path

import transformers

from . import forks, report, trial
from .outcome import Verdict

# These run once before any fork, so that the forks inherit what the libraries import lazily.
WARM_UP = ("idefics3", "deepseek_v3")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.architecture_sweep",
        description="Compare zero2hf with save_pretrained for every model type. Exits 1 if any is WRONG.",
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types, such as 'qwen*'")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--stage", type=int, choices=(2, 3), help="default: half of the types each")
    parser.add_argument("--report", type=Path, default=Path("build/architecture_sweep.md"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the files of types that do not match")
    parser.add_argument("--build-only", action="store_true", help="only find out which types can be built")
    options = parser.parse_args()
    known = sorted(transformers.CONFIG_MAPPING.keys())
    options.types = [name for name in known if any(fnmatch.fnmatch(name, p) for p in options.patterns)]
    if not options.types:
        parser.error("no model type matches")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def main() -> int:
    options = parse_arguments()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    run = functools.partial(trial.run, stage=options.stage, build_only=options.build_only)
    outcomes = {}
    with tempfile.TemporaryDirectory(prefix="architecture-sweep-") as root:
        for model_type in WARM_UP:
            list(run(model_type, Path(root, "warm-up", model_type)))
        for model_type, outcome in forks.run_all(run, options.types, Path(root), options.jobs):
            outcomes[model_type] = outcome
            if outcome.verdict not in (Verdict.MATCH, Verdict.BUILT):
                position = f"[{len(outcomes)}/{len(options.types)}]"
                print(position, model_type, f"{outcome.verdict.value}: {outcome.detail}", file=sys.stderr)
            if options.keep and outcome.verdict is not Verdict.MATCH:
                shutil.copytree(Path(root, model_type), options.keep / model_type, dirs_exist_ok=True)
            shutil.rmtree(Path(root, model_type))
    options.report.parent.mkdir(parents=True, exist_ok=True)
    options.report.write_text(f"{report.summary(outcomes)}\n\n{report.table(outcomes)}\n")
    print(f"{report.summary(outcomes)}\nThe report is in {options.report}.")
    return int(any(outcome.verdict is Verdict.WRONG for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
