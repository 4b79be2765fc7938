"""`.distcp` files, which are `torch.save` zips end to end: read and laid out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from pathlib import Path

from zero2hf.containers.dcp import Item
from zero2hf.containers.layout import FileLayout, Piece
from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.read_ahead import ReadAhead
from zero2hf.containers.torch_file import TorchFile, read_zip
from zero2hf.containers.zip_reader import Zip
from zero2hf.filesystems.files import opened
from zero2hf.tensors import SourceFile


def _read_item(file: SourceFile, windows: ReadAhead, key: str, item: Item, cache: PickleCache) -> TorchFile:
    try:
        archive = Zip(windows, item.nbytes, item.offset)
    except ValueError as error:
        raise ValueError(f"no zip lies where {key} should be ({error})") from error
    found = read_zip(file, windows, archive, cache)
    storages, records = (
        {name: replace(member, name=key) for name, member in members.items()}
        for members in (found.storages, found.records)
    )
    return TorchFile(file, found.root, storages, records, None)


def read_items(path: Path, items: Iterable[tuple[str, Item]], cache: PickleCache) -> dict[Item, TorchFile]:
    with opened(path) as (file, stream):
        windows = ReadAhead(stream, file.size)
        return {item: _read_item(file, windows, key, item, cache) for key, item in items}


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
