"""A step that its trainer may be writing, overwriting or deleting at any moment, and what became of it."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from zero2hf.core.location import Location
from zero2hf.core.results import Push
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.buckets.file_system import forget_listings
from zero2hf.filesystems.files import exists, list_folder, modified_ns, stat_of
from zero2hf.formats import source_class
from zero2hf.runs.steps import entries_in, step_number
from zero2hf.sweeps.options import SweepOptions
from zero2hf.text import fill

_QUIET_SECONDS = 600  # the longest pause in the writing of a save
_WORDS = {"dry run": "would be converted", "saving": "still being saved", "deleted": "deleted before it was done"}


@dataclass(frozen=True)
class Step:
    """One model's save, in the folder that is being swept."""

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
        return {"step": self.name if self.number is None else self.number, "name": self.name}

    def output(self, options: SweepOptions) -> Path:
        return options.path_of(fill(options.output, self.fields)) if options.output else self.location.default_output

    def branch(self, options: SweepOptions) -> tuple[str, str] | None:
        """The repository and the revision that it would be pushed to."""
        hub = options.conversion.hub
        return (fill(hub.push_to_hub, self.fields), fill(hub.revision, self.fields)) if hub.push_to_hub else None


@dataclass(frozen=True)
class Role:
    """What a step's place in its run means for it."""

    runs_command: bool = True
    pushes: bool = True
    is_leading: bool = False  # a command that names no step must end with it
    is_surplus: bool = False  # `--keep` has no room for its export
    is_gone: bool = False  # only its export is left
    spared: str | None = None  # why it must not be stripped or deleted, besides what `Retention` knows


@dataclass(frozen=True)
class SweptStep:
    """What became of one step."""

    status: Literal["converted", "already converted", "dry run", "saving", "deleted", "diverged", "failed"]
    checkpoint: Path
    step: int | None = None
    """The number in its name."""
    output_dir: Path | None = None
    """The export, if there is one: the model's folder, or else the adapter's."""
    stripped: bool = False
    """Whether this sweep stripped it, or with `dry_run` would."""
    error: str | None = None
    push: Push | None = None
    checkpoint_deleted: bool = False
    """By this sweep, or with `dry_run` it would be; likewise `export_deleted`."""
    export_deleted: bool = False
    spared: str | None = None
    """What `keep` or `delete_checkpoints` left, and why."""

    @property
    def is_bad(self) -> bool:
        return self.status in ("failed", "diverged")

    def __str__(self) -> str:
        done = {
            str(self.push): self.push,
            "stripped": self.stripped,
            "checkpoint deleted": self.checkpoint_deleted,
            "export deleted": self.export_deleted,
        }
        words = ", ".join([_WORDS.get(self.status, self.status), *filter(done.get, done)])
        detail = self.error or self.output_dir
        return (
            f"{self.checkpoint}: {words}"
            + (f": {detail}" if detail else "")
            + (f" ({self.spared})" * bool(self.spared))
        )


@dataclass(frozen=True)
class StepSnapshot:
    """A step's files at one moment."""

    saved: dict[Path, tuple[int, int]]  # the size and time of each file of the save
    beside: frozenset[str]  # what else the step's folder holds

    @staticmethod
    def of(step: Step) -> StepSnapshot:
        saved, beside, location = {}, [], step.location
        forget_listings()
        with suppress(CheckpointError):  # it is being deleted
            for path in entries_in(location.tag):
                if status := stat_of(path) or stat_of(path, follow_links=False):
                    saved[path] = status.st_size, status.st_mtime_ns
            # In a run's own folder, other steps come and go.
            beside = [] if location.step_folder == step.run else list_folder(location.step_folder)
        return StepSnapshot(saved, frozenset(beside))

    def has_shrunk_to(self, later: StepSnapshot) -> bool:
        return not (later.saved and self.saved.keys() <= later.saved.keys() and self.beside <= later.beside)

    def still_holds(self, step: Step) -> bool:
        now = StepSnapshot.of(step)
        return now.saved == self.saved and not self.has_shrunk_to(now)

    def looks_unfinished(self, location: Location, is_patient: bool) -> bool:
        """Written just now, and without a marker. With `is_patient`, an older marker counts as none."""
        newest = max((modified for _, modified in self.saved.values()), default=0)
        markers = [location.step_folder.parent / name for name in source_class(location.format or "").pointers]
        if location.trainer.finished:
            markers = [location.step_folder / location.trainer.finished]
        if any(exists(marker) and (not is_patient or modified_ns(marker) >= newest) for marker in markers):
            return False
        return time.time() - newest / 1e9 < _QUIET_SECONDS
