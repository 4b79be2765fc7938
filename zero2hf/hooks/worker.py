"""The background process of a hook. It lives as long as training, so that it pays for imports once.

Each line of input is a request in JSON, and an empty line is the end. Each answer is a pickle on stdout.
"""

from __future__ import annotations

import json
import logging
import os
import pickle
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from zero2hf.core.location import Location
from zero2hf.errors import BusyError
from zero2hf.hooks.one_step import handle
from zero2hf.hooks.results import SweptStep, in_words
from zero2hf.hooks.steps import Step
from zero2hf.hooks.sweep_options import SweepOptions
from zero2hf.hooks.sweeping import CLAIM_POLL_SECONDS
from zero2hf.notes import Notes, log
from zero2hf.runs.trainers import TRAINERS

_END = (1, "")  # sorts after every request


def _listen(requests: queue.PriorityQueue[tuple[int, str]], only_last: bool) -> None:
    """The newest request comes first: if conversion falls behind, the older steps are about to be deleted."""
    held = None
    with open(os.dup(0)) as lines:  # not sys.stdin, whose lock the interpreter needs in order to exit
        for number, line in enumerate(lines):
            if not line.strip():  # the pipe's end may never come, since data loaders inherit it
                break
            held = -number, line
            if not only_last:
                requests.put(held)
    if only_last and held:
        requests.put(held)
    requests.put(_END)


def _serve(request: str, orders: SweepOptions) -> list[SweptStep]:
    trainer_name, tags = json.loads(request)
    trainer = next(trainer for trainer in TRAINERS if trainer.name == trainer_name)  # the step may be gone by now
    results, notes = [], Notes(silent=bool(orders.options.get("quiet")))
    for tag in map(Path, tags):
        location = Location(tag, trainer, tuple(Path(other).name for other in tags if Path(other) != tag))
        while isinstance(result := handle(Step(location.step_folder.parent, location), orders), BusyError):
            time.sleep(CLAIM_POLL_SECONDS)
        (notes.remark if result.status.endswith("converted") else notes.warn)(in_words(result))
        results.append(result)
    return results


def main(settings: str) -> None:
    fields, only_last = json.loads(settings)
    orders = SweepOptions(**fields | {"then": tuple(fields["then"])})
    logging.basicConfig(format="zero2hf: %(message)s")
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are cleared away
    requests: queue.PriorityQueue[tuple[int, str]] = queue.PriorityQueue()
    threading.Thread(target=_listen, args=(requests, only_last), daemon=True).start()
    with suppress(KeyboardInterrupt), open(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)  # libraries print
        sys.stdout = sys.stderr
        while (request := requests.get()) != _END:
            answers.write(pickle.dumps((-request[0], _serve(request[1], orders))))
