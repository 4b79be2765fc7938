"""Run Python twice as a launcher would, and write to a file the bytes that each process read and wrote.

usage: two_processes.py REPORT ARGUMENTS...
"""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path


def main(report: Path, arguments: list[str]) -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    environments = [{**os.environ, **shared, "GLOO_SOCKET_IFNAME": "lo", "RANK": rank} for rank in "01"]
    processes = [subprocess.Popen([sys.executable, *arguments], env=environment) for environment in environments]
    moved = []
    for process in processes:
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # its counters last until it is reaped
        counters = dict(line.split(": ") for line in Path(f"/proc/{process.pid}/io").read_text().splitlines())
        moved.append([int(counters["rchar"]), int(counters["wchar"])])
    report.write_text(json.dumps(moved))
    return max(abs(process.wait()) for process in processes)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
