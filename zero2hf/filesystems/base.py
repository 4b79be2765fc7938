"""What a file system must offer for reading, and which one a path belongs to."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from zero2hf.filesystems.buckets.file_system import BUCKETS
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.ranges import BUFFER_BYTES


class FileSystem(Protocol):
    """A place that checkpoints are read from. Each call raises `OSError` as a local disk would.

    A failure that does not show whether the file is there raises `BucketError`.
    """

    def listing(self, folder: Path) -> list[str]: ...

    def stat(self, path: Path, follow_links: bool = True) -> os.stat_result: ...

    def open(self, path: Path) -> tuple[os.stat_result, BinaryIO]:
        """The status of a file as it was opened, and a stream of it."""


class LocalFileSystem:
    def listing(self, folder: Path) -> list[str]:
        return os.listdir(folder)

    def stat(self, path: Path, follow_links: bool = True) -> os.stat_result:
        return os.stat(path, follow_symlinks=follow_links)

    def open(self, path: Path) -> tuple[os.stat_result, BinaryIO]:
        stream = open(path, "rb", BUFFER_BYTES)  # noqa: SIM115 - the caller closes it
        return os.fstat(stream.fileno()), stream


LOCAL = LocalFileSystem()
_mounted: dict[str, FileSystem] = {}


@contextmanager
def mounted(file_systems: Mapping[str, FileSystem]) -> Iterator[None]:
    """Serve the paths `LABEL/...` from other file systems. They are relative, so no local path looks like one."""
    _mounted.update(file_systems)
    try:
        yield
    finally:
        for label in file_systems:
            del _mounted[label]


def file_system_of(path: str | os.PathLike[str]) -> FileSystem:
    if in_bucket(path):
        return BUCKETS
    return _mounted.get(os.fspath(path).partition("/")[0], LOCAL) if _mounted else LOCAL


def is_local(path: str | os.PathLike[str]) -> bool:
    return file_system_of(path) is LOCAL
