"""Writes files in a process of its own, which shares no GIL with what this one does meanwhile."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.engine.progress import Advance
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import write_files

_START = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(int(sys.argv[1]))"
_NICENESS = 5  # what the parent does cannot be spread over cores, so it goes first


class BackgroundWriter:
    """`write_files` with checksums, refusing all that is not finite. It does not say why it failed."""

    def __init__(self, files: Mapping[Path, FileLayout], threads: int) -> None:
        import cloudpickle  # layouts hold closures

        order, self._paths = cloudpickle.dumps((files, threads)), list(files)
        ours, theirs = os.pipe()
        self._reports = open(ours, "rb")  # noqa: SIM115
        with open(theirs, "wb"):
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs), *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs],
            )
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(order)
            self._process.stdin.flush()

    def finish(self, advance: Advance) -> dict[Path, int]:
        """The CRC of each file once all are checked and synced. On failure, nothing."""
        written = 0
        for line in self._reports:
            report = json.loads(line) if line.endswith(b"\n") else written
            if isinstance(report, list):
                return dict(zip(self._paths, report, strict=True))
            advance(report - written)
            written = report
        advance(-written)
        return {}

    def stop(self) -> None:
        """Kill the process. Nothing more is written once this returns."""
        self._process.kill()
        self._process.wait()
        self._reports.close()
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(os.EX_TEMPFAIL)


def serve(reports: int) -> None:
    """The child's main function. It reports lines of JSON: the bytes written so far, and last the CRCs."""
    files, threads = pickle.load(sys.stdin.buffer)
    os.nice(_NICENESS)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    written, lock = 0, threading.Lock()

    def advance(nbytes: int) -> None:
        nonlocal written
        with lock, suppress(BlockingIOError):  # the parent is not listening yet
            written += nbytes
            os.write(reports, b"%d\n" % written)

    os.set_blocking(reports, False)
    with Reader(threads) as reader:
        crcs = write_files(files, reader, FiniteCheck(), advance, checksum=True)
    os.set_blocking(reports, True)
    with open(reports, "w") as stream:
        print(written, json.dumps([crcs[path] for path in files]), sep="\n", file=stream)
