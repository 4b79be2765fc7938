"""Compares a file on disk with what a layout would write."""

from __future__ import annotations

from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.engine.blocks import Block, for_each_block
from zero2hf.engine.checksums import RunningCrc
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck, block_bytes
from zero2hf.filesystems.base import is_local
from zero2hf.filesystems.files import is_file, opened, read_at, whole_file
from zero2hf.filesystems.write_back import release
from zero2hf.tensors import Read, Stored


class _Differs(Exception):
    pass


def file_crc(path: Path, threads: int) -> int:
    """The CRC-32 of a whole file, as the disk has it."""
    content, crc = Stored.of_bytes(whole_file(path)), RunningCrc()

    def add(block: Block) -> None:
        crc.add(block.start, block_bytes(content, block.start, block.stop, reader))

    with opened(path) as (_, stream), Reader(threads) as reader:
        if is_local(path):
            release(stream.fileno())
        for_each_block([content], reader, add)
    return crc.value(content.nbytes)


def file_matches(path: Path, layout: FileLayout, threads: int, finite: FiniteCheck | None = None) -> bool:
    """Whether writing `layout` would give the file that is there. Its sources get the checks of writing."""
    if not is_file(path) or (content := whole_file(path)).nbytes != layout.size:
        return False
    crcs = [RunningCrc() for _ in layout.placements]

    def compare(block: Block) -> None:
        name, tensor, offset = layout.placements[block.number]
        wanted = bytes(block_bytes(tensor, block.start, block.stop, reader))
        within = block.start * tensor.dtype.itemsize
        if bytes(reader.read(Read((content,), offset + within, len(wanted)))) != wanted:
            raise _Differs
        crcs[block.number].add(within, memoryview(wanted))
        if finite:
            finite.examine(name, tensor, block.start, memoryview(wanted), reader)

    with opened(path) as (_, stream), Reader(threads) as reader:
        if is_local(path):
            release(stream.fileno())  # ask the disk, not the cache
        try:
            for_each_block([placement.tensor for placement in layout.placements], reader, compare)
        except _Differs:
            return False
        reader.check()
        sums = [crc.value(placement.tensor.nbytes) for crc, placement in zip(crcs, layout.placements, strict=True)]
        pieces = (*layout.pieces, *(layout.closing(sums) if layout.closing else ()))
        return all(read_at(stream, offset, len(data)) == data for offset, data in pieces)
