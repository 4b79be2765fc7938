"""The race of `zero2hf average` over five steps, against a mean in float64 of what `zero_to_fp32` reads."""

import os
import shutil
from pathlib import Path

from . import compare, inputs, measure
from .arena import PEERS, TOOL, Setup
from .measure import Contender, Race

STEPS = 5


def write_run(run: Path, setup: Setup) -> list[Path]:
    """Stripped steps. Two sets of weights take turns, by hard links, so that the page cache holds them all."""
    steps = [run / f"opt_step-{number}" for number in range(1, STEPS + 1)]
    for seed, step in enumerate(steps[:2]):
        inputs.write_full(step, setup.llama, setup.stage, setup.ranks, seed, with_moments=False)
        (step / "finished-saving").touch()
    for earlier, step in zip(steps, steps[2:], strict=False):
        shutil.copytree(earlier, step, copy_function=os.link)
    return steps


def race(setup: Setup) -> Race:
    run, out = setup.folder / "run", setup.output
    steps = write_run(run, setup)
    peer = Contender("zero_to_fp32, summed in float64", [PEERS / "mean.py", out, *steps], out)
    tool = Contender("zero2hf average", [*TOOL, "average", run, "--last", STEPS, "--output", out], out)
    with compare.Agreement(setup.folder / "kept") as agreement:
        measure.take_turns([peer, tool], run, setup.repeat, agreement.check)
    remark = f"- The two means are equal bit for bit, and zero2hf is {peer.median / tool.median:.2f} times as fast."
    return Race(setup.title(f"average of {STEPS} steps"), [peer, tool], peer, remark)
