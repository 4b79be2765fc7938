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

_PREFIXES_KEPT = 32  # more than a node has GPUs
_COMPARED_BYTES = 2**18  # stays in cache from the read to the comparison
# A device where a storage's identifier has it: between the memo entry of its key and its own.
_DEVICE = re.compile(rb"X[\x05-\x08]\0\0\0(?:cuda|xpu|hpu|npu|mlu|sdaa):\d\d?(?=[qr])")


def _pickled(text: str) -> bytes:
    """A string as protocol 2 spells it, which is torch's."""
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


class ZipRecord(NamedTuple):
    """A pickle, or a lesser record, in a zip."""

    source: ReadAhead
    name: str
    offset: int
    nbytes: int
    crc: int | None

    def read(self, start: int = 0, crc_before: int = 0) -> bytes:
        """All from `start` on, checked with the help of the CRC-32 of what comes before."""
        if self.nbytes > limits.PICKLE_BYTES:
            raise LimitExceeded("its pickle's size", limits.PICKLE_BYTES)
        data = self.source.read(self.offset + start, self.nbytes - start)
        if self.crc is not None and zlib_ng.crc32(data, crc_before) != self.crc:
            raise ValueError(f"{self.name} does not match its CRC-32")
        return data


class PickleCache:
    """Parses pickles. Equal ones share one result."""

    def __init__(self) -> None:
        self._roots: dict[object, Any] = {}
        self._lock = threading.Lock()

    def load(self, member: ZipRecord) -> Any:
        return self.loads(member.read())

    def loads(self, data: bytes) -> Any:
        digest = hashlib.sha256(data).digest()
        with self._lock:
            if digest not in self._roots:
                self._roots[digest] = unpickler.loads(data)
            return self._roots[digest]


class _Prefix(NamedTuple):
    """The start of a pickle as one GPU's ranks write it, and the result that all GPUs share."""

    data: bytes
    crc: int
    parsed: unpickler.ParsedPrefix


class PrefixCache(PickleCache):
    """A cache in which dictionaries share their entries before the key `first_own`, if only devices differ.

    Those devices all read "cpu" afterwards, so the results are not for writing back.
    """

    def __init__(self, first_own: str) -> None:
        super().__init__()
        self._marker = _pickled(first_own)
        self._parsed: dict[bytes, unpickler.ParsedPrefix] = {}
        self._prefixes: list[_Prefix] = []
        self._parsing = threading.Lock()  # one pickle at a time is in memory whole, and the next may be like it

    def load(self, member: ZipRecord) -> Any:
        if not (prefix := self._known_prefix(member)):
            with self._parsing:
                prefix = self._known_prefix(member) or self._parse_prefix(member.read())
        if prefix:
            key = prefix.parsed, member.read(len(prefix.data), prefix.crc)
            with suppress(*MALFORMED), self._lock:
                if key not in self._roots:
                    self._roots[key] = prefix.parsed.complete(key[1])
                return self._roots[key]
        return super().load(member)

    def _known_prefix(self, member: ZipRecord) -> _Prefix | None:
        """The prefix that a pickle starts with. Comparing all bytes is many times faster than hashing them."""
        candidates = [prefix for prefix in self._prefixes if len(prefix.data) <= member.nbytes]
        for start in range(0, member.nbytes, _COMPARED_BYTES) if candidates else ():
            data = memoryview(member.source.read(member.offset + start, min(_COMPARED_BYTES, member.nbytes - start)))
            candidates = [each for each in candidates if each.data.startswith(data[: len(each.data) - start], start)]
            whole = next((each for each in candidates if len(each.data) <= start + len(data)), None)
            if whole or not candidates:
                return whole
        return None

    def _parse_prefix(self, data: bytes) -> _Prefix | None:
        with suppress(*MALFORMED):
            data = data[: data.index(self._marker)]
            plain = _DEVICE.sub(_pickled("cpu"), data)
            if plain not in self._parsed:
                self._parsed[plain] = unpickler.ParsedPrefix(plain)
            prefix = _Prefix(data, zlib_ng.crc32(data), self._parsed[plain])
            self._prefixes = [prefix, *self._prefixes[: _PREFIXES_KEPT - 1]]
            return prefix
        return None
