"""Which of a run's steps is newer."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core.location import Location
from zero2hf.errors import CheckpointError
from zero2hf.formats.deepspeed.read.rank_files import FileKind, RankFiles
from zero2hf.formats.deepspeed.read.states import ModelState
from zero2hf.runs.trainers import MEGATRON


def numbers_in_name(location: Location) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", location.step_folder.name)))


@lru_cache(maxsize=4096)
def _step_in(path: Path, modified_ns: int) -> int | None:
    return ModelState(read_torch_file(path)).step


def stored_step(location: Location) -> float:
    """A save that cannot be read is most likely still being written, and so the newest."""
    with suppress(CheckpointError, OSError, IndexError):
        listing = RankFiles.find([location.tag])
        path = listing.paths[(listing.slots(FileKind.MODEL) or listing.slots(FileKind.RANK_MODEL))[0]][0]
        return _step_in(path, os.stat(path).st_mtime_ns) or 0
    return math.inf


def names_give_order(steps: Sequence[Location]) -> bool:
    """They do if they differ in one number only. Names come first because a stored count restarts on some resumes."""
    if all(step.trainer is MEGATRON for step in steps):
        return True
    patterns = {re.sub(r"\d+", "#", step.step_folder.name) for step in steps}
    return (
        len(patterns) == 1 and sum(len(set(each)) > 1 for each in zip(*map(numbers_in_name, steps), strict=True)) <= 1
    )


def oldest_first(steps: Sequence[Location]) -> list[Location]:
    """Steps in different folders are different series, which follow each other."""
    ordered = []
    for folder in sorted({step.step_folder.parent for step in steps}):
        series = sorted(
            (step for step in steps if step.step_folder.parent == folder), key=lambda s: (numbers_in_name(s), s.tag)
        )
        ordered += series if names_give_order(series) else sorted(series, key=stored_step)
    return ordered
