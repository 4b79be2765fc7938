"""Steps that their trainer may be writing, overwriting or deleting at any moment."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from zero2hf.core.location import Location
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import is_link, real_path
from zero2hf.formats.megatron.folders import TRACKER
from zero2hf.hooks.sweep_options import fill
from zero2hf.runs.locate import step_number, steps_of_run
from zero2hf.runs.trainers import MEGATRON

_LISTINGS = 5
_QUIET_SECONDS = 600  # the longest pause in the writing of a save


@dataclass(frozen=True)
class Step:
    run: Path
    location: Location

    @property
    def name(self) -> str:
        """Its path in the run, which no other step has."""
        location = self.location
        is_alone = not location.siblings and self.run in location.step_folder.parents
        return os.path.relpath(location.step_folder if is_alone else location.tag, self.run)

    @property
    def number(self) -> int | None:
        return step_number(self.location)

    @property
    def fields(self) -> dict[str, object]:
        number = self.name if self.number is None else self.number
        return {"step": number, "name": self.name}

    def output(self, pattern: str | None) -> Path:
        return Path(fill(pattern, self.fields)) if pattern else self.location.default_output


def list_steps(run: Path) -> list[Step]:
    """Newest first, and each once, however many links lead to it."""
    for _ in range(_LISTINGS - 1):
        with suppress(CheckpointError):  # a folder went while it was being listed
            found = steps_of_run(run)
            break
    else:
        found = steps_of_run(run)
    links_last = sorted(found, key=lambda location: is_link(location.step_folder))
    real = {real_path(location.tag): location for location in reversed(links_last)}
    kept = set(real.values())
    return [Step(run, location) for location in reversed(found) if location in kept]


@dataclass(frozen=True)
class StepSnapshot:
    """A step's files at one moment."""

    saved: dict[str, tuple[int, int]]  # the size and time of each file of the save
    beside: frozenset[str]  # what else the step's folder holds

    @staticmethod
    def at(step: Step) -> StepSnapshot:
        saved, folder = {}, step.location.step_folder
        for parent, subfolders, names in os.walk(step.location.tag):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            for path in (os.path.join(parent, name) for name in names if not name.startswith(".")):
                with suppress(OSError):
                    status = os.stat(path)
                    saved[path] = status.st_size, status.st_mtime_ns
        beside: list[str] = []
        with suppress(OSError):
            beside = [] if folder == step.run else os.listdir(folder)  # in a run, other steps come and go
        return StepSnapshot(saved, frozenset(name for name in beside if not name.startswith(".")))

    def has_shrunk_to(self, later: StepSnapshot) -> bool:
        return not (later.saved and self.saved.keys() <= later.saved.keys() and self.beside <= later.beside)

    def still_holds(self, step: Step) -> bool:
        now = StepSnapshot.at(step)
        return now.saved == self.saved and not self.has_shrunk_to(now)

    def looks_unfinished(self, location: Location) -> bool:
        """Written just now, and after any marker: a first save has none yet, and one that overwrites has an old one."""
        newest = max((modified for _, modified in self.saved.values()), default=0)
        marker = location.trainer.finished
        pointer = TRACKER if location.trainer is MEGATRON else "latest"
        with suppress(OSError):
            if (
                os.stat(location.step_folder / marker if marker else location.tag.parent / pointer).st_mtime_ns
                >= newest
            ):
                return False
        return time.time() - newest / 1e9 < _QUIET_SECONDS
