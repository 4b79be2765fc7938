"""`.distcp` files, which are `torch.save` zips end to end: read and laid out."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import BinaryIO

from zero2hf import limits
from zero2hf.containers.dist_metadata import Item
from zero2hf.containers.files import LimitExceeded, opened, read_at
from zero2hf.containers.layout import FileLayout, Piece
from zero2hf.containers.torch_file import PickleCache, TorchFile, read_member
from zero2hf.containers.zip_reader import LOCAL, LOCAL_MAGIC
from zero2hf.tensors import SourceFile, Storage


class _Window(io.RawIOBase):
    """One item as a file of its own, since its positions count from its start."""

    def __init__(self, stream: BinaryIO, item: Item) -> None:
        self._stream, self._item, self._at = stream, item, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._item.nbytes)[whence])
        return self._at

    def tell(self) -> int:
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._item.nbytes - self._at)
        size = left if size < 0 else min(size, left)
        if size > limits.HEADER_BYTES:
            raise LimitExceeded("the size of a zip directory in it", limits.HEADER_BYTES)
        self._at += size
        return read_at(self._stream, self._item.offset + self._at - size, size)


def _members(file: SourceFile, stream: BinaryIO, key: str, item: Item) -> dict[str, Storage]:
    try:
        listed = zipfile.ZipFile(_Window(stream, item)).infolist()
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"no zip lies where {key} should be ({error})") from error
    has_crcs, members = any(info.CRC for info in listed), {}
    for info in listed:
        header = item.offset + info.header_offset
        fields = LOCAL.unpack(read_at(stream, header, LOCAL.size))
        offset = header + LOCAL.size + fields[9] + fields[10]
        if fields[0] != LOCAL_MAGIC or info.compress_type or offset + info.file_size > item.offset + item.nbytes:
            raise ValueError(f"the zip of {key} is garbled")
        crc = info.CRC if has_crcs else None
        members[info.filename.partition("/")[2]] = Storage(file, key, offset, info.file_size, crc)
    return members


def _read_item(file: SourceFile, stream: BinaryIO, key: str, item: Item, cache: PickleCache) -> TorchFile:
    members = _members(file, stream, key, item)
    if "byteorder" in members and read_member(stream, members["byteorder"]) != b"little":
        raise ValueError("big-endian files are not supported")
    storages = {name.removeprefix("data/"): member for name, member in members.items() if name.startswith("data/")}
    records = {name: member for name, member in members.items() if not name.startswith("data/")}
    return TorchFile(file, cache.loads(read_member(stream, records["data.pkl"])), storages, records, None)


def read_items(path: Path, items: Iterable[tuple[str, Item]], cache: PickleCache) -> dict[Item, TorchFile]:
    with opened(path) as (file, stream):
        return {item: _read_item(file, stream, key, item, cache) for key, item in items}


def end_to_end(zips: Sequence[FileLayout]) -> FileLayout:
    starts = [0, *accumulate(layout.size for layout in zips)]
    placed = list(zip(starts, zips, strict=False))

    def closing(crcs: Sequence[int]) -> list[Piece]:
        remaining = iter(crcs)
        return [
            (start + offset, data)
            for start, layout in placed
            if layout.closing
            for offset, data in layout.closing(list(islice(remaining, len(layout.placements))))
        ]

    pieces = [(start + offset, data) for start, layout in placed for offset, data in layout.pieces]
    placements = [each._replace(offset=start + each.offset) for start, layout in placed for each in layout.placements]
    return FileLayout(starts[-1], pieces, placements, closing)
