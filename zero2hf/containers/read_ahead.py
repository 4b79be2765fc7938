"""Serves the many small reads of a parser from a few large ones: on network storage each costs milliseconds."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from zero2hf.filesystems.files import read_at

Span = tuple[int, int]  # an offset and a length

READS_IN_FLIGHT = 32  # they wait rather than compute, so the number of cores has no say
_LEAST = 2**14
_MOST = 2**20
_GAP = 2**16  # reading across this much is cheaper than another call
_SLOW_SECONDS = 1e-3
_fanning_out = threading.Lock()  # one file at a time: where there are many, they fill the queue themselves


class ReadAhead:
    """Reads an open file by offset, and keeps the last few reads with some bytes beyond them."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream, self._size = stream, size
        self._held: deque[tuple[int, bytes]] = deque(maxlen=4)

    def read(self, offset: int, nbytes: int) -> bytes:
        for start, data in tuple(self._held):
            if start <= offset and offset + nbytes <= start + len(data):
                return data[offset - start : offset - start + nbytes]
        offset = min(offset, self._size)
        data = read_at(self._stream, offset, max(nbytes, min(_LEAST, self._size - offset)))
        if len(data) < _MOST:
            self._held.append((offset, data))
        return data[:nbytes]

    def read_each(self, spans: Sequence[Span]) -> list[bytes]:
        """The bytes of each span. Spans that follow each other closely are read as one."""
        runs: list[list[Span]] = []
        start = stop = 0
        for span in spans:
            if runs and stop <= span[0] <= stop + _GAP and span[0] - start < _MOST:
                runs[-1].append(span)
            else:
                runs.append([span])
                start = span[0]
            stop = span[0] + span[1]
        found: list[bytes] = []
        started = time.monotonic()
        for done, run in enumerate(runs, 1):
            found += self._read_run(run)
            slow = time.monotonic() - started > done * _SLOW_SECONDS
            if slow and len(runs) - done > READS_IN_FLIGHT // 4 and _fanning_out.acquire(blocking=False):
                try:
                    with ThreadPoolExecutor(READS_IN_FLIGHT) as pool:
                        return found + [data for rest in pool.map(self._read_run, runs[done:]) for data in rest]
                finally:
                    _fanning_out.release()
        return found

    def _read_run(self, run: list[Span]) -> list[bytes]:
        first = run[0][0]
        data = self.read(first, sum(run[-1]) - first)
        return [data[offset - first : offset - first + nbytes] for offset, nbytes in run]
