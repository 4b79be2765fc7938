"""Multipart uploads of files whose bytes arrive in any order. A part waits in scratch space until it is whole."""

from __future__ import annotations

import os
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zero2hf.errors import OutputError
from zero2hf.filesystems.buckets.file_system import asking
from zero2hf.filesystems.local import write_at, writing

PART_BYTES = 8 * 2**20
_MOST_PARTS = 10_000  # S3's limit, the lowest
_PARTS_IN_FLIGHT = 8


@dataclass(eq=False)
class Upload:
    """A file that no reader sees until `complete`."""

    path: Path
    size: int
    id: str
    receipts: dict[int, Any] = field(default_factory=dict)

    @property
    def part_bytes(self) -> int:
        return max(PART_BYTES, -(-self.size // _MOST_PARTS))

    @property
    def parts(self) -> range:
        return range(max(1, -(-self.size // self.part_bytes)))

    def bytes_in(self, index: int) -> int:
        return min(self.part_bytes, self.size - index * self.part_bytes)

    def send(self, index: int, data: bytes) -> None:
        with writing(self.path), asking(self.path) as store:
            self.receipts[index] = store.upload_part(self.path, self.id, index, data)

    def complete(self) -> None:
        receipts = [self.receipts[index] for index in self.parts]
        with writing(self.path), asking(self.path) as store:
            store.complete_upload(self.path, self.id, receipts)


@dataclass
class _Part:
    offset: int  # in the scratch file
    missing: int


class Uploader(ExitStack):
    """Sends parts as they become whole. Its scratch file has no name, so not even a kill leaves it behind."""

    def __init__(self, slot_bytes: int) -> None:
        """`slot_bytes` is the size of the largest part."""
        super().__init__()
        self._slot_bytes = slot_bytes
        self._scratch = self.enter_context(tempfile.TemporaryFile(buffering=0)).fileno()  # noqa: SIM115
        self._senders = ThreadPoolExecutor(_PARTS_IN_FLIGHT, "zero2hf-upload")
        self.callback(self._senders.shutdown, cancel_futures=True)
        self._room = threading.Semaphore(_PARTS_IN_FLIGHT)
        self._lock = threading.Lock()
        self._parts: dict[tuple[Upload, int], _Part] = {}
        self._free: list[int] = []
        self._slots = 0
        self._failure: BaseException | None = None

    def _part(self, upload: Upload, index: int) -> _Part:
        with self._lock:
            if (upload, index) not in self._parts:
                if not self._free:
                    self._free.append(self._slots * self._slot_bytes)
                    self._slots += 1
                self._parts[upload, index] = _Part(self._free.pop(), upload.bytes_in(index))
            return self._parts[upload, index]

    def _pieces(self, upload: Upload, offset: int, data: memoryview) -> Iterator[tuple[int, int, memoryview]]:
        """`data` cut at the edges of parts: each piece with its part's index and its offset there."""
        while data:
            index, within = divmod(offset, upload.part_bytes)
            piece, data = data[: upload.part_bytes - within], data[upload.part_bytes - within :]
            yield index, within, piece
            offset += len(piece)

    def write_at(self, upload: Upload, offset: int, data: bytes | memoryview) -> None:
        """Each byte of a file is written once."""
        if not upload.size:
            self._part(upload, 0)
            self._submit(upload, 0)
        for index, within, piece in self._pieces(upload, offset, memoryview(data)):
            part = self._part(upload, index)
            try:
                write_at(self._scratch, part.offset + within, piece)
            except OSError as error:
                raise OutputError(
                    f"The scratch space in {tempfile.gettempdir()} cannot be written: {error.strerror}. "
                    "Free some space there, or set TMPDIR."
                ) from error
            with self._lock:
                part.missing -= len(piece)
                is_whole = not part.missing
            if is_whole:
                self._submit(upload, index)

    def _submit(self, upload: Upload, index: int) -> None:
        self._room.acquire()
        if self._failure:
            self._room.release()
            raise self._failure
        self._senders.submit(self._send, upload, index).add_done_callback(self._sent)

    def _send(self, upload: Upload, index: int) -> None:
        with self._lock:
            offset = self._parts.pop((upload, index)).offset
        data = os.pread(self._scratch, upload.bytes_in(index), offset)
        self._free.append(offset)
        upload.send(index, data)

    def _sent(self, future: Future[None]) -> None:
        if not future.cancelled():
            self._failure = self._failure or future.exception()
        self._room.release()

    def wait(self) -> None:
        """Until the store has every part."""
        self._senders.shutdown()
        if self._failure:
            raise self._failure
        assert not self._parts, "a layout leaves a hole in its file"
