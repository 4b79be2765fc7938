"""Parses what many files repeat only once."""

from __future__ import annotations

import hashlib
import pickle
import re
import struct
import threading
from contextlib import suppress
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from zero2hf import limits
from zero2hf.containers.pickles import unpickler
from zero2hf.containers.read_ahead import ReadAhead
from zero2hf.filesystems.files import MALFORMED, LimitExceeded

_SPELLINGS_KEPT = 32  # more than a node has GPUs
_PIECE_BYTES = 2**20
# A device where a storage's identifier has it: between the memo entry of its key and its own.
_DEVICE = re.compile(rb"X[\x05-\x08]\0\0\0(?:cuda|xpu|hpu|npu|mlu|sdaa):\d\d?(?=[qr])")


def _pickled(text: str) -> bytes:
    """As protocol 2 spells it, which is torch's."""
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


class Member(NamedTuple):
    """A pickle, or a lesser record, in a zip."""

    windows: ReadAhead
    name: str
    offset: int
    nbytes: int
    crc: int | None

    def read(self, start: int = 0, crc_before: int = 0) -> bytes:
        """All from `start` on, checked with the help of the CRC-32 of what comes before."""
        if self.nbytes > limits.PICKLE_BYTES:
            raise LimitExceeded("its pickle's size", limits.PICKLE_BYTES)
        data = self.windows.read(self.offset + start, self.nbytes - start)
        if self.crc is not None and zlib_ng.crc32(data, crc_before) != self.crc:
            raise ValueError(f"{self.name} does not match its CRC-32")
        return data


class PickleCache:
    """Equal pickles share one result."""

    def __init__(self) -> None:
        self._roots: dict[object, Any] = {}
        self._lock = threading.Lock()

    def load(self, member: Member) -> Any:
        return self.loads(member.read())

    def loads(self, data: bytes) -> Any:
        digest = hashlib.sha256(data).digest()
        with self._lock:
            if digest not in self._roots:
                self._roots[digest] = unpickler.loads(data)
            return self._roots[digest]


class _Spelling(NamedTuple):
    data: bytes
    crc: int
    beginning: unpickler.Beginning


class AlikePickles(PickleCache):
    """Dictionaries share the entries before the key `first_own` if those are equal but for their devices.

    Those devices all read "cpu" afterwards, so the results are not for writing back.
    """

    def __init__(self, first_own: str) -> None:
        super().__init__()
        self._marker = _pickled(first_own)
        self._beginnings: dict[bytes, unpickler.Beginning] = {}
        self._spellings: list[_Spelling] = []
        self._learning = threading.Lock()  # one pickle at a time is in memory whole, and the next may be like it

    def load(self, member: Member) -> Any:
        if not (spelling := self._recognise(member)):
            with self._learning:
                spelling = self._recognise(member) or self._learn(member.read())
        if spelling:
            key = spelling.beginning, member.read(len(spelling.data), spelling.crc)
            with suppress(*MALFORMED), self._lock:
                if key not in self._roots:
                    self._roots[key] = spelling.beginning.complete(key[1])
                return self._roots[key]
        return super().load(member)

    def _recognise(self, member: Member) -> _Spelling | None:
        """Compares every byte. In pieces that stay in cache, that is many times faster than hashing."""
        candidates = [spelling for spelling in self._spellings if len(spelling.data) <= member.nbytes]
        for start in range(0, member.nbytes, _PIECE_BYTES) if candidates else ():
            piece = member.windows.read(member.offset + start, min(_PIECE_BYTES, member.nbytes - start))
            candidates = [each for each in candidates if each.data.startswith(piece[: len(each.data) - start], start)]
            whole = next((each for each in candidates if len(each.data) <= start + len(piece)), None)
            if whole or not candidates:
                return whole
        return None

    def _learn(self, data: bytes) -> _Spelling | None:
        with suppress(*MALFORMED):
            data = data[: data.index(self._marker)]
            plain = _DEVICE.sub(_pickled("cpu"), data)
            if plain not in self._beginnings:
                self._beginnings[plain] = unpickler.Beginning(plain)
            spelling = _Spelling(data, zlib_ng.crc32(data), self._beginnings[plain])
            self._spellings = [spelling, *self._spellings[: _SPELLINGS_KEPT - 1]]
            return spelling
        return None
