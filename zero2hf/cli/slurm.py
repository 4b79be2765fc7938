"""`zero2hf slurm`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from zero2hf.cli import sweep
from zero2hf.cli.arguments import flag, option
from zero2hf.filesystems.files import absolute
from zero2hf.hooks.slurm import job_script, submit
from zero2hf.hooks.sweep_options import SweepOptions, check_last
from zero2hf.text import flag_of

SUMMARY = "queue a SLURM job that sweeps a run when training has ended, however it ends"
ALWAYS_PRINTS = True


@dataclass(frozen=True)
class Submission:
    job_id: str | None
    """`None` if the script was only printed."""
    after: str | None
    script: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s submit RUN_DIR [--after JOBID] [--print] [options of sweep] [options of sbatch]"
    parser.epilog = "Any other option goes to sbatch. --output is the sweep's; name the job's log with -o."
    parser.add_argument("action", choices=("submit",), help=argparse.SUPPRESS)
    option(parser, "--after", metavar="JOBID", help="the job to wait for (default: the one that this runs in)")
    flag(parser, "--print", "show the job's script instead of submitting it")
    sweep.add_run_options(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    known, others = parser.parse_known_args(words)
    if others and list(words).index(others[0]) < list(words).index(known.run_dir):
        parser.error(f"give sbatch's options, such as {others[0]}, after RUN_DIR")
    known.sbatch_options = [word for word in others if word != "--"]
    return known


def _as_words(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        spelled = "--import" if name == "imports" else flag_of(name)
        for each in value if isinstance(value, list) else [value]:
            if each is not None and each is not False:
                yield spelled if each is True else f"{spelled}={each}"


def run(options: dict[str, Any]) -> Submission:
    del options["action"], options["progress"]
    run_dir, sbatch_options, after = (options.pop(key) for key in ("run_dir", "sbatch_options", "after"))
    only_prints = any([options.pop("print"), options.pop("dry_run")])
    words = list(_as_words(options))

    # Now, and not when training is over.
    check_last(last := options.pop("last"))
    SweepOptions.parse(options.pop("output"), last != 1, options.pop("then"), options.pop("strip"), options)

    after = os.environ.get("SLURM_JOB_ID") if after is None else after
    command = [sys.executable, "-m", "zero2hf", "sweep", str(absolute(run_dir)), *words]
    script = job_script(command, after, sbatch_options)
    return Submission(None if only_prints else submit(script, sbatch_options), after, script)


def describe(result: Submission) -> Iterator[str]:
    if result.job_id is None:
        yield from result.script.splitlines()
    else:
        yield f"Submitted job {result.job_id}" + (f", to run when job {result.after} has ended" if result.after else "")
