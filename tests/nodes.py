"""Processes that stand for nodes, each with a disk of its own."""

import multiprocessing
import os
import re
import shutil
import socket
from pathlib import Path

# Each process works in its node's folder, so this one path leads to other files in each.
ON_THIS_NODE = Path("/proc/self/cwd/checkpoint")


def scatter(checkpoint, root, nodes):
    """Deal the ranks out as node-local disks hold them. Only the first node has configs and `latest`."""
    folders = [root / f"node{index}" for index in range(nodes)]
    for path in filter(Path.is_file, checkpoint.rglob("*")):
        rank = re.search(r"zero_pp_rank_(\d+)|/rank(\d+)/", str(path.relative_to(checkpoint)))
        target = folders[int(rank[1] or rank[2]) % nodes if rank else 0] / "checkpoint" / path.relative_to(checkpoint)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, target)
    return folders


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_each(folders, work, timeout=60):
    """What `work(rank)` returns or raises in each process; `None` for one that died."""
    context, port = multiprocessing.get_context("fork"), free_port()

    def run(rank, pipe):
        import torch

        torch.set_num_threads(1)  # the parent's OpenMP threads did not survive the fork
        os.chdir(folders[rank])
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(folders)), ZERO2HF_TIMEOUT=str(timeout))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        try:
            pipe.send(work(rank))
        except Exception as error:
            pipe.send(error)

    started = []
    for rank in range(len(folders)):
        ours, theirs = context.Pipe(duplex=False)
        started.append((context.Process(target=run, args=(rank, theirs)), ours))
        started[-1][0].start()
        theirs.close()
    outcomes = []
    for process, pipe in started:
        try:
            outcomes.append(pipe.recv() if pipe.poll(timeout + 15) else None)
        except EOFError:
            outcomes.append(None)
        process.join(5)
    for process, _ in started:
        process.kill()
        process.join()
    return outcomes
