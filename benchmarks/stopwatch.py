"""Run a command, sync what it wrote, and print its seconds, peak RSS and disk reads as JSON.

usage: stopwatch.py OUTPUT_DIR COMMAND...

This is a small program of its own because a process inherits `ru_maxrss` from the one that starts it.
"""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

SECONDS_BETWEEN_SAMPLES = 0.1


def rss_with_children(pid: int | str) -> int:
    with suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return pages * resource.getpagesize() + sum(map(rss_with_children, children))
    return 0


def sample(pid: int, samples: list[int]) -> None:
    """`ru_maxrss` knows only the largest single process."""
    while True:
        samples.append(rss_with_children(pid))
        time.sleep(SECONDS_BETWEEN_SAMPLES)


def main(output: Path, command: list[str]) -> int:
    start, samples = time.perf_counter(), []
    process = subprocess.Popen(command, stdout=sys.stderr)
    threading.Thread(target=sample, args=(process.pid, samples), daemon=True).start()
    if status := process.wait():
        print(f"exit status {status}", file=sys.stderr)
        return 1
    for path in (*output.rglob("*"), output, output.parent) if output.exists() else ():
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_rss = max([usage.ru_maxrss * 1024, *samples])
    print(json.dumps({"seconds": seconds, "peak_rss": peak_rss, "disk_reads": usage.ru_inblock * 512}))
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
