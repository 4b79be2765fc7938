"""The command line of the benchmarks."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from . import report
from .inputs import VOCABULARY, Llama
from .measure import BenchmarkError
from .races import RACES, Setup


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
        "For each parameter it needs about 24 bytes of disk, and 20 of RAM to keep the cache warm.",
    )
    parser.add_argument("--size", type=size, default="1.1B", help="parameters (default: %(default)s)")
    parser.add_argument("--stages", type=int, nargs="+", choices=(1, 2, 3), default=[2, 3])
    parser.add_argument("--races", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--ranks", type=count, default=8)
    parser.add_argument(
        "--vocabulary", type=count, default=VOCABULARY, help="grows the two largest tensors, on top of --size"
    )
    parser.add_argument("--repeat", type=count, default=1, help="timings of each contender")
    parser.add_argument("--no-recipe", action="store_true", help="skip the slow load-strip-save contender")
    parser.add_argument("--dir", type=Path, help="a folder on the disk to measure (default: the temporary one)")
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    # transformers imports DeepSpeed, which otherwise logs its choice into the report.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    llama = Llama.of_size(options.size, options.vocabulary)
    if options.dir:
        options.dir.mkdir(parents=True, exist_ok=True)
    print(report.header(llama, options.repeat), flush=True)
    for stage in options.stages:
        # One stage's files at a time, so that they fit in the page cache.
        with tempfile.TemporaryDirectory(prefix="zero2hf-benchmark-", dir=options.dir) as folder:
            setup = Setup(Path(folder).resolve(), llama, stage, options.ranks, options.repeat, not options.no_recipe)
            for name in options.races:
                if name == "megatron" and stage != options.stages[0]:  # it has no stages
                    continue
                print(f"{name}, stage {stage}", file=sys.stderr)
                try:
                    race = RACES[name](setup)
                    print(f"\n{report.table(race)}\n\n{race.remark}".rstrip(), flush=True)
                except BenchmarkError as error:
                    print(f"\nerror: {error}", file=sys.stderr)
                    return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
