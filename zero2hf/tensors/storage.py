"""Where bytes lie."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


@dataclass(frozen=True, eq=False, slots=True)
class SourceFile:
    """A file as it was when its metadata was read."""

    path: Path
    size: int
    modified_ns: int
    inode: int


@dataclass(frozen=True, eq=False, slots=True)
class Storage:
    """A run of bytes in a file, and their CRC-32 if the file records one."""

    file: SourceFile
    name: str
    offset: int
    nbytes: int
    crc: int | None = None


class Read(NamedTuple):
    """The same range of each storage. The results lie end to end, in the order of `storages`."""

    storages: tuple[Storage, ...]
    offset: int
    nbytes: int
