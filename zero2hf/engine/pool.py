"""Runs tasks on threads. Reads, CRCs, casts and writes all release the GIL."""

from __future__ import annotations

import os
import resource
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import ModuleType
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

THREADS = 16  # however few the cores: storage is slow to answer, not to deliver
_ROOM_FOR_ANY_STACKS = 16 * 2**30
_POLL_SECONDS = 0.02
_IDLE = 0.6  # with less than this share of the cores in use, threads are waiting for storage
_torch: ModuleType | None = None  # not from `sys.modules`, where it appears while it is still being imported


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def busy_threads() -> int:
    """How many threads keep the cores busy while storage answers at once. More would only contend for the GIL."""
    return _cores() + 2


def stacks_are_limited() -> bool:
    """Whether `ulimit -v` or `ulimit -d` is tight. They count the 8 MB of each thread's unused stack."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(0 <= limit < _ROOM_FOR_ANY_STACKS for limit in limits)


def load_torch() -> None:
    """Import torch before tasks use it, so that `run_all` can hold back its threads."""
    global _torch
    import torch

    _torch = torch


@contextmanager
def _torch_on_one_thread() -> Iterator[None]:
    """Keep torch to one thread. Blocks run in parallel already, so more would only contend."""
    if (torch := _torch) is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _wait_for_idle_cores(stop: threading.Event, is_waiting: Callable[[], bool], cores: float) -> None:
    """Reads also come late when they wait for a core or the GIL, and more threads would make that worse."""
    while True:
        used = time.process_time()
        if stop.wait(_POLL_SECONDS) or (is_waiting() and time.process_time() - used < cores * _POLL_SECONDS):
            return


def run_all(
    work: Callable[[Task], None],
    tasks: Iterable[Task],
    threads: int,
    is_waiting: Callable[[], bool] | None = None,
    needs_gil: bool = False,
) -> None:
    """Draw tasks lazily and stop at the first failure. No thread outlives the call, even on Ctrl-C.

    An executor's `map` would create every task up front, and there may be millions. With `is_waiting`, threads
    beyond `busy_threads` start only while it says that the work is waiting for storage. So do all but the first
    if the work mostly `needs_gil`: handing that over at every system call makes two threads slower than one.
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

    at_once, idle_below = (1, _IDLE) if needs_gil else (busy_threads(), _IDLE * _cores())
    with _torch_on_one_thread():
        try:
            for started in range(threads):
                if started >= at_once and is_waiting:
                    _wait_for_idle_cores(stop, is_waiting, idle_below)
                    at_once *= 2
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
    """For reading metadata, which is Python's work unless storage is slow."""
    results: dict[int, Result] = {}

    def work(numbered: tuple[int, Task]) -> None:
        results[numbered[0]] = function(numbered[1])

    run_all(work, enumerate(tasks), threads, lambda: True, needs_gil=True)
    return [results[index] for index in range(len(results))]
