"""Azure Blob Storage, where an upload is the uncommitted blocks of a blob."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
from azure.core import MatchConditions
from azure.storage.blob import BlobBlock

from zero2hf.filesystems.buckets.paths import bucket_and_key
from zero2hf.filesystems.buckets.store import Entry, Store

_COPY_POLL_SECONDS = 0.5


def _only_if(version: str) -> dict[str, Any]:
    return {"etag": version, "match_condition": MatchConditions.IfNotModified}


class Azure(Store):
    def __init__(self) -> None:
        super().__init__(fsspec.filesystem("az", use_listings_cache=False, skip_instance_cache=True))

    def _call(self, path: Path, method: str, *arguments: Any, **options: Any) -> Any:
        """A method of the blob's client. A download is read to its end."""

        async def call() -> Any:
            async with self.driver.service_client.get_blob_client(*bucket_and_key(path)) as blob:
                result = await getattr(blob, method)(*arguments, **options)
                return await result.readall() if method == "download_blob" else result

        return self._wait_for(call)

    def code_of(self, error: Exception) -> str:
        code = getattr(error, "error_code", None)
        return str(getattr(code, "value", code) or type(error).__name__)

    def entry_of(self, details: dict[str, Any]) -> Entry:
        return Entry.of(details["size"], details["last_modified"], details["etag"])

    def copy(self, source: Path, target: Path) -> None:
        super().copy(source, target)  # it only starts the copy
        while (status := self._call(target, "get_blob_properties").copy.status) == "pending":
            time.sleep(_COPY_POLL_SECONDS)
        if status != "success":
            raise RuntimeError(status)

    def read(self, path: Path, version: str, start: int, stop: int) -> bytes:
        return bytes(self._call(path, "download_blob", offset=start, length=stop - start, **_only_if(version)))

    def put_if(self, path: Path, data: bytes, version: str | None) -> str:
        condition = {} if version is None else {"overwrite": True, **_only_if(version)}
        return str(self._call(path, "upload_blob", data, **condition)["etag"])

    def begin_upload(self, path: Path) -> str:
        return uuid.uuid4().hex

    def upload_part(self, path: Path, upload: str, index: int, data: bytes) -> Any:
        if not data:
            return None
        self._call(path, "stage_block", block := f"{upload}{index:05}", data, validate_content=True)
        return block

    def complete_upload(self, path: Path, upload: str, receipts: Sequence[Any]) -> None:
        self._call(path, "commit_block_list", [BlobBlock(block) for block in receipts if block])

    def abort_upload(self, path: Path, upload: str) -> None:
        """There is no such request. Blocks go when their blob is next written or deleted, or after a week."""
