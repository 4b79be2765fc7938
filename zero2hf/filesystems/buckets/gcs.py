"""Google Cloud Storage. Its own uploads take their bytes in order, so parts are objects that are then composed."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec

from zero2hf.filesystems.buckets.store import Entry, Store

_MOST_COMPOSED = 32


def _parts_of(path: Path, upload: str) -> Path:
    return path.parent / f".zero2hf-parts-{upload}"


class GCS(Store):
    def __init__(self) -> None:
        super().__init__(fsspec.filesystem("gs", use_listings_cache=False, skip_instance_cache=True))

    def code_of(self, error: Exception) -> str:
        if isinstance(error, FileExistsError):
            return "PreconditionFailed"
        if isinstance(error, OSError) and str(error).startswith("Forbidden"):
            return "403"
        code = getattr(error, "code", None)
        return str(code) if isinstance(code, int) else type(error).__name__

    def entry_of(self, details: dict[str, Any]) -> Entry:
        return Entry.of(details["size"], details["mtime"], details["generation"])

    def read(self, path: Path, version: str, start: int, stop: int) -> bytes:
        url = f"{self.driver.url(str(path))}&ifGenerationMatch={version}"
        return bytes(self.driver.call("GET", url, headers={"Range": f"bytes={start}-{stop - 1}"})[1])

    def put_if(self, path: Path, data: bytes, version: str | None) -> str:
        return str(self.driver.pipe_file(str(path), data, if_generation_match=int(version or 0))["generation"])

    def begin_upload(self, path: Path) -> str:
        return uuid.uuid4().hex

    def upload_part(self, path: Path, upload: str, index: int, data: bytes) -> Any:
        part = _parts_of(path, upload) / str(index)
        self.driver.pipe_file(str(part), data, consistency="md5")
        return part

    def _compose(self, target: Path, parts: Sequence[Path]) -> Path:
        self.driver.merge(str(target), [str(part) for part in parts])
        return target

    def complete_upload(self, path: Path, upload: str, receipts: Sequence[Any]) -> None:
        parts = list(receipts)
        while len(parts) > _MOST_COMPOSED:
            groups = [parts[at : at + _MOST_COMPOSED] for at in range(0, len(parts), _MOST_COMPOSED)]
            parts = [self._compose(group[0].with_name(f"{group[0].name}_"), group) for group in groups]
        self._compose(path, parts)
        self.abort_upload(path, upload)

    def abort_upload(self, path: Path, upload: str) -> None:
        folder = _parts_of(path, upload)
        if parts := [str(folder / name) for name in self.listing(folder)]:
            self.driver.rm(parts)
