"""Renames in output folders that are taken back if a later one fails."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from zero2hf.errors import OutputError
from zero2hf.filesystems.files import is_dir, is_file, is_link, lexists
from zero2hf.filesystems.local import move_into_place, remove, uninterrupted, writing

_SET_ASIDE = ".replaced-"


class Renames:
    """Changes to output folders that can be taken back."""

    def __init__(self) -> None:
        self.undo: list[tuple[Path, Path]] = []

    def move(self, source: Path, target: Path) -> None:
        final = lexists(target)  # what is replaced this way cannot come back
        move_into_place(source, target)
        if final:
            self.undo.clear()
        else:
            self.undo.append((target, source))

    def set_aside(self, path: Path, staging: Path) -> None:
        """Into the staging folder. That is also quick, where deleting a large file is not."""
        if not lexists(path):
            return
        with writing(path):
            if is_dir(path) and not is_link(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            movable = os.stat(path.parent).st_dev == os.stat(staging).st_dev
        if movable:
            self.move(path, staging / f"{_SET_ASIDE}{len(self.undo)}")
        else:
            remove(path)

    def overwrite(self, source: Path, target: Path) -> None:
        """For a small file that may not be absent at any moment."""
        if not is_file(target):
            self.move(source, target)
            return
        backup = source.with_name(f"{_SET_ASIDE}{len(self.undo)}")
        with writing(target):
            shutil.copyfile(target, backup)
        move_into_place(source, target)
        self.undo.append((backup, target))


@contextmanager
def all_or_none() -> Iterator[Renames]:
    renames = Renames()
    with uninterrupted():
        try:
            yield renames
        except BaseException:
            # In reverse and no further than the first failure, so only through states that were passed before.
            with suppress(OutputError):
                for source, target in reversed(renames.undo):
                    move_into_place(source, target)
            raise
