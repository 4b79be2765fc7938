"""A bounded pool of open files, so that thousands of ranks fit under `ulimit -n`."""

from __future__ import annotations

import os
import resource
import threading
import time
from collections import Counter
from contextlib import suppress

from zero2hf.filesystems.base import is_local
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import changed, damaged, opened, read_at, require_unchanged, unreadable
from zero2hf.tensors import SourceFile

_PROMPT_SECONDS = 3e-4  # a read from the page cache or a local SSD answers sooner
_PROMPT_BYTES_PER_SECOND = 1e9  # about what one thread can check and cast
_LONG_READ_BYTES, _READS_AHEAD = 2**17, 4
_SLOW_READS = 8  # this many late ones, with few prompt ones between, make storage slow


def fetch(file: SourceFile, offset: int, nbytes: int) -> bytes:
    """A range of a file that is not on this machine."""
    with opened(file.path) as (now, stream):
        if (now.size, now.modified_ns, now.inode) != (file.size, file.modified_ns, file.inode):
            raise changed(file.path)
        return read_at(stream, offset, nbytes)


class Descriptors:
    def __init__(self, looks_ahead: bool) -> None:
        soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.capacity = 2048 if soft_limit == resource.RLIM_INFINITY else min(2048, soft_limit // 4)
        self._open: dict[SourceFile, int] = {}
        self._users: Counter[SourceFile] = Counter()
        self._lock = threading.Lock()
        self._late_reads = 0
        self._looks_ahead = looks_ahead
        self._is_cold = False
        self.seen: set[SourceFile] = set()

    def are_slow(self) -> bool:
        """Whether more reads in flight would help, going by the last few."""
        return self._late_reads >= _SLOW_READS

    def _look_ahead(self, descriptor: int, offset: int, nbytes: int) -> None:
        """Ask the kernel for what follows a long read. From a cold cache that saves a tenth of the time."""
        if self._looks_ahead and nbytes >= _LONG_READ_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(descriptor, offset + nbytes, _READS_AHEAD * nbytes, os.POSIX_FADV_WILLNEED)

    def _time(self, seconds: float, nbytes: int) -> None:
        is_late = seconds > _PROMPT_SECONDS + nbytes / _PROMPT_BYTES_PER_SECOND
        self._is_cold |= is_late
        self._late_reads = min(self._late_reads + 1, 2 * _SLOW_READS) if is_late else max(self._late_reads - 2, 0)

    def read_into(self, file: SourceFile, offset: int, buffer: memoryview) -> None:
        """`pread`, not `mmap`: a truncated file or a network fault is then an error and not SIGBUS."""
        if file not in self._open and not is_local(file.path):
            started = time.perf_counter()
            buffer[:] = fetch(file, offset, len(buffer))
            if in_bucket(file.path):
                self._time(time.perf_counter() - started, len(buffer))
            self.seen.add(file)
            return
        try:
            descriptor = self._acquire(file)
            try:
                if self._is_cold:
                    self._look_ahead(descriptor, offset, len(buffer))
                done, started = 0, time.perf_counter()
                while done < len(buffer):
                    if not (count := os.preadv(descriptor, [buffer[done:]], offset + done)):
                        require_unchanged(file)
                        raise damaged(file.path, "it ends early")
                    done += count
                self._time(time.perf_counter() - started, done)
            finally:
                with self._lock:
                    self._users[file] -= 1
        except OSError as error:
            raise unreadable(file.path, error) from error

    def _acquire(self, file: SourceFile) -> int:
        with self._lock:
            if file in self._open:
                self._users[file] += 1
                return self._open[file]
        descriptor = os.open(file.path, os.O_RDONLY)  # outside the lock: it may wait for a server
        surplus = [descriptor]
        try:
            status = os.fstat(descriptor)
            if (status.st_size, status.st_mtime_ns, status.st_ino) != (file.size, file.modified_ns, file.inode):
                raise changed(file.path)
            with self._lock:
                if file not in self._open:
                    surplus = self._evict()
                    self._open[file] = descriptor
                    self.seen.add(file)
                self._users[file] += 1
                return self._open[file]
        finally:
            for unused in surplus:
                os.close(unused)

    def _evict(self) -> list[int]:
        """Give up the newest idle file. Ranks are visited in a cycle, where dropping the oldest always misses."""
        if len(self._open) < self.capacity:
            return []
        idle = next((file for file in reversed(self._open) if not self._users[file]), None)
        return [] if idle is None else [self._open.pop(idle)]

    def close(self) -> None:
        with self._lock:
            while self._open:
                os.close(self._open.popitem()[1])
