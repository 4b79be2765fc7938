"""Writes laid-out files. Every offset is known, so blocks need no order."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from zero2hf.containers.layout import FileLayout, Placement
from zero2hf.engine.blocks import Block, for_each_block, known_crc
from zero2hf.engine.checksums import RunningCrc
from zero2hf.engine.pool import load_torch, run_all
from zero2hf.engine.progress import Advance
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.filesystems.local import create_file, descriptor_of, write_at
from zero2hf.filesystems.write_back import WriteBack


class FileWriter:
    """Writes the blocks and headers of some files. With `checksum`, it also works out each file's CRC-32."""

    def __init__(
        self,
        files: Mapping[Path, FileLayout],
        reader: Reader,
        finite: FiniteCheck,
        advance: Advance,
        checksum: bool = False,
    ) -> None:
        self.files, self.reader, self.finite, self.advance = files, reader, finite, advance
        self.checksum = checksum
        self.placed = [(path, placement) for path, layout in files.items() for placement in layout.placements]
        self.tensors = [placement.tensor for _, placement in self.placed]
        if any(tensor.needs_torch for tensor in self.tensors):
            load_torch()
        self._write_back = WriteBack()
        self._of_files = {path: RunningCrc() for path in files if checksum}
        self._of_members = {
            (path, offset): RunningCrc()
            for path, (_, tensor, offset) in self.placed
            if files[path].closing and known_crc(tensor) is None
        }

    def create(self) -> None:
        run_all(lambda path: create_file(path, self.files[path].size), self.files, self.reader.threads)

    def _write(self, path: Path, pieces: Iterable[tuple[int, bytes | memoryview]], sync: bool = False) -> None:
        with descriptor_of(path, os.O_WRONLY) as descriptor:
            for offset, data in pieces:
                if path in self._of_files:
                    self._of_files[path].add(offset, memoryview(data))
                write_at(descriptor, offset, data)
                self._write_back.wrote(path, descriptor, offset, len(data))
            if sync:
                os.fsync(descriptor)

    def write_block(self, block: Block) -> None:
        path, (name, tensor, offset) = self.placed[block.number]
        data = self.finite.checked_bytes(name, tensor, block.start, block.stop, self.reader)
        within = block.start * tensor.dtype.itemsize
        if crc := self._of_members.get((path, offset)):
            crc.add(within, data)
        self._write(path, [(offset + within, data)])
        self.advance(len(data))

    def _member_crc(self, path: Path, placement: Placement) -> int:
        known = known_crc(placement.tensor)
        return self._of_members[path, placement.offset].value(placement.tensor.nbytes) if known is None else known

    def finish(self) -> dict[Path, int]:
        """Write the headers and sync, and return the CRCs. An unfinished file thus has no header."""

        def finish_one(path: Path) -> None:
            layout = self.files[path]
            pieces = list(layout.pieces)
            if layout.closing:
                pieces += layout.closing([self._member_crc(path, placement) for placement in layout.placements])
            self._write(path, pieces, sync=True)

        run_all(finish_one, self.files, self.reader.threads)
        return {path: crc.value(self.files[path].size) for path, crc in self._of_files.items()}

    def fill(self) -> dict[Path, int]:
        """Write everything in this process."""
        with self.finite.blaming_damage(self.reader):
            for_each_block(self.tensors, self.reader, self.write_block)
        self.reader.check()
        return self.finish()


WriteFiles = Callable[[Mapping[Path, FileLayout], Reader, FiniteCheck, Advance, bool], dict[Path, int]]


def write_files(
    files: Mapping[Path, FileLayout],
    reader: Reader,
    finite: FiniteCheck,
    advance: Advance,
    checksum: bool = False,
    fill: Callable[[FileWriter], dict[Path, int]] = FileWriter.fill,
) -> dict[Path, int]:
    """Create, fill and sync `files`, and check every source that they drew on."""
    writer = FileWriter(files, reader, finite, advance, checksum)
    writer.create()
    return fill(writer)


def write_small_files(files: Mapping[Path, bytes]) -> None:
    layouts = {path: FileLayout.of_bytes(data) for path, data in files.items()}
    write_files(layouts, Reader(), FiniteCheck(), lambda nbytes: None)
