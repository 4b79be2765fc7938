"""The command line of the benchmarks."""

import argparse
import compileall
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import zero2hf

from . import report
from .arena import Setup
from .inputs import VOCABULARY, Llama
from .measure import BenchmarkError
from .races import RACES


def size(text: str) -> float:
    unit = {"M": 1e6, "B": 1e9}.get(text[-1:].upper())
    return float(text[:-1]) * unit if unit else float(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Race zero2hf against the tools it replaces, on Linux, and print Markdown tables. "
        "For each parameter of --size it needs about 28 bytes of disk, and 20 of RAM to keep the cache warm.",
    )
    parser.add_argument("--size", type=size, default="1.1B", help="parameters (default: %(default)s)")
    parser.add_argument("--stages", type=int, nargs="+", choices=(1, 2, 3), default=[2, 3])
    usual = [name for name, entry in RACES.items() if entry.by_default]
    others = " and ".join(name for name in RACES if name not in usual)
    parser.add_argument("--races", nargs="+", choices=RACES, default=usual, help=f"default: all but {others}")
    parser.add_argument("--ranks", type=count, default=8)
    parser.add_argument(
        "--vocabulary", type=count, default=VOCABULARY, help="grows the two largest tensors, on top of --size"
    )
    parser.add_argument("--repeat", type=count, default=3, help="timings of each contender")
    parser.add_argument("--dir", type=Path, help="a folder on the disk to measure (default: the temporary one)")
    parser.add_argument("--keep", type=Path, help="a folder on that disk that keeps checkpoints for later runs")
    parser.add_argument("--record", type=Path, help="a file to append the races to, for benchmarks.chart")
    return parser.parse_args()


def run_stage(options: argparse.Namespace, stage: int) -> None:
    """One stage's checkpoints at a time, so that they fit on the disk."""

    def temporary(stack: ExitStack) -> Path:
        return Path(stack.enter_context(tempfile.TemporaryDirectory("", "zero2hf-benchmark-", options.dir))).resolve()

    with ExitStack() as for_stage:
        store = options.keep.resolve() if options.keep else temporary(for_stage)
        for name in options.races:
            if RACES[name].at_every_stage or stage == options.stages[-1]:
                print(f"{name}, stage {stage}", file=sys.stderr)
                with ExitStack() as for_race:
                    settings = options.size, options.vocabulary, stage, options.ranks, options.repeat
                    race = RACES[name].race(Setup(temporary(for_race), store, *settings))
                print(f"\n{report.table(race)}\n\n{race.remark}".rstrip(), flush=True)
                if options.record:
                    with options.record.open("a") as file:
                        print(report.record(race), file=file)


def main() -> int:
    options = parse_arguments()
    # transformers imports DeepSpeed, which otherwise logs its choice into the report.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    compileall.compile_dir(Path(zero2hf.__file__).parent, quiet=1)  # as installing does, and has done for the peers
    if options.dir:
        options.dir.mkdir(parents=True, exist_ok=True)
    print(report.header(Llama.of_size(options.size, options.vocabulary), options.repeat), flush=True)
    try:
        for stage in options.stages:
            run_stage(options, stage)
    except BenchmarkError as error:
        print(f"\nerror: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
