"""Finds the members of an uncompressed zip.

`zipfile` does not tell where a member's bytes begin, and rejects what torch saves without CRCs.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import add
from typing import NamedTuple

from zero2hf import limits
from zero2hf.containers.read_ahead import ReadAhead
from zero2hf.filesystems.files import LimitExceeded

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR64 = struct.Struct("<4sIQI")
LOCAL_MAGIC, CENTRAL_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"
END64_MAGIC, LOCATOR64_MAGIC = b"PK\x06\x06", b"PK\x06\x07"
IN_ZIP64 = 0xFFFFFFFF  # the value is in the member's zip64 field

_ENTRY = struct.Struct("<4s6xH4x3I3H8xI")  # what is needed of CENTRAL
_HEADER = struct.Struct("<4s22x2H")  # and of LOCAL

Extent = tuple[int, int, int | None]  # of a member: its offset in the file, its size and its CRC-32
_LONG_ENTRY = 1024
_TEMPLATES_KEPT = 8  # a save has one for each length of a rank's number


class Directory(NamedTuple):
    """Where a zip's members lie."""

    folder: str  # the one at the top
    extents: dict[str, Extent]  # by the name inside it


class _DirectoryEntry(NamedTuple):
    name: bytes
    header: int  # its offset in the file
    nbytes: int
    crc: int
    lengths: tuple[int, int, int]  # of its name, extra field and comment in the directory


def _widen(values: list[int], extra: bytes) -> list[int]:
    """`values`, with those that overflowed taken from the zip64 field in `extra`."""
    at = 0
    while True:
        kind, length = struct.unpack_from("<2H", extra, at)
        if kind == 1:
            wide = list(struct.unpack_from(f"<{values.count(IN_ZIP64)}Q", extra, at + 4))
            return [wide.pop(0) if value == IN_ZIP64 else value for value in values]
        at += 4 + length


class Zip:
    """The zip that takes up `size` bytes from `start` in a file."""

    def __init__(self, source: ReadAhead, size: int, start: int = 0) -> None:
        self._windows, self._size, self._start = source, size, start
        self.count, self._directory_bytes, self._directory_offset = self._find_directory()
        if self.count > limits.ENTRIES:
            raise LimitExceeded("its number of zip members", limits.ENTRIES)
        if self._directory_bytes > limits.HEADER_BYTES:
            raise LimitExceeded("the size of its zip directory", limits.HEADER_BYTES)
        if self._directory_offset + self._directory_bytes > size:
            raise ValueError("its zip directory lies beyond its end")

    def _read(self, offset: int, nbytes: int) -> bytes:
        return self._windows.read(self._start + offset, nbytes)

    def _find_directory(self) -> tuple[int, int, int]:
        length = min(self._size, 0xFFFF + END.size + LOCATOR64.size)
        tail = self._read(self._size - length, length)
        at = tail.rfind(END_MAGIC, 0, length - END.size + len(END_MAGIC))
        if at < 0:
            raise ValueError("its zip directory is missing, so it was truncated or is still being written")
        if at < LOCATOR64.size or not tail.startswith(LOCATOR64_MAGIC, at - LOCATOR64.size):
            return END.unpack_from(tail, at)[4:7]
        record = END64.unpack(self._read(LOCATOR64.unpack_from(tail, at - LOCATOR64.size)[2], END64.size))
        if record[0] != END64_MAGIC:
            raise ValueError("its zip64 directory is not where it should be")
        return record[7:]

    def _entries(self, directory: bytes, count: int) -> Iterator[_DirectoryEntry]:
        at = 0
        for _ in range(count):
            magic, method, crc, packed, nbytes, name_bytes, extra, comment, header = _ENTRY.unpack_from(directory, at)
            name_end = at + _ENTRY.size + name_bytes
            name = directory[name_end - name_bytes : name_end]
            if magic != CENTRAL_MAGIC:
                raise ValueError("its zip directory is garbled")
            if IN_ZIP64 in (nbytes, packed, header):
                nbytes, packed, header = _widen([nbytes, packed, header], directory[name_end : name_end + extra])
            if method or packed != nbytes:
                raise ValueError(f"{_text(name)} is compressed, which torch.save never does")
            yield _DirectoryEntry(name, self._start + header, nbytes, crc, (name_bytes, extra, comment))
            at = name_end + extra + comment

    def _data_offset(self, entry: _DirectoryEntry, header: bytes) -> int:
        magic, name_bytes, extra = _HEADER.unpack_from(header)
        if magic != LOCAL_MAGIC or name_bytes != len(entry.name) or not header.endswith(entry.name):
            raise ValueError(f"the header of {_text(entry.name)} is garbled")
        offset: int = entry.header + len(header) + extra
        if offset + entry.nbytes > self._start + self._directory_offset:
            raise ValueError(f"{_text(entry.name)} reaches beyond the end of the data")
        return offset

    def _parse(self, directory: bytes, count: int) -> tuple[Directory, list[_DirectoryEntry]]:
        entries = list(self._entries(directory, count))
        prefix = entries[0].name.partition(b"/")[0] + b"/" if entries else b"/"
        if not all(entry.name.startswith(prefix) for entry in entries):
            raise ValueError("its zip has more than one top folder")
        names = [_text(entry.name[len(prefix) :]) for entry in entries]
        if len(set(names)) < count:
            raise ValueError("its zip directory is garbled")
        spans = [(entry.header, LOCAL.size + len(entry.name)) for entry in entries if entry.nbytes]
        headers = iter(self._windows.read_each(spans))
        offsets = [self._data_offset(entry, next(headers)) if entry.nbytes else 0 for entry in entries]
        sizes, crcs = [entry.nbytes for entry in entries], [entry.crc for entry in entries]
        return _directory_of(prefix, names, offsets, sizes, crcs), entries

    def list_first(self, count: int) -> Directory:
        """The first members. If their CRCs are all 0 they read as absent, which only `list_all` can settle."""
        directory = self._read(self._directory_offset, min(self._directory_bytes, _LONG_ENTRY * count))
        return self._parse(directory, count)[0]

    def list_all(self, templates: Templates | None = None) -> Directory:
        """All members, by one of `templates` if it fits. Otherwise this zip's own is added to them."""
        directory = self._read(self._directory_offset, self._directory_bytes)
        key = self.count, len(directory)
        usable = templates if not self._start and self._size < IN_ZIP64 else None
        if usable and key in usable and (members := usable[key].fit(directory, self._windows, self._directory_offset)):
            return members
        members, entries = self._parse(directory, self.count)
        if usable is not None and entries and len(usable) < _TEMPLATES_KEPT:
            usable[key] = DirectoryTemplate(entries, list(members.extents))
        return members


