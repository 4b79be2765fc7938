"""How long streaming holds the GIL. All threads together can go no faster than that allows, on any number of cores."""

import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

from . import measure
from .arena import TOOL, Checkpoint, Setup
from .measure import BenchmarkError, Race

SAMPLES_A_SECOND = 1000


def _seconds_held(checkpoint: Checkpoint, setup: Setup) -> float:
    """By py-spy's samples. Those that it could not read count as held."""
    measure.warm(checkpoint.masters)
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--nonblocking", "--format", "raw"]
    spy += ["--rate", SAMPLES_A_SECOND, "--output", setup.folder / "samples", "--", sys.executable, *TOOL]
    command = [*spy, checkpoint.step, setup.output, "--raw", "--quiet"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if not (counts := re.search(r"Samples: (\d+) Errors: (\d+)", done.stdout)) or not setup.output.exists():
        raise BenchmarkError(f"py-spy failed:\n{done.stderr[-3000:]}")
    shutil.rmtree(setup.output)
    return (int(counts[1]) + int(counts[2])) / SAMPLES_A_SECOND


def race(setup: Setup) -> Race:
    """What a model twice as large takes more, which leaves start-up out."""
    small, large = setup.checkpoint(), setup.checkpoint(2)
    gigabytes = 4 * (large.parameters - small.parameters) / 1e9
    found = [(_seconds_held(large, setup) - _seconds_held(small, setup)) / gigabytes for _ in range(setup.repeat)]
    each = ", ".join(f"{1000 * seconds:.0f}" for seconds in found)
    remark = f"- The GIL is held for {1000 * statistics.median(found):.0f} ms for each GB of masters ({each})."
    return Race(setup.title("gil"), [], None, remark)
