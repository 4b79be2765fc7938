"""Buckets as a `FileSystem`. Finding a save asks hundreds of questions, which a few listings answer."""

from __future__ import annotations

import errno
import hashlib
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from zero2hf.errors import BucketError, UsageError
from zero2hf.filesystems.buckets.paths import DRIVERS, normalized
from zero2hf.filesystems.buckets.store import Entry, Listing, Store
from zero2hf.filesystems.ranges import stream_of

_LISTING_SECONDS = 30  # as NFS caches attributes. Whatever must see a change calls `forget_listings`.
_SMALL_BYTES = 2**17
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_", "AZURE_")

_stores: dict[str, Store] = {}
_connecting = threading.Lock()
_settings: object = None


def _connect(scheme: str) -> Store:
    try:
        if scheme == "s3":
            from zero2hf.filesystems.buckets.s3 import S3

            return S3()
        if scheme == "gs":
            from zero2hf.filesystems.buckets.gcs import GCS

            return GCS()
        from zero2hf.filesystems.buckets.azure import Azure

        return Azure()
    except ImportError:
        raise UsageError(f"{scheme}:// needs {DRIVERS[scheme]}. Run: pip install 'zero2hf[{scheme}]'") from None
    except Exception as error:
        raise BucketError(
            f"{DRIVERS[scheme]} cannot start ({type(error).__name__}). Check its account, endpoint and credentials."
        ) from None


def store_of(path: Path) -> Store:
    scheme = path.parts[0].removesuffix(":")
    with _connecting:
        return _stores.get(scheme) or _stores.setdefault(scheme, _connect(scheme))


@contextmanager
def asking(path: Path) -> Iterator[Store]:
    """The store of `path`, for requests about it."""
    store = store_of(path)
    with store.translating(path):
        yield store


class _Answer:
    """What a store said of one path. Threads that ask at once share a request."""

    def __init__(self) -> None:
        self.lock, self.expires = threading.Lock(), 0.0
        self.listing: Listing | None = None  # if it is allowed


_answers: dict[tuple[Path, bool], _Answer] = {}


def forget_listings() -> None:
    """Make the next look at any bucket ask its store."""
    _answers.clear()


def start_afresh() -> None:
    """For a new command in an old process, whose user may have changed the objects or the credentials."""
    import fsspec

    global _settings
    now = [item for item in os.environ.items() if item[0].startswith(_SETTINGS)], repr(fsspec.config.conf)
    if now != _settings:
        _stores.clear()
    _settings = now
    forget_listings()


os.register_at_fork(after_in_child=_stores.clear)  # their event loop is gone
os.register_at_fork(after_in_child=forget_listings)


def _listed(path: Path, only_itself: bool = False) -> Listing:
    answer = _answers.get((path, only_itself)) or _answers.setdefault((path, only_itself), _Answer())
    with answer.lock:
        if time.monotonic() > answer.expires:
            answer.listing = None
            with suppress(PermissionError), asking(path) as store:
                if only_itself:
                    answer.listing = {path.name: entry} if (entry := store.find(path)) else {}
                else:
                    answer.listing = store.listing(path)
            answer.expires = time.monotonic() + _LISTING_SECONDS
        if answer.listing is None:
            raise PermissionError(errno.EACCES, "the store does not let these credentials list it")
        return answer.listing


def _entry(path: Path) -> Entry | None:
    """`None` for a folder. A bucket's root is not listed for this: it may hold millions of objects."""
    if path.parent == path:
        return None
    siblings = None
    with suppress(PermissionError):  # a policy may open just one prefix
        siblings = None if path.parent.parent == path.parent else _listed(path.parent)
    if siblings is None:
        siblings = {path.name: None} if _listed(path) else _listed(path, only_itself=True)
    if path.name not in siblings:
        raise FileNotFoundError(errno.ENOENT, "the store has no such object")
    return siblings[path.name]


def _inode(path: Path, version: str) -> int:
    """A new version of an object is a new file."""
    return int.from_bytes(hashlib.sha256(os.fsencode(f"{path}\0{version}")).digest()[:7], "big")


def _status(path: Path, mode: int, entry: Entry) -> os.stat_result:
    fields = (mode, _inode(path, entry.version), 0, 1, 0, 0, entry.size, *[entry.modified_ns // 10**9] * 3)
    return os.stat_result(fields, {"st_mtime": entry.modified_ns / 1e9, "st_mtime_ns": entry.modified_ns})


def _read(path: Path, version: str, offset: int, nbytes: int) -> bytes:
    try:
        with asking(path) as store:
            return store.read(path, version, offset, offset + nbytes)
    except OSError:
        forget_listings()
        raise


_read_small = lru_cache(256)(_read)  # configs and headers are asked for again and again


class BucketFileSystem:
    def listing(self, folder: Path) -> list[str]:
        return list(_listed(normalized(folder)))

    def stat(self, path: Path, follow_links: bool = True) -> os.stat_result:
        if entry := _entry(path := normalized(path)):
            return _status(path, stat.S_IFREG, entry)
        newest = 0  # a folder is as old as its last file, as on a disk
        with suppress(PermissionError):
            inside = () if path.parent == path else _listed(path).values()
            newest = max((each.modified_ns for each in inside if each), default=0)
        return _status(path, stat.S_IFDIR, Entry(0, newest, ""))

    def open(self, path: Path) -> tuple[os.stat_result, BinaryIO]:
        """Every read of the stream is of the version that was opened, or fails."""
        if (entry := _entry(path := normalized(path))) is None:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))

        def read(offset: int, nbytes: int) -> bytes:
            return (_read_small if nbytes <= _SMALL_BYTES else _read)(path, entry.version, offset, nbytes)

        return _status(path, stat.S_IFREG, entry), stream_of(read, entry.size)


BUCKETS = BucketFileSystem()
