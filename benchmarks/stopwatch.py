"""Run a command, sync what it wrote, and print its seconds, peak RSS and disk reads as JSON.

usage: stopwatch.py OUTPUT_DIR COMMAND...

This is a small program of its own because a process inherits `ru_maxrss` from the one that starts it.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path


def main(output: Path, command: list[str]) -> int:
    start = time.perf_counter()
    if status := subprocess.call(command, stdout=sys.stderr):
        print(f"exit status {status}", file=sys.stderr)
        return 1
    for path in (*output.rglob("*"), output, output.parent):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    seconds = time.perf_counter() - start
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    figures = {"seconds": seconds, "peak_rss": usage.ru_maxrss * 1024, "disk_reads": usage.ru_inblock * 512}
    print(json.dumps(figures))
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
