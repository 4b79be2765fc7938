"""Another node's disk, which the leader of a distributed run reads through the process on that node."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from zero2hf.filesystems.base import LOCAL
from zero2hf.filesystems.ranges import stream_of

Call = Callable[..., Any]  # runs a function with its arguments in the peer's process


def local_part(path: Path) -> Path:
    """The path `HOST#PROCESS:/path` as the node that has it spells it."""
    return path if path.is_absolute() else Path("/", *path.parts[1:])


def _read(path: Path, offset: int, nbytes: int) -> bytes:
    with open(path, "rb") as stream:
        stream.seek(offset)
        return stream.read(nbytes)


@dataclass(frozen=True)
class PeerFileSystem:
    call: Call
    new_files: Mapping[Path, list[str]]  # by folder: those that no process before this one has

    def listing(self, folder: Path) -> list[str]:
        return self.new_files.get(local_part(folder), [])

    def stat(self, path: Path, follow_links: bool = True) -> os.stat_result:
        return cast(os.stat_result, self.call(LOCAL.stat, local_part(path), follow_links))

    def open(self, path: Path) -> tuple[os.stat_result, BinaryIO]:
        status = self.stat(path)
        return status, stream_of(partial(self.call, _read, local_part(path)), status.st_size)
