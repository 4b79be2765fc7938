"""Finds the members of an uncompressed zip.

`zipfile` does not tell where a member's bytes begin, and rejects what torch saves without CRCs.
"""

from __future__ import annotations

import struct
from typing import BinaryIO

from zero2hf import limits
from zero2hf.containers.files import LimitExceeded, read_at
from zero2hf.tensors import SourceFile, Storage

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR64 = struct.Struct("<4sIQI")
LOCAL_MAGIC, CENTRAL_MAGIC, END_MAGIC = b"PK\x03\x04", b"PK\x01\x02", b"PK\x05\x06"
END64_MAGIC, LOCATOR64_MAGIC = b"PK\x06\x06", b"PK\x06\x07"
IN_ZIP64 = 0xFFFFFFFF  # the value is in the member's zip64 field


def _directory(file: SourceFile, stream: BinaryIO) -> tuple[int, int, int]:
    """The number of members, and the size and offset of their directory."""
    length = min(file.size, 0xFFFF + END.size + LOCATOR64.size)
    tail = read_at(stream, file.size - length, length)
    at = tail.rfind(END_MAGIC, 0, length - END.size + len(END_MAGIC))
    if at < 0:
        raise ValueError("its zip directory is missing, so it was truncated or is still being written")
    count, nbytes, offset = END.unpack_from(tail, at)[4:7]
    if at >= LOCATOR64.size and tail.startswith(LOCATOR64_MAGIC, at - LOCATOR64.size):
        where = LOCATOR64.unpack_from(tail, at - LOCATOR64.size)[2]
        record = END64.unpack(read_at(stream, min(where, file.size), END64.size))
        if record[0] != END64_MAGIC:
            raise ValueError("its zip64 directory is not where it should be")
        count, nbytes, offset = record[7:]
    if count > limits.ENTRIES:
        raise LimitExceeded("its number of zip members", limits.ENTRIES)
    if nbytes > limits.HEADER_BYTES:
        raise LimitExceeded("the size of its zip directory", limits.HEADER_BYTES)
    if offset + nbytes > file.size:
        raise ValueError("its zip directory lies beyond its end")
    return count, nbytes, offset


def _widen(values: list[int], extra: bytes) -> list[int]:
    at = 0
    while True:
        kind, length = struct.unpack_from("<2H", extra, at)
        if kind == 1:
            wide = list(struct.unpack_from(f"<{values.count(IN_ZIP64)}Q", extra, at + 4))
            return [wide.pop(0) if value == IN_ZIP64 else value for value in values]
        at += 4 + length


def read_members(file: SourceFile, stream: BinaryIO) -> dict[str, Storage]:
    count, directory_bytes, directory_offset = _directory(file, stream)
    directory = read_at(stream, directory_offset, directory_bytes)
    found: dict[str, tuple[int, int, int]] = {}
    at = 0
    for _ in range(count):
        fields = CENTRAL.unpack_from(directory, at)
        crc, packed, nbytes, name_length, extra_length, comment_length = fields[7:13]
        name_at = at + CENTRAL.size
        raw_name, header = directory[name_at : name_at + name_length], fields[16]
        name = raw_name.decode("utf-8", "replace")
        if fields[0] != CENTRAL_MAGIC or name in found:
            raise ValueError("its zip directory is garbled")
        if IN_ZIP64 in (nbytes, packed, header):
            extra = directory[name_at + name_length : name_at + name_length + extra_length]
            nbytes, packed, header = _widen([nbytes, packed, header], extra)
        if fields[4] != 0 or packed != nbytes:
            raise ValueError(f"{name} is compressed, which torch.save never does")
        offset = _data_offset(stream, min(header, file.size), raw_name) if nbytes else 0
        if offset + nbytes > directory_offset:
            raise ValueError(f"{name} reaches beyond the end of the data")
        found[name] = offset, nbytes, crc
        at = name_at + name_length + extra_length + comment_length
    has_crcs = any(crc for _, _, crc in found.values())  # torch can be told to write zeros instead
    return {
        name: Storage(file, name, offset, nbytes, crc if has_crcs else None)
        for name, (offset, nbytes, crc) in found.items()
    }


def _data_offset(stream: BinaryIO, header: int, name: bytes) -> int:
    record = read_at(stream, header, LOCAL.size + len(name))
    fields = LOCAL.unpack_from(record)
    if fields[0] != LOCAL_MAGIC or fields[9] != len(name) or record[LOCAL.size :] != name:
        raise ValueError(f"the header of {name.decode('utf-8', 'replace')} is garbled")
    extra_length: int = fields[10]
    return header + len(record) + extra_length
