"""S3 and the stores that speak its protocol. The private parts of s3fs that are used are all here."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
from s3fs.core import _error_wrapper

from zero2hf.filesystems.buckets.paths import bucket_and_key
from zero2hf.filesystems.buckets.store import CONNECTIONS, Entry, Listing, Store

_MARK = "zero2hf-upload"


def _address(path: Path) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), bucket_and_key(path), strict=True))


class S3(Store):
    def __init__(self) -> None:
        config = {"max_pool_connections": CONNECTIONS} | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = {"use_listings_cache": False, "skip_instance_cache": True, "config_kwargs": config}
        super().__init__(fsspec.filesystem("s3", **options))
        self._marks: dict[str, str] = {}  # by upload

    def code_of(self, error: Exception) -> str:
        response = getattr(error.__cause__ or error, "response", None)
        return str((isinstance(response, dict) and response.get("Error", {}).get("Code")) or type(error).__name__)

    def entry_of(self, details: dict[str, Any]) -> Entry:
        return Entry.of(details["Size"], details["LastModified"], details["ETag"])

    def listing(self, folder: Path) -> Listing:
        """Not `ls`, which lists the whole parent too if the folder is not there."""
        bucket, key = bucket_and_key(folder)
        prefix = key and f"{key}/"
        following: dict[str, str] = {}
        found: Listing = {}
        while True:
            page = self.driver.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, Delimiter="/", **following)
            found |= {each["Key"][len(prefix) :]: self.entry_of(each) for each in page.get("Contents", ())}
            found |= {each["Prefix"][len(prefix) : -1]: None for each in page.get("CommonPrefixes", ())}
            if not page.get("IsTruncated"):
                return {name: entry for name, entry in found.items() if name}  # a console marks a folder by an object
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def find(self, path: Path) -> Entry | None:
        """Not HEAD, which gives no reason for a failure, and rounds the time unlike a listing."""
        bucket, key = bucket_and_key(path)
        page = self.driver.call_s3("list_objects_v2", Bucket=bucket, Prefix=key, MaxKeys=1)
        return next((self.entry_of(each) for each in page.get("Contents", ()) if each["Key"] == key), None)

    def read(self, path: Path, version: str, start: int, stop: int) -> bytes:
        async def fetch() -> Any:
            wanted = {"Range": f"bytes={start}-{stop - 1}", "IfMatch": version}
            body = (await self.driver._call_s3("get_object", **_address(path), **wanted))["Body"]
            try:
                return await body.read()
            finally:
                body.close()

        # `cat_file` takes no condition. This is how it retries a body that breaks off.
        return bytes(self._wait_for(_error_wrapper, fetch, retries=self.driver.retries))

    def put_if(self, path: Path, data: bytes, version: str | None) -> str:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        return str(self.driver.call_s3("put_object", **_address(path), Body=data, **condition)["ETag"])

    def begin_upload(self, path: Path) -> str:
        mark = uuid.uuid4().hex
        metadata = self.driver.s3_additional_kwargs.get("Metadata", {}) | {_MARK: mark}
        upload: str = self.driver.call_s3("create_multipart_upload", **_address(path), Metadata=metadata)["UploadId"]
        self._marks[upload] = mark
        return upload

    def upload_part(self, path: Path, upload: str, index: int, data: bytes) -> Any:
        part = self.driver.call_s3("upload_part", **_address(path), UploadId=upload, PartNumber=index + 1, Body=data)
        return {"PartNumber": index + 1, "ETag": part["ETag"]}

    def complete_upload(self, path: Path, upload: str, receipts: Sequence[Any]) -> None:
        mark, parts = self._marks.pop(upload), {"Parts": list(receipts)}
        try:
            self.driver.call_s3("complete_multipart_upload", **_address(path), UploadId=upload, MultipartUpload=parts)
        except FileNotFoundError:  # also what the retry gets when the first answer was lost
            if self.driver.call_s3("head_object", **_address(path))["Metadata"].get(_MARK) != mark:
                raise

    def abort_upload(self, path: Path, upload: str) -> None:
        self._marks.pop(upload, None)
        with suppress(FileNotFoundError):
            self.driver.call_s3("abort_multipart_upload", **_address(path), UploadId=upload)
