"""A lock in a bucket: an object that is created conditionally, and that its holder keeps rewriting."""

from __future__ import annotations

import re
import tempfile
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from zero2hf.errors import BucketError, BusyError, Error
from zero2hf.filesystems.buckets.file_system import asking, forget_listings
from zero2hf.filesystems.buckets.store import Entry, OtherVersion
from zero2hf.filesystems.files import exists
from zero2hf.filesystems.local import locked, writing

LEASE_SECONDS = 60.0
_RENEWALS = 6  # in the time of one lease


class _Holder(NamedTuple):
    token: str
    entry: Entry


def _sign_of_life(token: str) -> Path:
    """A file that the holder locks on its own machine, so that the next process there need not wait for its lease."""
    return Path(tempfile.gettempdir(), f".zero2hf-{token}.lock")


def _is_abandoned(holder: _Holder) -> bool:
    with suppress(Error):
        if re.fullmatch("[0-9a-f]{32}", holder.token) and exists(sign := _sign_of_life(holder.token)):
            with locked(sign, ""):
                return True
    return time.time() - holder.entry.modified_ns / 1e9 > LEASE_SECONDS


class Lease(ExitStack):
    """Holds the lock `path`, or raises `BusyError(busy)`. A holder that stalls may lose it: see `require_held`."""

    def __init__(self, path: Path, busy: str) -> None:
        super().__init__()
        self.token = uuid.uuid4().hex
        self._path, self._busy = path, busy
        self._version: str | None = None
        self._turn, self._released = threading.Lock(), threading.Event()

    def _holder(self) -> _Holder | None:
        with asking(self._path) as store:
            if not (entry := store.find(self._path)):
                return None
            content = store.read(self._path, entry.version, 0, min(entry.size, 32)) if entry.size else b""
        return _Holder(content.decode(errors="replace"), entry)

    def _recognise(self) -> None:
        """Take the lock's version for ours if its token is: the answer to a write may have been lost."""
        with suppress(OtherVersion, FileNotFoundError):
            if (holder := self._holder()) and holder.token == self.token:
                self._version = holder.entry.version
                return
        raise BusyError(self._busy)

    def _write(self) -> None:
        content = f"{self.token} {time.time_ns()}\n".encode()  # an ETag changes only with the content
        try:
            with asking(self._path) as store:
                self._version = store.put_if(self._path, content, self._version)
        except (OtherVersion, FileNotFoundError):
            self._recognise()

    def _keep_renewing(self) -> None:
        with suppress(BusyError):
            while not self._released.wait(LEASE_SECONDS / _RENEWALS):
                with self._turn:
                    try:
                        if not self._released.is_set():
                            self._write()
                    except (BucketError, OSError):
                        continue  # the next renewal may get through

    def __enter__(self) -> Lease:
        with ExitStack() as undone, writing(self._path.parent):
            undone.enter_context(locked(_sign_of_life(self.token), self._busy))
            try:
                holder = self._holder()
            except (OtherVersion, FileNotFoundError):  # it was renewed or released this moment
                raise BusyError(self._busy) from None
            if holder and not _is_abandoned(holder):
                raise BusyError(self._busy)
            self._version = holder.entry.version if holder else None
            undone.callback(self._release)
            self._write()
            self.push(undone.pop_all())
        threading.Thread(target=self._keep_renewing, name="zero2hf-lease", daemon=True).start()
        forget_listings()  # they are from before the last holder finished
        return self

    def require_held(self) -> None:
        with self._turn, writing(self._path.parent):
            with asking(self._path) as store:
                entry = store.find(self._path)
            if not entry or entry.version != self._version:
                self._recognise()

    def _release(self) -> None:
        self._released.set()
        with self._turn, suppress(Error, OSError):  # else it expires
            self._recognise()
            with asking(self._path) as store:
                store.delete(self._path)
        forget_listings()
