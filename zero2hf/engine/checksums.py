"""CRC-32s put together from blocks that arrive in any order, so that no byte is read twice."""

from __future__ import annotations

import threading
from bisect import bisect_right

from zlib_ng import zlib_ng

CrcRun = tuple[int, int, int]  # start, stop and CRC


class RunningCrc:
    """The checksummed runs of one storage. Runs that touch are combined at once."""

    __slots__ = ("_crcs", "_starts", "_stops")

    _lock = threading.Lock()  # one for all: there may be a million storages, and it is held briefly

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._stops: list[int] = []
        self._crcs: list[int] = []

    def add(self, offset: int, data: memoryview) -> None:
        """Take in the bytes at `offset`, less those that are known already."""
        stop = offset + len(data)
        with self._lock:
            gaps = self.gaps(offset, stop)
        for low, high in gaps:
            self.add_run(low, high, zlib_ng.crc32(data[low - offset : high - offset]))

    def add_run(self, start: int, stop: int, crc: int) -> None:
        with self._lock:
            # Another thread or process may have brought some of the same bytes; the rest then stays a gap.
            if self.gaps(start, stop) == [(start, stop)]:
                self._insert(start, stop, crc)

    @property
    def runs(self) -> list[CrcRun]:
        return list(zip(self._starts, self._stops, self._crcs, strict=True))

    def gaps(self, start: int, stop: int) -> list[tuple[int, int]]:
        found = []
        for index in range(bisect_right(self._stops, start), len(self._starts)):
            if self._starts[index] >= stop:
                break
            if self._starts[index] > start:
                found.append((start, self._starts[index]))
            start = self._stops[index]
        return [*found, (start, stop)] if start < stop else found

    def value(self, nbytes: int) -> int:
        if self.gaps(0, nbytes):
            raise AssertionError("a CRC was asked for before all its bytes were seen")
        return self._crcs[0] if nbytes else 0

    def _insert(self, start: int, stop: int, crc: int) -> None:
        first = last = bisect_right(self._stops, start)
        if last < len(self._starts) and self._starts[last] == stop:
            crc = zlib_ng.crc32_combine(crc, self._crcs[last], self._stops[last] - stop)
            stop, last = self._stops[last], last + 1
        if first and self._stops[first - 1] == start:
            first -= 1
            crc = zlib_ng.crc32_combine(self._crcs[first], crc, stop - start)
            start = self._starts[first]
        self._starts[first:last], self._stops[first:last], self._crcs[first:last] = [start], [stop], [crc]
