"""Lays out files that `torch.load` reads."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

from zlib_ng import zlib_ng

from zero2hf.containers import zip_reader as zips
from zero2hf.containers.layout import FileLayout, Piece, Placement
from zero2hf.containers.pickles import pickler
from zero2hf.containers.torch_file import LEGACY_MAGIC, LEGACY_VERSION
from zero2hf.containers.torch_records import describe_tensor
from zero2hf.tensors import LazyTensor

_ALIGNMENT = 64  # torch's, which `mmap=True` relies on
_VERSION = 45  # of the zip format: the first with zip64
_UTF8_NAMES = 0x800
_DATE = 0x21  # 1980-01-01, so that equal weights give equal files


def _local_header(name: bytes, at: int, nbytes: int, crc: int) -> bytes:
    large = nbytes >= zips.IN_ZIP64
    extra = struct.pack("<2H2Q", 1, 16, nbytes, nbytes) if large else b""
    padding = -(at + zips.LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += b"FB" + struct.pack("<H", padding) + b"Z" * padding
    short = min(nbytes, zips.IN_ZIP64)
    fields = (_VERSION, _UTF8_NAMES, 0, 0, _DATE, crc, short, short, len(name), len(extra))
    return zips.LOCAL.pack(zips.LOCAL_MAGIC, *fields) + name + extra


def _central_header(name: bytes, at: int, nbytes: int, crc: int) -> bytes:
    wide = [value for value in (nbytes, nbytes, at) if value >= zips.IN_ZIP64]
    extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    short, where = min(nbytes, zips.IN_ZIP64), min(at, zips.IN_ZIP64)
    fields = (_VERSION, _VERSION, _UTF8_NAMES, 0, 0, _DATE, crc, short, short, len(name), len(extra))
    return zips.CENTRAL.pack(zips.CENTRAL_MAGIC, *fields, 0, 0, 0, 0, where) + name + extra


def _end_records(count: int, at: int, nbytes: int) -> bytes:
    short = (*[min(count, 0xFFFF)] * 2, min(nbytes, zips.IN_ZIP64), min(at, zips.IN_ZIP64))
    return (
        zips.END64.pack(zips.END64_MAGIC, zips.END64.size - 12, _VERSION, _VERSION, 0, 0, count, count, nbytes, at)
        + zips.LOCATOR64.pack(zips.LOCATOR64_MAGIC, 0, at + nbytes, 1)
        + zips.END.pack(zips.END_MAGIC, 0, 0, *short, 0)
    )


def zip_layout(folder: str, root: Any, storages: Mapping[str, tuple[str, LazyTensor]]) -> FileLayout:
    """A torch zip of the records under `root`. `storages` gives each key a name for errors, and its content."""
    return pickled_zip_layout(folder, [pickler.dumps(root)], storages)


def pickled_zip_layout(folder: str, parts: list[bytes], storages: Mapping[str, tuple[str, LazyTensor]]) -> FileLayout:
    """The same, of a pickle in `parts`. They are not copied, so that many files can share one."""
    members: dict[str, list[bytes] | tuple[str, LazyTensor]] = {"data.pkl": parts, "byteorder": [b"little"]}
    members |= {f"data/{key}": content for key, content in storages.items()}
    members["version"] = [b"3\n"]

    entries: list[tuple[bytes, int, int, int | None]] = []
    pieces: list[Piece] = []
    placements, end = [], 0
    for inner, content in members.items():
        name = f"{folder}/{inner}".encode()
        nbytes = sum(map(len, content)) if isinstance(content, list) else content[1].nbytes
        offset = end + len(_local_header(name, end, nbytes, 0))
        crc = None
        if isinstance(content, list):
            pieces += zip(accumulate(map(len, content), initial=offset), content, strict=False)
            crc = reduce(lambda before, part: zlib_ng.crc32(part, before), content, 0)
        else:
            placements.append(Placement(*content, offset))
        entries.append((name, end, nbytes, crc))
        end = offset + nbytes

    def closing(crcs: Sequence[int]) -> list[Piece]:
        streamed = iter(crcs)
        known = [(name, at, nbytes, next(streamed) if crc is None else crc) for name, at, nbytes, crc in entries]
        directory = b"".join(_central_header(*entry) for entry in known)
        headers = [(entry[1], _local_header(*entry)) for entry in known]
        return [*headers, (end, directory + _end_records(len(known), end, len(directory)))]

    return FileLayout(end + len(closing([0] * len(placements))[-1][1]), pieces, placements, closing)


def legacy_layout(root: Any, storages: Mapping[str, tuple[int, LazyTensor]]) -> FileLayout:
    """A file in torch's format from before zip. `storages` gives each key its length and content."""
    system = {
        "protocol_version": LEGACY_VERSION,
        "little_endian": True,
        "type_sizes": {"short": 2, "int": 4, "long": 4},
    }
    head = b"".join(map(pickler.dumps, (LEGACY_MAGIC, LEGACY_VERSION, system, root, list(storages))))
    pieces, placements, end = [(0, head)], [], len(head)
    for key, (length, content) in storages.items():
        pieces.append((end, struct.pack("<q", length)))
        placements.append(Placement(key, content, end + 8))
        end += 8 + content.nbytes
    return FileLayout(end, pieces, placements)


def state_dict_layout(tensors: Mapping[str, LazyTensor]) -> FileLayout:
    storages = {str(index): item for index, item in enumerate(tensors.items())}
    root = {name: describe_tensor(key, tensor.dtype, tensor.shape) for key, (name, tensor) in storages.items()}
    return zip_layout("archive", root, storages)
