"""Give each model type a fork of its own, with limits on time and memory."""

import gc
import multiprocessing
import os
import resource
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

from .outcome import Outcome, Verdict

SECONDS = 60
MEMORY = 6 << 30

Trial = Callable[[str, Path], Iterator[Outcome]]


def run_all(trial: Trial, model_types: Iterable[str], root: Path, jobs: int) -> Iterator[tuple[str, Outcome]]:
    """Yield each type's last outcome as its fork ends. What it printed is in `root/TYPE/log.txt`."""
    context = multiprocessing.get_context("fork")
    waiting = list(model_types)[::-1]
    running = {}
    outcomes = dict.fromkeys(waiting, Outcome(Verdict.NOT_BUILT, detail="the fork did not start"))
    while waiting or running:
        while waiting and len(running) < jobs:
            model_type = waiting.pop()
            receiver, sender = context.Pipe(duplex=False)
            arguments = (trial, model_type, root / model_type, sender)
            process = context.Process(target=_child, args=arguments, daemon=True)
            process.start()
            sender.close()
            running[receiver] = model_type, process
        for receiver in wait(list(running)):
            model_type, process = running[receiver]
            try:
                outcomes[model_type] = receiver.recv()
            except EOFError:
                del running[receiver]
                process.join()
                yield model_type, outcomes[model_type]


def _child(trial: Trial, model_type: str, folder: Path, sender: Connection) -> None:
    gc.disable()  # a collection would touch, and so copy, the whole inherited heap
    signal.alarm(SECONDS)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    folder.mkdir()
    with (folder / "log.txt").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    for outcome in trial(model_type, folder):
        sender.send(outcome)
