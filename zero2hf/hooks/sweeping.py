"""`zero2hf.sweep`."""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.errors import BusyError, CheckpointError, UsageError
from zero2hf.filesystems.files import PathLike, absolute, lexists
from zero2hf.hooks.one_step import handle, may_strip
from zero2hf.hooks.results import Sweep, SweptStep, in_words, summed_up
from zero2hf.hooks.steps import Step, StepSnapshot, list_steps
from zero2hf.hooks.sweep_options import SweepOptions, check_last
from zero2hf.notes import Notes
from zero2hf.runs.locate import is_finished

__all__ = ["Sweep", "SweptStep", "sweep"]

CLAIM_POLL_SECONDS = 0.5
_INTERVALS_BEFORE_RETRY = 10


def _has_finished(step: Step) -> bool:
    try:
        return is_finished(step.location)
    except CheckpointError:  # its marker is unreadable, so leave the verdict to `convert`
        return True


def _newest(steps: list[Step], last: int | None) -> list[Step]:
    """Of each folder of steps, since an actor's steps are no newer or older than its critic's."""
    series: dict[Path, set[Path]] = defaultdict(set)
    for folder in (step.location.step_folder for step in steps):
        if last is None or len(series[folder.parent]) < last:
            series[folder.parent].add(folder)
    return [step for step in steps if step.location.step_folder in series[step.location.step_folder.parent]]


class _Sweeper:
    """Remembers what it has dealt with, so that watching a quiet run only lists folders."""

    def __init__(self, run: Path, orders: SweepOptions, last: int | None, retry_seconds: float) -> None:
        self.run, self.orders, self.last, self.retry_seconds = run, orders, last, retry_seconds
        self.results: dict[Step, SweptStep] = {}
        self.order: list[Step] = []
        self.is_working = False
        self._settled: dict[Step, tuple[object, float]] = {}  # in which state, and until when

    def _state(self, step: Step) -> object:
        strips = None
        with suppress(CheckpointError):
            strips = may_strip(step, self.orders)
        return StepSnapshot.at(step).saved, strips

    def _keep(self, step: Step, result: SweptStep) -> None:
        before = self.results.get(step)
        if before and before.status == "converted" and result.status == "already converted":
            result = replace(result, status="converted")
        if before and before.stripped:
            result = replace(result, stripped=True)
        self.results[step] = result
        if result != before:
            notes = Notes(silent=bool(self.orders.options.get("quiet")))
            (notes.warn if result.status == "failed" else notes.remark)(in_words(result))

    def _visit(self, step: Step, shares_output: bool) -> BusyError | None:
        state, (known, until) = self._state(step), self._settled.get(step, (None, 0.0))
        if state == known and time.monotonic() < until:
            return None
        # Forced, two steps with one output would replace each other for ever.
        orders = replace(self.orders, options=self.orders.options | {"force": False}) if shares_output else self.orders
        self.is_working = True
        result = handle(step, orders)
        self.is_working = False
        if isinstance(result, BusyError):
            return result
        if result.status == "failed" and shares_output:
            result = replace(result, error=f"{result.error} Another step has the same output: use {{name}} in it.")
        self._keep(step, result)
        patience = self.retry_seconds if result.status in ("failed", "saving") else math.inf
        self._settled[step] = state, time.monotonic() + patience
        return None

    def go_through(self, waits: bool) -> None:
        """With `waits`, it stays until others are done with their steps, and takes over from those that die."""
        steps = list_steps(self.run)
        self.order = list(dict.fromkeys((*steps, *self.order)))
        finished = dict.fromkeys(filter(_has_finished, steps))
        for step in (step for step in steps if step not in finished):
            self._keep(step, SweptStep("saving", step.location.tag, step.number))
        todo = _newest(list(finished), self.last)
        outputs = Counter(step.output(self.orders.output) for step in todo)
        notes = Notes(silent=bool(self.orders.options.get("quiet")))
        while True:
            visits = ((step, self._visit(step, outputs[step.output(self.orders.output)] > 1)) for step in todo)
            busy = {step: error for step, error in visits if error}
            if not (busy and waits):
                return
            todo = list(busy)
            notes.remark(f"Waiting: {busy[todo[0]]}")
            time.sleep(CLAIM_POLL_SECONDS)


def _watch(sweeper: _Sweeper, interval: float) -> None:
    try:
        while True:
            if lexists(sweeper.run):  # training may not have started
                sweeper.go_through(waits=False)
            time.sleep(interval)
    except KeyboardInterrupt:  # the way to end a watch, but a step that was cut short is no success
        if sweeper.is_working:
            raise


def sweep(
    run_dir: PathLike,
    output: PathLike | None = None,
    *,
    last: int | None = None,
    strip: bool = False,
    then: str | Sequence[str] | None = None,
    watch: bool = False,
    interval: float = 60.0,
    **options: Any,
) -> Sweep:
    """Convert each finished step of a run that has no good export, newest first.

    The arguments are the options of `zero2hf sweep`, and `options` are those of `convert`. A step's failure is
    returned, not raised: look at `ok`. With `watch`, it returns at the `KeyboardInterrupt` that finds it idle.
    """
    check_last(last)
    if not 0 < interval < math.inf:
        raise UsageError(f"--interval cannot be {interval}. Give a number of seconds above 0.")
    orders = SweepOptions.parse(output, last != 1, then, strip, options)
    sweeper = _Sweeper(absolute(run_dir), orders, last, interval * _INTERVALS_BEFORE_RETRY)
    if watch:
        _watch(sweeper, interval)
    else:
        sweeper.go_through(waits=True)
        if not sweeper.order:
            raise CheckpointError(f"{sweeper.run} holds no checkpoint. Point at the folder with the run's steps.")
    return summed_up(sweeper.results[step] for step in sweeper.order if step in sweeper.results)
