"""A stream of a file that is read by ranges, from a bucket or another node."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any, BinaryIO

BUFFER_BYTES = 2**16
_MOST_AHEAD = 16 * 2**20
ReadRange = Callable[[int, int], bytes]  # from an offset and a length


class _RangeFile(io.RawIOBase):
    def __init__(self, read: ReadRange, size: int) -> None:
        self._read, self._size = read, size
        self._position = self._held_from = 0
        self._held = b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def pread(self, nbytes: int, offset: int) -> bytes:
        nbytes = min(nbytes, self._size - offset)
        return self._read(offset, nbytes) if nbytes > 0 else b""

    def readall(self) -> bytes:
        data = self.pread(self._size, self._position)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        """While reads follow each other, each request asks for twice as much as the last."""
        if not 0 <= (at := self._position - self._held_from) < len(self._held):
            ahead = min(2 * len(self._held), _MOST_AHEAD) if at == len(self._held) else 0
            self._held, self._held_from, at = self.pread(max(len(buffer), ahead), self._position), self._position, 0
        data = memoryview(self._held)[at : at + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def stream_of(read: ReadRange, size: int) -> BinaryIO:
    return io.BufferedReader(_RangeFile(read, size), BUFFER_BYTES)
