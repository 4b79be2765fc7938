"""The background process of a hook. It lives as long as training, so that it pays for imports once.

It reads pickles from the training process: its options, then requests, then `None`. Each answer is one on stdout.
"""

from __future__ import annotations

import logging
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from zero2hf.core.location import Location
from zero2hf.errors import BusyError, Error
from zero2hf.filesystems.files import exists, lexists
from zero2hf.filesystems.local import keeping_its_age, move_folder, remove_if_empty, remove_tree
from zero2hf.hooks.holding import Request, held_location
from zero2hf.notes import Notes, log
from zero2hf.sweeps.handle import CLAIM_POLL_SECONDS, StepHandler
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.step import Step, SweptStep


@dataclass
class _Server:
    handler: StepHandler
    written: set[Path]  # the outputs that this hook has made, and so knows to be of this run
    in_steps: dict[Step, tuple[int, SweptStep]] = field(default_factory=dict)  # exports that go with their steps

    def _handle(self, step: Step, ledger: Ledger | None = None) -> SweptStep:
        same_run = step.output(self.handler.options) in self.written
        while isinstance(result := self.handler.handle(step, ledger=ledger, same_run=same_run), BusyError):
            time.sleep(CLAIM_POLL_SECONDS)
        self.written.update(filter(None, [result.output_dir]))
        return result

    def _leave_in_step(self, step: Step) -> None:
        """Leave a new default export only in its step, so that the trainer's limit on steps bounds the exports too."""
        location = step.location
        outside, inside = location.default_output, location.output_in_step
        assert inside
        if not exists(location.tag) and self.handler.options.then_names("checkpoint"):
            return  # the user's command has deleted the step, and counts on the export
        if exists(location.tag) and not exists(inside):  # there are no hard links here
            with suppress(Error), keeping_its_age(location.step_folder):
                move_folder(outside, inside, location.step_folder)
        else:
            remove_tree(outside)
        for parent in outside.parents[: 1 + bool(location.siblings)]:
            remove_if_empty(parent)

    def _convert(self, location: Location, request: Request) -> SweptStep:
        options, step = self.handler.options, Step(location.step_folder.parent, location)
        is_new = not lexists(location.default_output)
        result = self._handle(step)
        if result.status == "deleted" and request.stand_in:
            held = Step(request.stand_in, held_location(location, request.stand_in))
            result = replace(self._handle(held, Ledger.of(step, options)), checkpoint=location.tag)
        if not options.output and location.output_in_step and is_new and exists(location.default_output):
            self._leave_in_step(step)
            self.in_steps[step] = request.number, result
        return result

    def serve(self, request: Request) -> Iterator[SweptStep]:
        notes = Notes(silent=self.handler.options.conversion.general.quiet)
        for location in request.models:
            result = self._convert(location, request)
            (notes.remark if result.status.endswith("converted") else notes.warn)(str(result))
            yield result
        if request.stand_in:
            remove_tree(request.stand_in)

    def link_out(self) -> Iterator[tuple[int, SweptStep]]:
        """Once training has ended, the exports of the steps that are left are to outlive them."""
        self.handler = StepHandler(replace(self.handler.options, then=()))
        for step, (number, result) in self.in_steps.items():
            again = self._handle(step) if exists(step.location.tag) else None
            if again and again.status == "failed":
                yield number, again
            elif not exists(step.location.default_output):
                yield number, replace(result, output_dir=None)


def _listen(
    stream: BinaryIO, requests: queue.PriorityQueue[tuple[float, Request | None]], options: SweepOptions
) -> None:
    """If conversion falls behind, the newest step goes first, unless each is wanted or a command gets them in turn."""
    newest_first = not (options.output or options.then)
    last = None
    with suppress(EOFError):  # but the pipe's end may never come, since data loaders inherit it
        while request := pickle.load(stream):
            last = -request.number if newest_first else request.number, request
            if options.last is None:
                requests.put(last)
    if options.last and last:
        requests.put(last)
    requests.put((float("inf"), None))


def main() -> None:
    logging.basicConfig(format="zero2hf: %(message)s")
    log.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are cleared away
    stream = open(os.dup(0), "rb")  # noqa: SIM115 - not sys.stdin, whose lock the interpreter needs in order to exit
    options, written = pickle.load(stream)
    server = _Server(StepHandler(options), written)
    requests: queue.PriorityQueue[tuple[float, Request | None]] = queue.PriorityQueue()
    threading.Thread(target=_listen, args=(stream, requests, options), daemon=True).start()
    with suppress(KeyboardInterrupt), open(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)  # libraries print
        sys.stdout = sys.stderr
        while request := requests.get()[1]:
            for result in server.serve(request):
                answers.write(pickle.dumps((request.number, result)))
        for answer in server.link_out():
            answers.write(pickle.dumps(answer))
