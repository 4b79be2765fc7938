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
from typing import Any, BinaryIO

from zero2hf.core.location import Location
from zero2hf.errors import BusyError, Error
from zero2hf.filesystems.files import exists
from zero2hf.filesystems.local import keeping_its_age, move_folder, remove_if_empty
from zero2hf.filesystems.writes import remove_tree
from zero2hf.hooks.holding import Request, held_location
from zero2hf.imports import declare_converter
from zero2hf.notes import Notes, log
from zero2hf.runs.steps import series_folder
from zero2hf.sweeps.handle import CLAIM_POLL_SECONDS, StepHandler
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.step import Step, SweptStep

Answer = tuple[int, SweptStep]  # with the number of its request
_Requests = queue.PriorityQueue[tuple[float, Request | None]]


def _leave_in_step(location: Location, result: SweptStep) -> SweptStep:
    """Leave a new default export only in its step, so that the trainer's limit on steps bounds the exports too."""
    outside, inside = location.default_output, location.output_in_step
    assert inside
    if exists(location.tag) and not exists(inside):  # there are no hard links here
        with suppress(Error), keeping_its_age(location.step_folder):
            move_folder(outside, inside, location.step_folder)
    if exists(location.tag) and not exists(inside):
        return result
    remove_tree(outside)
    for parent in outside.parents[: 2 if location.siblings else 1]:
        remove_if_empty(parent)
    return replace(result, output_dir=inside) if exists(inside) else replace(result, status="deleted", output_dir=None)


@dataclass
class _Server:
    handler: StepHandler
    written: set[Path]  # the outputs that this hook has made, and so knows to be of this run
    in_steps: dict[Step, Answer] = field(default_factory=dict)  # exports that go with their steps

    def _handle(self, step: Step, **arguments: Any) -> SweptStep:
        output = step.output(self.handler.options)
        arguments["same_run"] = output in self.written
        while isinstance(result := self.handler.handle(step, **arguments), BusyError):
            time.sleep(CLAIM_POLL_SECONDS)
        if result.output_dir:
            self.written.add(output)
        return result

    def _convert_held(self, step: Step, request: Request) -> SweptStep:
        """Convert to the hook's output: from the step, or from its hard links if the trainer deletes it."""
        options, stand_in = self.handler.options, request.stand_in
        assert stand_in

        def let_go(result: SweptStep) -> SweptStep:
            """A slow command must not use up one of the few places for held steps."""
            if step.location == request.models[-1] and not options.then_names("checkpoint"):
                remove_tree(stand_in)
            return result

        result = self._handle(step, on_export=let_go)
        if result.output_dir or not exists(stand_in):
            return result
        held = Step(stand_in, held_location(step.location, stand_in))
        again = self._handle(held, ledger=Ledger.of(step, options), on_export=let_go)
        is_gone = result.status == "deleted"
        return replace(again, checkpoint=result.checkpoint) if again.output_dir or is_gone else result

    def _convert_into_step(self, step: Step, request: Request) -> SweptStep:
        """Convert to the default output. One that was there already is someone else's, and stays."""
        location = step.location
        may_delete_step = self.handler.options.then_names("checkpoint")  # the command then counts on the export
        is_new = False

        def on_export(result: SweptStep) -> SweptStep:
            nonlocal is_new
            is_new = result.status == "converted"
            return _leave_in_step(location, result) if is_new and not may_delete_step else result

        result = self._handle(step, on_export=on_export)
        if is_new and may_delete_step:
            if not exists(location.tag):
                return result
            result = _leave_in_step(location, result)
        if is_new:
            self.in_steps[step] = request.number, result
        return result

    def _convert(self, step: Step, request: Request) -> SweptStep:
        if request.stand_in:
            return self._convert_held(step, request)
        location = step.location
        if self.handler.options.output or not (location.trainer.levels_up and location.output_in_step):
            return self._handle(step)
        return self._convert_into_step(step, request)

    def serve(self, request: Request) -> Iterator[Answer]:
        notes = Notes(silent=self.handler.options.conversion.general.quiet)
        for location in request.models:
            result = self._convert(Step(series_folder(location), location), request)
            (notes.remark if result.status.endswith("converted") else notes.warn)(str(result))
            yield request.number, result
        if request.stand_in:
            remove_tree(request.stand_in)

    def link_out(self) -> Iterator[Answer]:
        """Once training has ended, the exports of the steps that are left are to outlive them."""
        self.handler = StepHandler(self.handler.options.converting_only())
        for step, (number, result) in self.in_steps.items():
            again = self._handle(step)
            yield number, again if again.status == "failed" else replace(result, output_dir=again.output_dir)


def _listen(stream: BinaryIO, requests: _Requests, options: SweepOptions) -> None:
    """Queue the requests. The newest goes first, unless each step is wanted or they are passed on in turn."""
    newest_first = not (options.output or options.passes_on)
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
    declare_converter()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that partial files are cleared away
    stream = open(os.dup(0), "rb")  # noqa: SIM115 - not sys.stdin, whose lock the interpreter needs in order to exit
    options, written = pickle.load(stream)
    server = _Server(StepHandler(options), written)
    requests = _Requests()
    threading.Thread(target=_listen, args=(stream, requests, options), daemon=True).start()
    with suppress(KeyboardInterrupt), open(os.dup(1), "wb", buffering=0) as answers:
        os.dup2(2, 1)  # libraries print
        sys.stdout = sys.stderr
        while request := requests.get()[1]:
            for answer in server.serve(request):
                answers.write(pickle.dumps(answer))
        for answer in server.link_out():
            answers.write(pickle.dumps(answer))
