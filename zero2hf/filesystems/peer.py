"""Folders on other nodes' disks, which the leader of a distributed run reads through its peers.

A path on such a folder is spelled `HOST#PROCESS:/path`. It is relative, so nothing local can be mistaken for it.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from zero2hf.tensors import SourceFile


class Peer(Protocol):
    """Each call raises `OSError` as it would on the peer."""

    def listing(self, path: Path) -> list[str]: ...

    def status(self, path: Path) -> tuple[int, int, int]:
        """Size, time of modification and inode of a regular file."""

    def read(self, path: Path, offset: int, nbytes: int) -> bytes: ...


_peers: dict[str, Peer] = {}


@contextmanager
def mounted(peers: Mapping[str, Peer]) -> Iterator[None]:
    _peers.update(peers)
    try:
        yield
    finally:
        for label in peers:
            del _peers[label]


def remote_path(label: str, path: Path) -> Path:
    return Path(f"{label}{path}")


def local_part(path: Path) -> Path:
    """The path as the node that has it spells it."""
    return path if path.is_absolute() else Path("/", *path.parts[1:])


def peer_of(path: str | os.PathLike[str]) -> Peer | None:
    return _peers.get(os.fspath(path).partition("/")[0]) if _peers else None


class RemoteFile(io.RawIOBase):
    def __init__(self, peer: Peer, path: Path) -> None:
        self._peer, self._path, self._position = peer, local_part(path), 0
        self.file = SourceFile(path, *peer.status(self._path))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def pread(self, nbytes: int, offset: int) -> bytes:
        return self._peer.read(self._path, offset, nbytes)

    def readinto(self, buffer: Any) -> int:
        data = self.pread(len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
