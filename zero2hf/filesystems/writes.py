"""The changes that can be made on a disk and in a bucket alike."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from zero2hf.errors import BusyError, OutputError
from zero2hf.filesystems import local
from zero2hf.filesystems.bucket_staging import BucketStaging, at_once, delete, leftovers_in
from zero2hf.filesystems.buckets.file_system import BUCKETS, asking, forget_listings
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import is_dir, lexists
from zero2hf.filesystems.leases import Lease
from zero2hf.filesystems.staging import LocalStaging, Staging


def locked(path: Path, busy: str) -> AbstractContextManager[object]:
    """Hold a lock, or raise `BusyError(busy)`. It does not outlive its holder for long."""
    return Lease(path, busy) if in_bucket(path) else local.locked(path, busy)


@contextmanager
def staging_for(folder: Path) -> Iterator[Staging]:
    """Lock `folder`. Whatever is staged and not put into place disappears."""
    if in_bucket(folder):
        with BucketStaging(folder) as staging:
            yield staging
    else:
        with local.staging_in(folder) as path:
            yield LocalStaging(folder, path)


def clear_leftovers(folder: Path) -> None:
    """Remove what a killed run left, unless that run is in fact alive or the folder is not ours to change."""
    with suppress(BusyError, OutputError):
        names = (local.STAGING_NAME, local.LOCK_NAME)
        if leftovers_in(folder) if in_bucket(folder) else any(lexists(folder / name) for name in names):
            with staging_for(folder):
                pass


def write_text(path: Path, text: str) -> None:
    with local.writing(path):
        if in_bucket(path):
            with asking(path) as store:
                store.put(path, text.encode())
            forget_listings()
        else:
            path.write_text(text, "utf-8")


def remove(path: Path) -> None:
    """A file, if it is there."""
    if in_bucket(path):
        at_once(delete, [path])
    else:
        local.remove_file(path)


def _objects_in(folder: Path) -> Iterator[Path]:
    with local.writing(folder):
        paths = [folder / name for name in BUCKETS.listing(folder)]
    for path in paths:
        yield from _objects_in(path) if is_dir(path) else [path]


def remove_tree(folder: Path) -> None:
    """As much as can be removed. Look afterwards, if it matters."""
    if not in_bucket(folder):
        local.remove_folder(folder)
        return
    forget_listings()
    with suppress(OutputError):
        at_once(delete, list(_objects_in(folder)))
