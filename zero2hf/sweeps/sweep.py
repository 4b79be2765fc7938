"""`zero2hf.sweep`."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from zero2hf.errors import BusyError, CheckpointError, UsageError
from zero2hf.filesystems.files import PathLike, absolute, is_link, lexists, real_path, source_file
from zero2hf.notes import Notes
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
    return [[Step(run, each) for each in reversed(series)] for series in reversed(series_of(list(distinct.values())))]


def _newest(series: list[Step], last: int | None) -> list[Step]:
    """The `last` of a series' steps. The several models of one step count as one."""
    folders = set(list(dict.fromkeys(step.location.step_folder for step in series))[:last])
    return [step for step in series if step.location.step_folder in folders]


class _Sweeper:
    """Remembers what it has dealt with, so that watching a quiet run only lists folders."""

    def __init__(self, run: Path, handler: StepHandler, report: Callable[[SweptStep], None], retry_seconds: float):
        self.run, self._handler, self._report, self._retry_seconds = run, handler, report, retry_seconds
        self._options = handler.options
        self.results: dict[Step, SweptStep] = {}
        self.order: list[Step] = []
        self.newest: list[Step] = []  # the finished one of each series
        self.is_working = False
        self._settled: dict[Step, tuple[object, float]] = {}  # in which state, and until when

    def _keep(self, step: Step, result: SweptStep) -> None:
        before = self.results.get(step)
        if before and before.status == "converted" and result.status == "already converted":
            result = replace(result, status="converted")
        if before and before.stripped:
            result = replace(result, stripped=True)
        self.results[step] = result
        if result != before:
            self._report(result)

    def _state(self, step: Step) -> object:
        strips = None
        with suppress(CheckpointError):
            strips = self._handler.may_strip(step)
        return StepSnapshot.of(step).saved, strips

    def _visit(self, step: Step, shares_output: bool) -> BusyError | None:
        state, (known, until) = self._state(step), self._settled.get(step, (None, 0.0))
        if state == known and time.monotonic() < until:
            return None
        if self._options.then and step not in self.newest:  # the newest must have the last word
            self._settled = {other: settled for other, settled in self._settled.items() if other not in self.newest}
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
        earlier = (step for step in self.order if step.location.format)  # the others had no ranks yet
        self.order = list(dict.fromkeys((*(step for series in everything for step in series), *earlier)))
        for series in everything:
            finished = []
            for step in series:
                if is_finished(step.location):
                    finished.append(step)
                else:
                    self._keep(step, SweptStep("saving", step.location.tag, step.number))
            todo += _newest(finished, self._options.last)
            self.newest += finished[:1]
        return todo

    def go_through(self, waits: bool) -> None:
        """With `waits`, it stays until others are done with their steps, and takes over from those that die."""
        todo, general = self._list(), self._options.conversion.general
        if self._options.then:  # so that a command which publishes each export ends with the newest
            todo.reverse()
        if todo and not general.dry_run:
            Ledger.of(todo[0], self._options).clear_abandoned()
        outputs = Counter(step.output(self._options) for step in todo)
        notes = Notes(silent=general.quiet)
        while True:
            visits = {step: self._visit(step, outputs[step.output(self._options)] > 1) for step in todo}
            if not (waits and (busy := next(filter(None, visits.values()), None))):
                return
            todo = [step for step, error in visits.items() if error or step in self.newest]
            notes.remark(f"Waiting: {busy}")
            time.sleep(CLAIM_POLL_SECONDS)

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
            raise CheckpointError(f"{sweeper.run} holds no checkpoint. Point at the folder with the run's steps.")

    steps = tuple(sweeper.results[step] for step in sweeper.order if step in sweeper.results)
    if any(step.status == "failed" for step in steps):
        return Sweep(False, steps)
    is_lacking = not sweeper.newest or any(
        sweeper.results[step].status in ("saving", "deleted") for step in sweeper.newest if step in sweeper.results
    )
    try_later = is_lacking and not watch
    return Sweep(not try_later, steps, try_later)
