"""Progress on stderr: a bar on a terminal, a line now and then in a log."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from zero2hf.text import size

Advance = Callable[[int], None]
SECONDS_BETWEEN_LINES = 30.0


class _LogMeter:
    """Stands in for tqdm where stderr is no terminal."""

    def __init__(self, label: str, total: int) -> None:
        self.label, self.total, self.done = label, total, 0
        self.started = self.printed = time.monotonic()
        print(f"{label} {size(total)}", file=sys.stderr, flush=True)

    def update(self, nbytes: int) -> None:
        self.done += nbytes
        now = time.monotonic()
        if now - self.printed >= SECONDS_BETWEEN_LINES and self.done:
            self.printed = now
            rate = self.done / max(now - self.started, 1e-9)
            left = f"{size(rate)}/s, {(self.total - self.done) / rate:.0f} s left"
            print(f"{self.label} {size(self.done)} of {size(self.total)}, {left}", file=sys.stderr, flush=True)

    def close(self) -> None:
        pass


@contextmanager
def progress(label: str, total: int, show: bool) -> Iterator[Advance]:
    if not show:
        yield lambda nbytes: None
        return
    if sys.stderr.isatty():
        from tqdm import tqdm

        meter = tqdm(desc=label, total=total, unit="B", unit_scale=True, dynamic_ncols=True)
    else:
        meter = _LogMeter(label, total)
    lock = threading.Lock()

    def advance(nbytes: int) -> None:
        with lock:
            meter.update(nbytes)

    try:
        yield advance
    finally:
        meter.close()
