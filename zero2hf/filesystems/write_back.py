"""Sends output to the disk as it is written, and keeps it from filling the page cache."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from pathlib import Path

from zero2hf.filesystems.local import descriptor_of

WINDOW_BYTES = 128 * 2**20
_WORTH_STARTING = 2**18


def release(descriptor: int, offset: int = 0, nbytes: int = 0) -> None:
    """Start writing a range's dirty pages, and drop its clean ones. By default, the whole file's."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, nbytes, os.POSIX_FADV_DONTNEED)


def _settle(path: Path) -> None:
    with descriptor_of(path, os.O_WRONLY) as descriptor:
        getattr(os, "fdatasync", os.fsync)(descriptor)
        release(descriptor)


class WriteBack:
    """After each window of bytes, one thread waits for the disk and drops the pages while the others write on.

    The cache then holds about two windows of output. A training job's data stays in it, the kernel hands out the
    same pages again, which is cheaper than fresh ones, and little is left for the final sync.
    """

    def __init__(self) -> None:
        self._paths: set[Path] = set()
        self._nbytes = 0
        self._counting, self._settling = threading.Lock(), threading.Lock()

    def wrote(self, path: Path, descriptor: int, offset: int, nbytes: int) -> None:
        if nbytes >= _WORTH_STARTING:
            release(descriptor, offset, nbytes)
        with self._counting:
            self._paths.add(path)
            self._nbytes += nbytes
            if self._nbytes < WINDOW_BYTES:
                return
            self._settling.acquire()  # if the last window is still on its way, all threads come to wait here
            paths, self._paths, self._nbytes = self._paths, set(), 0
        try:
            for written in paths:
                _settle(written)
        finally:
            self._settling.release()
