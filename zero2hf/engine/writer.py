"""Writes laid-out files. Every offset is known, so blocks need no order."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from zero2hf.containers.layout import FileLayout, Piece
from zero2hf.engine.blocks import Block, for_each_block
from zero2hf.engine.checksums import RunningCrc
from zero2hf.engine.pool import run_all
from zero2hf.engine.progress import Advance
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck, block_bytes
from zero2hf.errors import OutputError

_WORTH_FLUSHING = 2**18


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"{path} cannot be written: {error.strerror or error}. "
            "Free some space, check the permissions, or choose another output folder."
        ) from error


@contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    """Opened for each use: there may be more shards than `ulimit -n` allows."""
    with writing(path):
        descriptor = os.open(path, flags, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]
    if len(data) >= _WORTH_FLUSHING and hasattr(os, "posix_fadvise"):
        # Starts write-back now; otherwise the final sync takes as long as all that came before.
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, len(data), os.POSIX_FADV_DONTNEED)


def sync_folder(folder: Path) -> None:
    with _descriptor(folder, os.O_RDONLY) as descriptor, suppress(OSError):  # not every file system can
        os.fsync(descriptor)


def write_files(
    files: Mapping[Path, FileLayout], reader: Reader, finite: FiniteCheck, advance: Advance
) -> None:
    """Create, fill and sync `files`, then check every source that they drew on."""
    placed = [(path, placement) for path, layout in files.items() for placement in layout.placements]
    crcs = {(path, placement.offset): RunningCrc() for path, placement in placed if files[path].closing}

    def create(path: Path) -> None:
        with _descriptor(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            os.ftruncate(descriptor, files[path].size)

    def write_block(block: Block) -> None:
        path, (name, tensor, offset) = placed[block.number]
        data = block_bytes(tensor, block.start, block.stop, reader)
        within = block.start * tensor.dtype.itemsize
        if crc := crcs.get((path, offset)):
            crc.add(within, data)
        with _descriptor(path, os.O_WRONLY) as descriptor:
            _write_at(descriptor, offset + within, data)
        advance(len(data))
        finite.examine(name, tensor, block.start, data, reader)

    def finish(path: Path) -> None:
        layout = files[path]
        closing: Sequence[Piece] = ()
        if layout.closing:
            closing = layout.closing([crcs[path, p.offset].value(p.tensor.nbytes) for p in layout.placements])
        with _descriptor(path, os.O_WRONLY) as descriptor:
            for offset, data in (*layout.pieces, *closing):  # last, so that an unfinished file has no header
                _write_at(descriptor, offset, data)
            os.fsync(descriptor)

    run_all(create, files, reader.threads)
    with finite.blaming_damage(reader):
        for_each_block([placement.tensor for _, placement in placed], reader, write_block)
    reader.check()
    run_all(finish, files, reader.threads)
