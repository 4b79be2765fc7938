"""Staging for a folder in a bucket, which has no renames.

A new file waits as an unfinished upload to its own key, and completing that is its rename. A file that is to go is
first copied, within the store. Each writer lists its uploads in the folder, and whoever gets the lock next aborts
them: a writer that only stalled can then complete none.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from zero2hf.errors import CheckpointError, Error
from zero2hf.filesystems.buckets.file_system import BUCKETS, asking, forget_listings
from zero2hf.filesystems.files import is_plain_name, read_json
from zero2hf.filesystems.leases import Lease
from zero2hf.filesystems.local import LOCK_NAME, busy_output, uninterrupted, writing
from zero2hf.filesystems.staging import Undo
from zero2hf.filesystems.uploads import Upload

Item = TypeVar("Item")
Result = TypeVar("Result")

EARLIER = ".zero2hf-earlier-"
_UPLOADS = ".zero2hf-uploads-"
_AT_ONCE = 16


def at_once(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Make requests that change a bucket. All have ended when it returns or raises."""
    pool = ThreadPoolExecutor(_AT_ONCE, "zero2hf-bucket")
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)
        forget_listings()


def delete(path: Path) -> None:
    with writing(path), asking(path) as store:
        store.delete(path)


def _copy(source: Path, target: Path) -> None:
    with writing(target), asking(target) as store:
        store.copy(source, target)


def _abort(path: Path, upload: str) -> None:
    with writing(path), asking(path) as store:
        store.abort_upload(path, upload)


def _is_there(path: Path) -> bool:
    """Unlike `exists`, it does not take a denied listing for an absent file."""
    with writing(path):
        return path.name in BUCKETS.listing(path.parent)


def leftovers_in(folder: Path, prefixes: tuple[str, ...] = (LOCK_NAME, EARLIER, _UPLOADS)) -> list[Path]:
    with writing(folder):
        return [folder / name for name in BUCKETS.listing(folder) if name.startswith(prefixes)]


class BucketStaging(ExitStack):
    """Leave it without an exception only if the folder is right: the copies of all earlier files then go."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder
        self._lease = Lease(folder / LOCK_NAME, busy_output(folder))
        self._numbers = count()
        self._staged: dict[str, Upload] = {}
        self._unfinished: set[Upload] = set()
        self._copies: dict[str, Path | None] = {}  # of each file as it is now; `None` where there is none
        self._standing = 0  # changes that have not been taken back

    def __enter__(self) -> BucketStaging:
        with ExitStack() as undone:
            undone.enter_context(self._lease)
            for journal in leftovers_in(self.path, (_UPLOADS,)):
                self._abort_listed(journal)
            self.push(undone.pop_all())
        self.push(self._clear_away)
        return self

    def _abort_listed(self, journal: Path) -> None:
        listed: dict[str, Any] = {}
        with suppress(CheckpointError):  # its writer has just cleared it away
            listed = read_json(journal)
        inside = [name for name in listed if all(map(is_plain_name, name.split("/")))]
        at_once(lambda name: _abort(self.path / name, str(listed[name])), inside)
        at_once(delete, [journal])

    def _clear_away(self, failure: type[BaseException] | None, *_: object) -> None:
        ours = (_UPLOADS + self._lease.token, *[EARLIER + self._lease.token[:8]] * (not self._standing))
        with uninterrupted(), suppress(Error):  # the next writer does it
            at_once(lambda upload: _abort(upload.path, upload.id), self._unfinished)
            going = leftovers_in(self.path, ours if failure else (*ours, EARLIER))
            if going:
                self._lease.require_held()  # after the listing, which may else have the next writer's copies
            at_once(delete, going)

    def _begin(self, sizes: Mapping[str, int]) -> dict[str, Upload]:
        def begin(name: str) -> Upload:
            with writing(path := self.path / name), asking(path) as store:
                self._unfinished.add(upload := Upload(path, sizes[name], store.begin_upload(path)))
            return upload

        uploads = dict(zip(sizes, at_once(begin, sizes), strict=True))
        journal = self.path / f"{_UPLOADS}{self._lease.token}-{next(self._numbers)}"
        with writing(self.path), asking(journal) as store:
            store.put(journal, json.dumps({name: upload.id for name, upload in uploads.items()}).encode())
        return uploads

    def stage(self, sizes: Mapping[Path, int]) -> dict[Path, Upload]:
        """Begin the uploads of new files."""
        uploads = self._begin({str(path.relative_to(self.path)): size for path, size in sizes.items()})
        self._staged |= uploads
        return {upload.path: upload for upload in uploads.values()}

    def keep(self, names: Iterable[str]) -> dict[str, Path]:
        """Copy files that are about to change to hidden names in the folder, and give those."""
        names = list(names)
        stem = EARLIER + self._lease.token[:8]
        new = {
            name: self.path / f"{stem}-{next(self._numbers)}-{name.replace('/', '--')}"
            if _is_there(self.path / name)
            else None
            for name in names
            if name not in self._copies
        }
        if copied := [(self.path / name, copy) for name, copy in new.items() if copy]:
            at_once(lambda pair: _copy(*pair), copied)
        self._copies |= new
        return {name: copy for name in names if (copy := self._copies[name])}

    def _take_back(self, changes: Sequence[tuple[Path, Upload | None, Path | None]]) -> None:
        def restore(change: tuple[Path, Upload | None, Path | None]) -> None:
            path, upload, copy = change
            if upload in self._unfinished:  # or a request that got no answer could still complete it
                _abort(path, upload.id)
            _copy(copy, path) if copy else delete(path)

        self._lease.require_held()
        at_once(restore, changes)
        self._standing -= 1

    def _change(self, uploads: Mapping[str, Upload | None], undo: Undo) -> None:
        """Complete each upload, or delete the file that has none."""

        def change(name: str) -> None:
            if upload := uploads[name]:
                upload.complete()
                self._unfinished.remove(upload)
                del self._copies[name]
            else:
                delete(self.path / name)
                self._copies[name] = None

        names = list(uploads)
        self.keep(names)
        for batch in (names[at : at + _AT_ONCE] for at in range(0, len(names), _AT_ONCE)):
            self._lease.require_held()
            # Beforehand, since a request that fails may have had its effect.
            undo.append(partial(self._take_back, [(self.path / n, uploads[n], self._copies[n]) for n in batch]))
            self._standing += 1
            at_once(change, batch)

    def set_aside(self, names: Sequence[str], undo: Undo) -> None:
        self._change(dict.fromkeys(self.keep(names)), undo)

    def put(self, names: Sequence[str], small: Iterable[str], undo: Undo) -> None:
        self._change({name: self._staged[name] for name in names}, undo)

    def overwrite(self, name: str, data: bytes, undo: Undo) -> None:
        upload = self._begin({name: len(data)})[name]
        for index in upload.parts:
            upload.send(index, data[index * upload.part_bytes : (index + 1) * upload.part_bytes])
        self._change({name: upload}, undo)
