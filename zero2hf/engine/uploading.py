"""Writes laid-out files to a bucket."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.engine.blocks import for_each_block
from zero2hf.engine.progress import Advance
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import FileWriter
from zero2hf.filesystems.bucket_staging import BucketStaging
from zero2hf.filesystems.uploads import Upload, Uploader


class _PartWriter(FileWriter):
    uploads: Mapping[Path, Upload]
    uploader: Uploader

    def _write(self, path: Path, pieces: Iterable[tuple[int, bytes | memoryview]], sync: bool = False) -> None:
        for offset, data in pieces:
            if path in self._of_files:
                self._of_files[path].add(offset, memoryview(data))
            self.uploader.write_at(self.uploads[path], offset, data)


def _batches(files: Mapping[Path, FileLayout]) -> Iterator[dict[Path, FileLayout]]:
    """Files that together are no larger than the largest, which so bounds the scratch space.

    Most parts leave at once, but one that holds a zip member's header waits for the CRC in it.
    """
    most = max(layout.size for layout in files.values())
    batch: dict[Path, FileLayout] = {}
    filled = 0
    for path, layout in files.items():
        if filled + layout.size > most:
            yield batch
            batch, filled = {}, 0
        batch[path] = layout
        filled += layout.size
    yield batch


def upload_files(
    files: Mapping[Path, FileLayout],
    stagings: Mapping[Path, BucketStaging],
    reader: Reader,
    finite: FiniteCheck,
    advance: Advance,
    checksum: bool = False,
) -> dict[Path, int]:
    """What `write_files` does, for those of `files` that `stagings` has. They stay unfinished uploads."""
    if not (files := {path: layout for path, layout in files.items() if path in stagings}):
        return {}
    uploads: dict[Path, Upload] = {}
    for staging in {stagings[path] for path in files}:
        uploads |= staging.stage({path: layout.size for path, layout in files.items() if stagings[path] is staging})
    crcs: dict[Path, int] = {}
    with Uploader(max(upload.part_bytes for upload in uploads.values())) as uploader:
        for batch in _batches(files):
            writer = _PartWriter(batch, reader, finite, advance, checksum)
            writer.uploads, writer.uploader = uploads, uploader
            with finite.blaming_damage(reader):
                for_each_block(writer.tensors, reader, writer.write_block)
            crcs |= writer.finish()
        reader.check()
        uploader.wait()
    return crcs
