"""Run ranks as forks, so that the libraries are imported only once.

Fork from a process that has imported torch but has not computed with several threads.
"""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 150
LOG_TAIL = 4000


def in_forks(
    target: Callable[..., None],
    calls: Sequence[tuple[Any, ...]] = ((),),
    *,
    cwd: Path | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> None:
    """Call `target` with each tuple of arguments, each in a fork of its own.

    The first failure ends the others and raises ChildProcessError with the end of their output.
    """
    with tempfile.TemporaryFile("a+", errors="replace") as log:

        def child(*arguments: Any) -> None:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # pytest replaces them
            if cwd is not None:
                os.chdir(cwd)
            target(*arguments)

        sys.stdout.flush()
        context = multiprocessing.get_context("fork")
        if problem := supervise([context.Process(target=child, args=call) for call in calls], timeout):
            log.seek(0)
            raise ChildProcessError(f"a fork {problem}\n{log.read()[-LOG_TAIL:]}")


def supervise(processes: Sequence[Any], timeout: float) -> str | None:
    """Run the processes until all have ended or one has failed; say what went wrong, if anything."""
    running = []
    try:
        for process in processes:
            process.start()
            running.append(process)
        while running:
            done = multiprocessing.connection.wait([process.sentinel for process in running], timeout)
            if not done:
                return "timed out"
            for process in [process for process in running if process.sentinel in done]:
                process.join()
                running.remove(process)
                if process.exitcode:
                    return f"exited with {process.exitcode}"
        return None
    finally:
        for process in running:
            process.kill()
            process.join()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(
    target: Callable[..., None],
    world: int,
    *arguments: Any,
    cwd: Path | None = None,
    timeout: float = TIMEOUT_SECONDS,
) -> None:
    """Call `target(*arguments)` on `world` ranks that have joined one gloo process group."""
    from .cpu import deepspeed

    port = free_port()

    def one_rank(rank: int) -> None:
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": port, "CROSS_RANK": 0, "CROSS_SIZE": 1}
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), world)
        os.environ.update({key: str(value) for key, value in (ranks | sizes).items()})
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        target(*arguments)
        deepspeed.comm.barrier()

    in_forks(one_rank, [(rank,) for rank in range(world)], cwd=cwd, timeout=timeout)
