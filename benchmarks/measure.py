"""Time contenders as whole processes, each from a warm cache."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

STOPWATCH = Path(__file__).with_name("stopwatch.py")


class BenchmarkError(Exception):
    pass


@dataclass
class Contender:
    name: str
    arguments: Sequence[object]  # of the Python interpreter
    output: Path
    seconds: list[float] = field(default_factory=list)
    peak_rss: int = 0
    disk_reads: int = 0  # bytes; near zero if the cache really was warm


@dataclass(frozen=True)
class Race:
    title: str
    contenders: list[Contender]
    peer: Contender  # the one that ratios refer to
    remark: str = ""


def run(contender: Contender, inputs: Path) -> None:
    """Add one timing. The output stays, for the caller to check and remove."""
    print(f"  {contender.name}", end="", file=sys.stderr, flush=True)
    os.sync()  # so that nobody pays for earlier writes
    _warm(inputs)
    command = [sys.executable, STOPWATCH, contender.output, sys.executable, *contender.arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=contender.output.parent)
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
            shutil.rmtree(contender.output)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in _files(folder))


def _warm(folder: Path) -> None:
    buffer = bytearray(4 << 20)
    for path in _files(folder):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]
