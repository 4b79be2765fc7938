"""Fetches from buckets what the next tasks will read: merged into large ranges, with many in flight."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, NamedTuple

from zero2hf.containers.bundle import ReadInto, ranges_of
from zero2hf.engine.pool import Task, stacks_are_limited
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.descriptors import fetch
from zero2hf.tensors import Read, SourceFile

_REQUESTS_IN_FLIGHT = 32
_REQUEST_BYTES = 8 * 2**20  # at most
_GAP_BYTES = 2**16  # fetching across this much is cheaper than another request
_WINDOW_BYTES = 32 * 2**20
_WINDOW_BYTES_PER_FILE = 2**20  # on many ranks a window grows, or its requests would be tiny
_AHEAD_BYTES = 64 * 2**20  # and the most that a window grows to

Range = tuple[int, int]  # start and stop


class _Request(NamedTuple):
    start: int
    stop: int
    data: Future[bytes]


def merged(ranges: Iterable[Range]) -> Iterator[Range]:
    """Ranges for requests that cover `ranges`, in order."""
    runs: list[list[int]] = []
    for start, stop in sorted(ranges):
        if runs and start <= runs[-1][1] + _GAP_BYTES:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    for start, stop in runs:
        length = -(-(stop - start) // -(-(stop - start) // _REQUEST_BYTES))
        yield from ((at, min(at + length, stop)) for at in range(start, stop, length))


class _Window:
    """Some tasks in a row, and the requests for what they read. It goes with the last task that holds it."""

    def __init__(self) -> None:
        self.tasks: deque[Any] = deque()
        self.ranges: dict[SourceFile, list[Range]] = defaultdict(list)
        self.requests: dict[SourceFile, list[_Request]] = {}
        self.nbytes = 0

    @property
    def is_full(self) -> bool:
        return self.nbytes >= min(max(_WINDOW_BYTES, len(self.ranges) * _WINDOW_BYTES_PER_FILE), _AHEAD_BYTES)

    def add(self, task: Any, reads: Iterable[Read]) -> None:
        self.tasks.append(task)
        for storages, offset, nbytes in reads:
            # A very large one is of a tensor that many blocks share, and that the reader keeps once it has it.
            if nbytes * len(storages) > _WINDOW_BYTES or self.nbytes > _AHEAD_BYTES:
                continue
            self.nbytes += nbytes * len(storages)  # local ones too, or a window might take all tasks
            for storage in storages:
                if nbytes and offset + nbytes <= storage.nbytes and in_bucket(storage.file.path):
                    self.ranges[storage.file] += ranges_of(storage, offset, nbytes)

    def covering(self, file: SourceFile, start: int, stop: int) -> list[_Request]:
        """The requests that together have the whole range, if there are such."""
        requests, found = self.requests.get(file, []), []
        for index in range(bisect_right(requests, start, key=lambda request: request.stop), len(requests)):
            if start >= stop or requests[index].start > start:
                break
            found.append(requests[index])
            start = requests[index].stop
        return found if start >= stop else []


class Fetcher:
    """Stands before another way of reading, which gets whatever has not been foreseen."""

    def __init__(self, read_into: ReadInto) -> None:
        self._read_into = read_into
        self._windows: list[weakref.ref[_Window]] = []
        self._has_met_bucket = False  # until then, tasks pass at no cost

    def read_into(self, file: SourceFile, offset: int, out: memoryview) -> None:
        for reference in self._windows:
            if (window := reference()) and (requests := window.covering(file, offset, offset + len(out))):
                for start, stop, data in requests:
                    low, high = max(start, offset), min(stop, offset + len(out))
                    out[low - offset : high - offset] = memoryview(data.result())[low - start : high - start]
                return
        self._has_met_bucket = self._has_met_bucket or in_bucket(file.path)
        self._read_into(file, offset, out)

    def _send_for(self, window: _Window, pool: ThreadPoolExecutor) -> None:
        for file, ranges in window.ranges.items():
            window.requests[file] = [
                _Request(start, stop, pool.submit(fetch, file, start, stop - start)) for start, stop in merged(ranges)
            ]
        self._windows = [*(each for each in self._windows if each()), weakref.ref(window)]

    def ahead_of(
        self, tasks: Iterable[Task], reads_of: Callable[[Task], Iterable[Read]]
    ) -> Generator[tuple[Task, object]]:
        """Each task, with an object to hold while it runs. Close the iterator afterwards."""
        pending = iter(tasks)
        first = list(islice(pending, 1))
        self._has_met_bucket |= any(in_bucket(read.storages[0].file.path) for each in first for read in reads_of(each))
        pending = chain(first, pending)
        while not self._has_met_bucket:
            if (task := next(pending, None)) is None:
                return
            yield task, None
        pool = ThreadPoolExecutor(4 if stacks_are_limited() else _REQUESTS_IN_FLIGHT, "zero2hf-fetch")
        windows: deque[_Window] = deque()
        try:
            while True:
                while sum(window.nbytes for window in list(windows)[1:]) < _AHEAD_BYTES:
                    window = _Window()
                    while not window.is_full and (task := next(pending, None)) is not None:
                        window.add(task, reads_of(task))
                    if not window.tasks:
                        break
                    self._send_for(window, pool)
                    windows.append(window)
                if not windows:
                    return
                while windows[0].tasks:
                    yield windows[0].tasks.popleft(), windows[0]
                windows.popleft()
        except GeneratorExit:
            pool.shutdown(cancel_futures=True)
        finally:
            pool.shutdown()
