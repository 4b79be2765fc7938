"""Prints a line of JSON for each seed, and then the counts. The status is 1 if any draw was wrong."""

import argparse
import gc
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.corpus.generator import cpu  # noqa: F401  (before torch and transformers)
from tests.corpus.generator.forks import in_forks, run_ranks

from . import drawing, judging, training

RANKS = 2
TIMEOUT_SECONDS = 40  # some methods hang at stage 3


def run(seed: int, folder: Path) -> dict:
    """Each part runs in a fork, so that no draw leaves anything to the next."""
    folder.mkdir(parents=True)
    in_forks(drawing.write_draw, [(seed,)], cwd=folder)
    draw = drawing.Draw.read(folder)
    try:
        run_ranks(training.train, RANKS, draw, cwd=folder, timeout=TIMEOUT_SECONDS)
    except ChildProcessError as error:
        verdict = {"outcome": judging.UNTRAINABLE, "why": str(error).strip()[-300:]}
    else:
        in_forks(judging.write_verdict, [(draw,)], cwd=folder)
        verdict = json.loads((folder / "verdict.json").read_text())
    return {"seed": seed} | verdict | {"draw": vars(draw)}


def seeds_in(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.live.draws")
    parser.add_argument("seeds", nargs="+", type=seeds_in, help="such as 7, or 0-299")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave each draw's files in FOLDER/SEED")
    arguments = parser.parse_args()
    gc.freeze()  # or each fork copies the libraries' objects as it collects
    counts: Counter[str] = Counter()
    with os.fdopen(os.dup(1), "w") as report:
        os.dup2(2, 1)  # the libraries log to stdout
        for seed in (seed for seeds in arguments.seeds for seed in seeds):
            with tempfile.TemporaryDirectory() as scratch:
                result = run(seed, (arguments.keep or Path(scratch)).resolve() / str(seed))
            counts[result["outcome"]] += 1
            print(json.dumps(result), file=report, flush=True)
        print(json.dumps(counts), file=report)
    return 1 if counts[judging.WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
