"""Runs tasks on threads. Reads, CRCs, casts and writes all release the GIL."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def default_threads() -> int:
    """At least a few, so that waiting for storage overlaps with work."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(16, max(4, cpus))


def load_torch() -> None:
    """Call this before running tasks that use torch, so that its own threads can be held back meanwhile."""
    import torch  # noqa: F401


@contextmanager
def _torch_on_one_thread() -> Iterator[None]:
    """Blocks are the unit of parallelism; a team of torch's threads for each would only contend."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_all(work: Callable[[Task], None], tasks: Iterable[Task], threads: int) -> None:
    """Draw tasks lazily and stop at the first failure. No thread outlives the call, even on Ctrl-C.

    An executor's `map` would create every task up front, and there may be millions.
    """
    pending = iter(tasks)
    lock, stop = threading.Lock(), threading.Event()
    failures: list[BaseException] = []
    running, changed = 0, threading.Condition()

    def drain() -> None:
        nonlocal running
        with changed:
            running += 1
        try:
            while not stop.is_set():
                with lock:
                    batch = list(islice(pending, 1))
                if not batch:
                    break
                work(batch[0])
        except BaseException as error:
            failures.append(error)
        finally:
            stop.set()
            with changed:
                running -= 1
                changed.notify_all()

    with _torch_on_one_thread():
        try:
            for _ in range(threads):
                if not stop.is_set():
                    threading.Thread(target=drain, name="zero2hf").start()
            stop.wait()
        finally:
            stop.set()
            with changed:  # not `Thread.join`, which an interrupt can leave believing the thread has ended
                changed.wait_for(lambda: running == 0)
    if failures:
        raise failures[0]


def map_in_order(function: Callable[[Task], Result], tasks: Iterable[Task], threads: int) -> list[Result]:
    results: dict[int, Result] = {}

    def work(numbered: tuple[int, Task]) -> None:
        results[numbered[0]] = function(numbered[1])

    run_all(work, enumerate(tasks), threads)
    return [results[index] for index in range(len(results))]
