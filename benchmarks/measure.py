"""Time contenders as whole processes."""

import errno
import json
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

STOPWATCH = Path(__file__).with_name("stopwatch.py")
_CHUNK = 4 << 20


class BenchmarkError(Exception):
    pass


@dataclass
class Contender:
    name: str
    arguments: Sequence[object]  # of the Python interpreter
    output: Path
    prepare: Callable[[], None] | None = None  # before each timing, instead of warming the inputs
    environment: Mapping[str, str] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    peak_rss: int = 0
    disk_reads: int = 0  # bytes; near zero if the cache really was warm

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass(frozen=True)
class Race:
    title: str
    contenders: list[Contender]
    peer: Contender | None  # the one that ratios refer to; a race without contenders has only its remark
    remark: str = ""


def run(contender: Contender, inputs: Path) -> None:
    """Add one timing. The output stays, for the caller to check and remove."""
    print(f"  {contender.name}", end="", file=sys.stderr, flush=True)
    os.sync()  # so that nobody pays for earlier writes
    contender.prepare() if contender.prepare else warm(files_in(inputs))
    command = [sys.executable, STOPWATCH, contender.output, sys.executable, *contender.arguments]
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        cwd=contender.output.parent,
        env={**os.environ, **contender.environment},
    )
    if done.returncode:
        raise BenchmarkError(f"{contender.name} failed:\n{done.stderr[-3000:]}")
    figures = json.loads(done.stdout)
    contender.seconds.append(figures["seconds"])
    contender.peak_rss = max(contender.peak_rss, figures["peak_rss"])
    contender.disk_reads = max(contender.disk_reads, figures["disk_reads"])
    print(f": {figures['seconds']:.2f} s", file=sys.stderr)


def take_turns(
    contenders: Sequence[Contender],
    inputs: Path,
    repeat: int,
    check: Callable[[Contender], None] | None = None,
) -> None:
    """Turns spread a drift of the machine over everyone. `check` sees each first output, in order."""
    for turn in range(repeat):
        for contender in contenders:
            run(contender, inputs)
            if check and turn == 0:
                check(contender)
            shutil.rmtree(contender.output, ignore_errors=True)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder))


def warm(paths: Iterable[Path], holes: bool = False) -> None:
    """Read files into the page cache. Their holes are the moments, which only some contenders read."""
    buffer = bytearray(_CHUNK)
    for path in 2 * list(paths):  # pages that were read only once are the first to go
        with path.open("rb", buffering=0) as file:
            try:
                while holes or file.seek(file.tell(), os.SEEK_DATA) >= 0:
                    if not file.readinto(buffer):
                        break
            except OSError as error:
                if error.errno != errno.ENXIO:  # no more data
                    raise


def evict(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
