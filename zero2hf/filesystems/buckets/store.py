"""What an object store must offer, and the part of it that fsspec's common interface covers."""

from __future__ import annotations

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from zero2hf.errors import BucketError

CONNECTIONS = 64
_DENIED = "the store denies access"
_NO_BUCKET = "there is no such bucket. Check its name, and the endpoint"
_BAD_KEYS = "the store does not accept the credentials. Check or renew them"
_NO_KEYS = "the driver finds no credentials. Give it some, or tell it to be anonymous"
_UNREACHABLE = "the store cannot be reached. Check the endpoint and the network, then run again"
_THROTTLED = "the store is overloaded or down. Run again later"
_CAUSES = {
    **dict.fromkeys(("NoSuchBucket", "ContainerNotFound", "InvalidBucketName", "ParamValidationError"), _NO_BUCKET),
    **dict.fromkeys(("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"), _BAD_KEYS),
    **dict.fromkeys(("InvalidTokenId", "AuthenticationFailed", "RefreshError", "401"), _BAD_KEYS),
    **dict.fromkeys(("NoCredentialsError", "PartialCredentialsError", "DefaultCredentialsError"), _NO_KEYS),
    **dict.fromkeys(("EndpointConnectionError", "ConnectTimeoutError", "ClientConnectorError"), _UNREACHABLE),
    **dict.fromkeys(("ConnectionClosedError", "ReadTimeoutError", "ServiceRequestError"), _UNREACHABLE),
    **dict.fromkeys(("SlowDown", "ServiceUnavailable", "ServerBusy", "429", "503"), _THROTTLED),
    "InvalidObjectState": "it is archived. Restore it first",
    "RequestTimeTooSkewed": "this machine's clock is wrong. Set it",
}
_OTHER = "the request failed. Check the driver's settings and the store, then run again"


class Entry(NamedTuple):
    """An object as it was listed."""

    size: int
    modified_ns: int
    version: str  # its ETag or generation

    @staticmethod
    def of(size: int, modified: datetime, version: str) -> Entry:
        return Entry(size, round(modified.timestamp() * 1e6) * 1000, version)


Listing = dict[str, Entry | None]  # a subfolder has no entry


class OtherVersion(OSError):
    """The object is not the one that a conditional request named."""


class Store(ABC):
    """One driver. Call its methods inside `translating`."""

    def __init__(self, driver: Any) -> None:
        self.driver = driver

    def _wait_for(self, coroutine: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        from fsspec.asyn import sync

        return sync(self.driver.loop, coroutine, *arguments, **options)

    @abstractmethod
    def code_of(self, error: Exception) -> str:
        """The store's name for a failure, or else the exception's."""

    @contextmanager
    def translating(self, path: Path) -> Iterator[None]:
        """Raise `OSError` where the store has answered as a disk would, and `BucketError` where nothing is known.

        The driver's own text is dropped, since it may quote a signed URL or a header.
        """
        try:
            yield
        except Exception as error:
            code = self.code_of(error)
            if code in ("PreconditionFailed", "ConditionalRequestConflict", "ConditionNotMet", "BlobAlreadyExists"):
                raise OtherVersion from None
            if code in ("NoSuchKey", "NoSuchUpload", "BlobNotFound", "404", "FileNotFoundError"):
                raise FileNotFoundError(errno.ENOENT, "the store has no such object") from None
            if code in ("AccessDenied", "AuthorizationPermissionMismatch", "AuthorizationFailure", "403"):
                raise PermissionError(errno.EACCES, _DENIED) from None
            raise BucketError(f"{path} cannot be used ({code}): {_CAUSES.get(code, _OTHER)}.") from None

    @abstractmethod
    def entry_of(self, details: dict[str, Any]) -> Entry: ...

    def listing(self, folder: Path) -> Listing:
        """Empty if there is no such folder."""
        prefix = "/".join(folder.parts[1:]) + "/"
        with suppress(FileNotFoundError):
            found = {each["name"].rstrip("/"): each for each in self.driver.ls(str(folder), detail=True)}
            return {
                name.removeprefix(prefix): self.entry_of(details) if details["type"] == "file" else None
                for name, details in found.items()
                if name.startswith(prefix)
            }
        return {}

    def find(self, path: Path) -> Entry | None:
        with suppress(FileNotFoundError):
            details = self.driver.info(str(path))
            return self.entry_of(details) if details["type"] == "file" else None
        return None

    def put(self, path: Path, data: bytes) -> None:
        self.driver.pipe_file(str(path), data)

    def copy(self, source: Path, target: Path) -> None:
        """Within the store."""
        self.driver.cp_file(str(source), str(target))

    def delete(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            self.driver.rm_file(str(path))

    @abstractmethod
    def read(self, path: Path, version: str, start: int, stop: int) -> bytes:
        """A range of just that version."""

    @abstractmethod
    def put_if(self, path: Path, data: bytes, version: str | None) -> str:
        """Write only over `version`, or with `None` only where there is nothing. Returns the new version."""

    @abstractmethod
    def begin_upload(self, path: Path) -> str:
        """The id of a new upload. Nothing at `path` changes until it is completed."""

    @abstractmethod
    def upload_part(self, path: Path, upload: str, index: int, data: bytes) -> Any:
        """Returns the receipt that completing takes."""

    @abstractmethod
    def complete_upload(self, path: Path, upload: str, receipts: Sequence[Any]) -> None: ...

    @abstractmethod
    def abort_upload(self, path: Path, upload: str) -> None:
        """Free its parts, after which nobody can complete it."""
