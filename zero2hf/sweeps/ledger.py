"""What the sweeps and hooks of a run share: who has which step, and which commands have succeeded."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from zero2hf.errors import BusyError, CheckpointError
from zero2hf.filesystems.files import children_of, exists, read_line
from zero2hf.filesystems.local import is_writable, make_folder, remove_if_empty
from zero2hf.filesystems.writes import locked, remove_tree, write_text
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.step import Step

FOLDER = ".zero2hf"
_HELD = "held"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


@dataclass(frozen=True)
class Ledger:
    """A hidden folder outside the steps, which are their trainer's to delete."""

    folder: Path

    @staticmethod
    def of(step: Step, options: SweepOptions) -> Ledger:
        location = step.location
        is_beside_steps = step.run.is_relative_to(location.step_folder.parent)
        folder = (location.home if is_beside_steps else step.run) / FOLDER
        if options.output and not is_writable(folder):  # someone else's run, or one that may be
            fixed_start = options.output.partition("{")[0]
            return Ledger(options.path_of(fixed_start + "_").parent / FOLDER)
        return Ledger(folder)

    def claim(self, name: str) -> AbstractContextManager[object]:
        make_folder(self.folder)
        lock = self.folder / f"{_digest(name)}.lock"
        return locked(lock, f"Another sweep has {name}, by the lock {lock}.")

    @contextmanager
    def claims(self, names: Iterable[str]) -> Iterator[None]:
        with ExitStack() as held:
            for name in names:
                held.enter_context(self.claim(name))
            yield

    def _file_of(self, key: str) -> Path:
        return self.folder / f"{_digest(key)}.done"

    def record(self, key: str, value: str) -> None:
        write_text(self._file_of(key), _digest(value))

    def has_record(self, key: str) -> bool:
        return exists(self._file_of(key))

    def matches(self, key: str, value: str) -> bool:
        with suppress(CheckpointError):
            return read_line(self._file_of(key)) == _digest(value)
        return False

    def holding_folder(self, owner: str) -> Path:
        """Where a hook keeps links to the steps that it has yet to convert, for as long as it claims `owner`."""
        return self.folder / _HELD / owner

    def clear_abandoned(self) -> None:
        """Let go of the steps that a killed hook was holding."""
        for folder in children_of(self.folder / _HELD):
            with suppress(BusyError), self.claim(folder.name):
                remove_tree(folder)
        remove_if_empty(self.folder / _HELD)
