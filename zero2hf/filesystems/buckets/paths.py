"""A URL as a `Path`, so that the code above `filesystems` need not tell the two apart."""

from __future__ import annotations

import os
import posixpath
import re
from pathlib import Path, PosixPath
from typing import Any

from zero2hf.errors import UsageError

DRIVERS = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}  # by scheme, which also names the extra that installs it
_BUCKET = re.compile(rf"({'|'.join(DRIVERS)}):/+")  # `Path` leaves one slash of the two
_ANY_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://|(s3a?|gs|gcs|az|abfss?|hdfs|hf|oss|r2|https?):/")
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az"}


def in_bucket(path: str | os.PathLike[str]) -> bool:
    return _BUCKET.match(os.fspath(path)) is not None


class BucketPath(PosixPath):
    """`s3://bucket/key`. Its root is the bucket.

    To pathlib it is the relative path `s3:/bucket/key`, so that its text parses to the same parts again.
    """

    __slots__ = ()

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1) if self.is_url else super().__str__()

    @property
    def is_url(self) -> bool:
        """False once an absolute path has been joined to it."""
        return len(self.parts) > 1 and self.parts[0].endswith(":")

    @property
    def parent(self) -> Any:
        return self if self.is_url and len(self.parts) == 2 else super().parent

    @property
    def parents(self) -> Any:
        return tuple(super().parents)[:-2] if self.is_url else super().parents

    def is_absolute(self) -> bool:
        return True

    def absolute(self) -> Any:
        return self

    def relative_to(self, *arguments: Any, **options: Any) -> Any:
        return Path(*self.parts).relative_to(*(Path(*Path(other).parts) for other in arguments), **options)

    def __rtruediv__(self, _: object) -> Any:
        return self


def normalized(path: str | os.PathLike[str]) -> Path:
    """`path` without `.` and `..`, by its text alone."""
    if not (match := _BUCKET.match(text := os.fspath(path))):
        return Path(os.path.normpath(text))
    bucket, _, key = text[match.end() :].partition("/")
    return BucketPath(f"{match[1]}:", bucket, posixpath.normpath(f"/{key}").lstrip("/"))


def parse_url(text: str) -> Path | None:
    """`None` for a local path. No error repeats the URL, which may hold a password or a signature."""
    if not (match := _ANY_URL.match(text)):
        return None
    scheme, rest = match[1] or match[2], text[match.end() :].lstrip("/")
    if scheme not in DRIVERS:
        spelled = _ALIASES.get(scheme.lower(), scheme.lower())
        advice = (
            f"Write {spelled}://BUCKET/KEY" if spelled in DRIVERS else "Give a local path, or s3://, gs:// or az://"
        )
        raise UsageError(f"{scheme}://... is a URL of a kind that zero2hf does not use. {advice}.")
    if "?" in rest or re.search("[:@]", rest.partition("/")[0]):
        raise UsageError(
            f"{scheme}://... holds a login, a port or a query. Write {scheme}://BUCKET/KEY, and give the endpoint "
            f"and the credentials to {DRIVERS[scheme]} by its own settings."
        )
    if rest.partition("/")[0] in ("", ".", ".."):
        raise UsageError(f"{scheme}://... names no bucket. Write {scheme}://BUCKET/KEY.")
    return normalized(text)


def bucket_and_key(path: Path) -> tuple[str, str]:
    return path.parts[1], "/".join(path.parts[2:])
