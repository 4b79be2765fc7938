"""`zero2hf.sweep`."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from zero2hf.errors import BusyError, CheckpointError, UsageError
from zero2hf.filesystems.files import PathLike, absolute, is_link, lexists, real_path, source_file
from zero2hf.notes import Notes
from zero2hf.runs.locate import explain_weights
from zero2hf.runs.steps import is_finished, series_of, steps_of_run
from zero2hf.sweeps.handle import CLAIM_POLL_SECONDS, StepHandler
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.step import Step, StepSnapshot, SweptStep

_INTERVALS_BEFORE_RETRY = 10
_LISTINGS = 5


@dataclass(frozen=True)
class Sweep:
    """What `sweep` or a hook did."""

    ok: bool
    """No step failed, and there is no reason to try later."""
    steps: tuple[SweptStep, ...]
    """Newest first."""
    try_later: bool = False
    """Nothing failed, but no step has finished saving, or the newest changed while it was being read."""


def _list_series(run: Path) -> list[list[Step]]:
    """The steps of each series, newest first, and each once, however many links lead to it."""
    for _ in range(_LISTINGS - 1):
        with suppress(CheckpointError):  # a folder went while it was being listed
            found = steps_of_run(run)
            break
    else:
        found = steps_of_run(run)
    links_first = sorted(found, key=lambda location: not is_link(location.step_folder))
    distinct = {real_path(location.tag): location for location in links_first}
    oldest_first = series_of(list(distinct.values()))
    return [[Step(run, each) for each in reversed(series)] for series in reversed(oldest_first)]


def _newest(series: list[Step], last: int | None) -> list[Step]:
    """The `last` of a series' steps. The several models of one step count as one."""
    folders = dict.fromkeys(step.location.step_folder for step in series)
    wanted = set(islice(folders, last))
    return [step for step in series if step.location.step_folder in wanted]


class _Sweeper:
    """Remembers what it has dealt with, so that watching a quiet run only lists folders."""

    def __init__(self, run: Path, handler: StepHandler, report: Callable[[SweptStep], None], retry_seconds: float):
        self.run, self._handler, self._report, self._retry_seconds = run, handler, report, retry_seconds
        self._options = handler.options
        self.results: dict[Step, SweptStep] = {}
        self.order: list[Step] = []
        self.newest: list[Step] = []  # the finished one of each series
        self.is_working = False
        self._outputs: Counter[Path] = Counter()
        self._settled: dict[Step, tuple[object, float]] = {}  # in which state, and until when

    def _keep(self, step: Step, result: SweptStep) -> None:
        """Record and report a result. What an earlier visit did stays in it."""
        before = self.results.get(step)
        if before and before.status == "converted" and result.status == "already converted":
            result = replace(result, status="converted")
        if before and before.stripped:
            result = replace(result, stripped=True)
        self.results[step] = result
        if result != before:
            self._report(result)

    def _state(self, step: Step) -> object:
        """What must change for a step to be worth another visit."""
        strips = None
        with suppress(CheckpointError):
            strips = self._handler.may_strip(step)
        return StepSnapshot.of(step).saved, strips

    def _visit(self, step: Step) -> BusyError | None:
        state = self._state(step)
        known, until = self._settled.get(step, (None, 0.0))
        if state == known and time.monotonic() < until:
            return None
        shares_output = self._outputs[step.output(self._options)] > 1
        if (self._options.then or shares_output) and step not in self.newest:
            for newest in self.newest:  # what is done for this step may cover what was done for those
                self._settled.pop(newest, None)
        # Forced, two steps with one output would replace each other for ever.
        force = self._options.conversion.general.force and not shares_output
        self.is_working = True
        result = self._handler.handle(step, is_newest=step in self.newest, force=force)
        self.is_working = False
        if isinstance(result, BusyError):
            return result
        if result.status == "failed" and shares_output:
            result = replace(result, error=f"{result.error} Another step has the same output: use {{name}} in it.")
        self._keep(step, result)
        patience = self._retry_seconds if result.status in ("failed", "saving") else math.inf
        self._settled[step] = self._state(step) if result.stripped else state, time.monotonic() + patience
        return None

    def _list(self) -> list[Step]:
        """The steps to convert, newest first."""
        todo, self.newest = [], []
        self._handler.retention.forget_listings()
        everything = _list_series(self.run)
        present = [step for series in everything for step in series]
        earlier = [step for step in self.order if step.location.format]  # the others had no ranks yet
        self.order = list(dict.fromkeys(present + earlier))
        for series in everything:
            finished = []
            for step in series:
                if is_finished(step.location):
                    finished.append(step)
                else:
                    self._keep(step, SweptStep("saving", step.location.tag, step.number))
            todo += _newest(finished, self._options.last)
            self.newest += finished[:1]
        self._outputs = Counter(step.output(self._options) for step in todo)
        return todo

    def go_through(self, waits: bool) -> None:
        """Visit each step. With `waits`, stay until others are done with theirs, and take over from those that die."""
        todo, general = self._list(), self._options.conversion.general
        if self._options.then:  # so that a command which publishes each export ends with the newest
            todo.reverse()
        if todo and not general.dry_run:
            Ledger.of(todo[0], self._options).clear_abandoned()
        notes = Notes(silent=general.quiet)
        while todo:
            busy = {step: error for step in todo if (error := self._visit(step))}
            if busy and not waits:
                return
            todo = [*busy, *(step for step in self.newest if step not in self._settled and step not in busy)]
            if busy:
                notes.remark(f"Waiting: {busy[todo[0]]}")
                time.sleep(CLAIM_POLL_SECONDS)

    def has_the_newest(self) -> bool:
        """Whether there is a finished step, and the newest stayed as it was while it was being read."""
        statuses = {self.results[step].status for step in self.newest if step in self.results}
        return bool(statuses) and not statuses & {"saving", "deleted"}

    def watch(self, interval: float) -> None:
        try:
            while True:
                if lexists(self.run):  # training may not have started
                    self.go_through(waits=False)
                time.sleep(interval)
        except KeyboardInterrupt:  # the way to end a watch, but a step that was cut short is no success
            if self.is_working:
                raise


