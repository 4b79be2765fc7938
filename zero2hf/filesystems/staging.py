"""Where an output folder's new files wait, and the changes that put them into place and can be taken back."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from zero2hf.errors import Error
from zero2hf.filesystems.files import is_dir, is_file, is_link, lexists
from zero2hf.filesystems.local import (
    descriptor_of,
    move_into_place,
    remove_file,
    sync_folder,
    uninterrupted,
    write_at,
    writing,
)

Undo = list[Callable[[], None]]
_SET_ASIDE = ".replaced-"


class Staging(Protocol):
    """A locked output folder. Names are relative to it, and each change is durable before the next call."""

    @property
    def path(self) -> Path:
        """The folder under which its new files are written."""

    def set_aside(self, names: Sequence[str], undo: Undo) -> None:
        """Take files out of the folder, where it has them."""

    def put(self, names: Sequence[str], small: Iterable[str], undo: Undo) -> None:
        """Put staged files into place. One that is `small` may not be absent at any moment."""

    def overwrite(self, name: str, data: bytes, undo: Undo) -> None:
        """Write a small file that has not been staged."""


@dataclass(frozen=True)
class LocalStaging:
    folder: Path
    path: Path

    def _move(self, source: Path, target: Path, undo: Undo) -> None:
        final = lexists(target)  # what is replaced this way cannot come back
        move_into_place(source, target)
        if final:
            undo.clear()
        else:
            undo.append(partial(move_into_place, target, source))

    def _replace(self, source: Path, target: Path, undo: Undo) -> None:
        if not is_file(target):
            self._move(source, target, undo)
            return
        backup = self.path / f"{_SET_ASIDE}{len(undo)}"
        with writing(target):
            shutil.copyfile(target, backup)
        move_into_place(source, target)
        undo.append(partial(move_into_place, backup, target))

    def set_aside(self, names: Sequence[str], undo: Undo) -> None:
        """Into the staging folder. That is also quick, where deleting a large file is not."""
        going = [self.folder / name for name in names if lexists(self.folder / name)]
        for path in going:
            with writing(path):
                if is_dir(path) and not is_link(path):
                    raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
                movable = os.stat(path.parent).st_dev == os.stat(self.path).st_dev
            if movable:
                self._move(path, self.path / f"{_SET_ASIDE}{len(undo)}", undo)
            else:
                remove_file(path)
        for parent in {path.parent for path in going}:
            sync_folder(parent)

    def put(self, names: Sequence[str], small: Iterable[str], undo: Undo) -> None:
        small = set(small)
        for name in names:
            (self._replace if name in small else self._move)(self.path / name, self.folder / name, undo)
        for parent in {self.folder / above for name in names for above in Path(name).parents}:
            sync_folder(parent)

    def overwrite(self, name: str, data: bytes, undo: Undo) -> None:
        staged = self.path / f".new-{len(undo)}"
        with descriptor_of(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            write_at(descriptor, 0, data)
            os.fsync(descriptor)
        self._replace(staged, self.folder / name, undo)


@contextmanager
def all_or_none() -> Iterator[Undo]:
    undo: Undo = []
    with uninterrupted():
        try:
            yield undo
        except BaseException:
            # In reverse and no further than the first failure, so only through states that were passed before.
            with suppress(Error):
                for take_back in reversed(undo):
                    take_back()
            raise
