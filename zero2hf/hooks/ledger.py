"""What the sweeps of a run share: who has which step, and which commands have succeeded."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from zero2hf.errors import BusyError
from zero2hf.filesystems.local import nearest_existing, writing

FOLDER = ".zero2hf"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


@dataclass(frozen=True)
class Ledger:
    """It lies outside the steps, which are their trainer's to delete."""

    folder: Path

    @staticmethod
    def of(run: Path, output: str | None) -> Ledger:
        if output and not os.access(nearest_existing(run / FOLDER), os.W_OK):  # someone else's run
            return Ledger(Path(os.path.dirname(output.partition("{")[0]), FOLDER))
        return Ledger(run / FOLDER)

    @contextmanager
    def claim(self, name: str) -> Iterator[None]:
        """The kernel drops the lock when its holder dies, so no claim needs an age to count as stale."""
        import filelock

        lock = filelock.FileLock(self.folder / f"{_digest(name)}.lock", timeout=0)
        with writing(self.folder):
            os.makedirs(self.folder, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise BusyError(f"Another sweep has {name}, by the lock {lock.lock_file}.") from None
        try:
            yield
        finally:
            lock.release()

    def workplace(self, name: str) -> Path:
        """For whoever holds the claim on `name`."""
        return self.folder / f"{_digest(name)}.partial"

    def has_done(self, deed: str, state: str) -> bool:
        with suppress(OSError):
            return (self.folder / f"{_digest(deed)}.done").read_bytes() == _digest(state).encode()
        return False

    def record(self, deed: str, state: str) -> None:
        with writing(self.folder):
            (self.folder / f"{_digest(deed)}.done").write_text(_digest(state))