class DirectoryTemplate:
    """The names of a zip's members, which the ranks of a save share but for the top folder.

    With them, one call unpacks a whole directory, and the checks of `Zip` are made on columns.
    """

    def __init__(self, entries: list[_DirectoryEntry], names: list[str]) -> None:
        self._names, self._filled = names, [bool(entry.nbytes) for entry in entries]
        self._prefix_bytes = entries[0].name.index(b"/") + 1
        self._inner = [entry.name[self._prefix_bytes :] for entry in entries]
        self._lengths = list(zip(*(entry.lengths for entry in entries), strict=True))
        self._header_bytes = [LOCAL.size + len(entry.name) for entry in entries if entry.nbytes]
        described = (f"{_ENTRY.format[1:]}{entry.lengths[0]}s{sum(entry.lengths[1:])}x" for entry in entries)
        self._directory = struct.Struct("<" + "".join(described))
        self._headers = struct.Struct(
            "<" + "".join(f"{_HEADER.format[1:]}{n - LOCAL.size}s" for n in self._header_bytes)
        )

    def fit(self, directory: bytes, source: ReadAhead, end: int) -> Directory | None:
        """The members of a zip whose data stops at `end`. `None` if it differs or is unsound; `Zip` says why."""
        fields = self._directory.unpack_from(directory)
        magics, methods, crcs, packed, sizes, *lengths, headers, names = (fields[at::10] for at in range(10))
        prefix = names[0][: self._prefix_bytes]
        if (set(magics), set(methods), packed, lengths) != ({CENTRAL_MAGIC}, {0}, sizes, self._lengths):
            return None
        if prefix.find(b"/") != len(prefix) - 1 or b"".join(names) != prefix + prefix.join(self._inner):
            return None
        if list(map(bool, sizes)) != self._filled or max(headers) >= end:
            return None
        starts = list(compress(headers, sizes))
        fields = self._headers.unpack(b"".join(source.read_each(list(zip(starts, self._header_bytes, strict=True)))))
        expected = tuple(compress(names, sizes))
        if (set(fields[::4]), fields[1::4], fields[3::4]) != ({LOCAL_MAGIC}, tuple(map(len, expected)), expected):
            return None
        found = map(add, map(add, starts, self._header_bytes), fields[2::4])
        offsets = [next(found) if filled else 0 for filled in self._filled]
        return (
            _directory_of(prefix, self._names, offsets, sizes, crcs) if max(map(add, offsets, sizes)) <= end else None
        )


Templates = dict[tuple[int, int], DirectoryTemplate]


def _directory_of(
    prefix: bytes, names: list[str], offsets: list[int], sizes: Sequence[int], crcs: Sequence[int]
) -> Directory:
    known = crcs if any(crcs) else [None] * len(crcs)  # torch can be told to write zeros instead
    return Directory(_text(prefix[:-1]), dict(zip(names, zip(offsets, sizes, known, strict=True), strict=True)))


def _text(name: bytes) -> str:
    return name.decode("utf-8", "replace")