def _log(step: SweptStep, quiet: bool) -> None:
    notes = Notes(silent=quiet)
    (notes.warn if step.status == "failed" else notes.remark)(str(step))


def sweep(
    run_dir: PathLike,
    output: PathLike | None = None,
    *,
    last: int | None = None,
    strip: bool = False,
    then: str | Sequence[str] | None = None,
    watch: bool = False,
    interval: float = 60.0,
    on_step: Callable[[SweptStep], None] | None = None,
    **options: Any,
) -> Sweep:
    """Convert each finished step of a run that has no good export: newest first, or with `then` oldest first.

    The arguments are the options of `zero2hf sweep`, and `options` are those of `convert`. A step's failure is
    returned, not raised: look at `ok`. `on_step` hears of each step as it is done, instead of the log. With
    `watch`, it returns at the `KeyboardInterrupt` that finds it idle.
    """
    if not 0 < interval < math.inf:
        raise UsageError(f"--interval cannot be {interval}. Give a number of seconds above 0.")
    settings = SweepOptions.parse(output, then, strip, last, options)
    report = on_step or partial(_log, quiet=settings.conversion.general.quiet)
    sweeper = _Sweeper(absolute(run_dir), StepHandler(settings, watch), report, interval * _INTERVALS_BEFORE_RETRY)
    if watch:
        sweeper.watch(interval)
    else:
        source_file(sweeper.run)  # says why, if it cannot be reached
        sweeper.go_through(waits=True)
        if not sweeper.order:
            raise CheckpointError(
                explain_weights(sweeper.run)
                or f"{sweeper.run} holds no checkpoint. Point at the folder with the run's steps."
            )

    steps = tuple(sweeper.results[step] for step in sweeper.order if step in sweeper.results)
    if any(step.status == "failed" for step in steps):
        return Sweep(False, steps)
    try_later = not watch and not sweeper.has_the_newest()
    return Sweep(not try_later, steps, try_later)
