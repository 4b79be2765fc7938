"""`zero2hf.sweep`."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

from zero2hf.errors import BucketError, BusyError, CheckpointError, UsageError
from zero2hf.filesystems.buckets.file_system import forget_listings
from zero2hf.filesystems.files import PathLike, absolute, is_link, lexists, real_path, source_file
from zero2hf.notes import Notes
from zero2hf.pipeline.run import require_strippable
from zero2hf.push.repository import MAIN
from zero2hf.runs.history import several_runs
from zero2hf.runs.locate import explain_weights
from zero2hf.runs.steps import series_folder, series_of, steps_of_run
from zero2hf.sweeps.delete import finish_deletions
from zero2hf.sweeps.handle import CLAIM_POLL_SECONDS, StepHandler
from zero2hf.sweeps.keep import Pruner
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.selection import Selection
from zero2hf.sweeps.step import Role, Step, StepSnapshot, SweptStep
from zero2hf.text import FIELD

_INTERVALS_BEFORE_RETRY = 10
_LISTINGS = 5


@dataclass(frozen=True)
class Sweep:
    """What `sweep` or a hook did."""

    ok: bool
    """No step failed or was withheld for having diverged, and there is no reason to try later."""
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


class _Sweeper:
    """Remembers what it has dealt with, so that watching a quiet run only lists folders."""

    def __init__(self, run: Path, handler: StepHandler, report: Callable[[SweptStep], None], retry_seconds: float):
        self.run, self._handler, self._report, self._retry_seconds = run, handler, report, retry_seconds
        self._options = handler.options
        self.results: dict[Step, SweptStep] = {}
        self.order: dict[Step, None] = {}
        self.is_working = False
        self._unreported: dict[Step, SweptStep] = {}
        self._notes = Notes(silent=self._options.conversion.general.quiet)
        self._selections: list[Selection] = []
        self._roles: dict[Step, Role] = {}
        self._leading: list[Step] = []  # of each series
        self._pruner = Pruner(self._options, self.results)
        self._may_push = False
        self._outputs: Counter[Path] = Counter()
        self._settled: dict[Step, tuple[object, float]] = {}  # in which state, and until when

    def _record(self, step: Step, result: SweptStep) -> None:
        """What an earlier visit did stays in the result."""
        if before := self.results.get(step):
            if before.status == "converted" and result.status == "already converted":
                result = replace(result, status="converted")
            if before.push and not (result.push and result.push.status == "pushed"):
                result = replace(result, push=before.push)
            result = replace(result, stripped=result.stripped or before.stripped)
        self.results[step] = result
        self.order.setdefault(step)
        if result != before:
            self._unreported[step] = result

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        """Report each step once, with all that has been done to it in the block."""
        try:
            yield
        finally:
            while self._unreported:
                self._report(self._unreported.pop(next(iter(self._unreported))))

    def _state(self, step: Step) -> object:
        """What must change for a step to be worth another visit."""
        role, frees = self._roles[step], None
        with suppress(CheckpointError):
            deletes = self._options.delete_checkpoints and not role.is_gone
            frees = not self._handler.why_spared(step, role) if deletes else self._handler.may_strip(step, role)
        return StepSnapshot.of(step).saved, frees, role.runs_command, role.pushes

    def _visit(self, step: Step) -> BusyError | None:
        state, role = self._state(step), self._roles[step]
        known, until = self._settled.get(step, (None, 0.0))
        if state == known and time.monotonic() < until:
            return None
        if role.is_surplus and not self._handler.needs_export(step, role):
            self._settled[step] = state, math.inf
            return None
        shares_output = self._outputs[step.output(self._options)] > 1
        if (self._options.then or shares_output) and not role.is_leading:
            for leading in self._leading:  # what is done for this step may cover what was done for those
                self._settled.pop(leading, None)
        # Forced, two steps with one output would replace each other for ever.
        force = self._options.conversion.general.force and not shares_output
        self.is_working = True
        result = self._handler.handle(step, role, force=force)
        self.is_working = False
        if isinstance(result, BusyError):
            return result
        if result.status == "failed" and shares_output:
            result = replace(result, error=f"{result.error} Another step has the same output: use {{name}} in it.")
        self._record(step, result)
        patience = self._retry_seconds if result.status in ("failed", "saving") else math.inf
        self._settled[step] = self._state(step) if result.stripped else state, time.monotonic() + patience
        return None

    def _list(self) -> list[list[Step]]:
        everything = _list_series(self.run)
        options = self._options
        deletes = everything and options.delete_checkpoints and not options.conversion.general.dry_run
        if deletes and finish_deletions(self.run, Ledger.of(everything[0][0], options)):
            return _list_series(self.run)
        return everything

    def _choose(self) -> None:
        """Look at the run, and give each step that is to be visited its role."""
        self._handler.start_over()
        self._roles, self._selections = {}, [Selection(series, self._options) for series in self._list()]
        present = [step for each in self._selections for step in each.series]
        exported = {step for step, result in self.results.items() if result.output_dir}
        earlier = [step for step in self.order if step.location.format or step in exported]
        self.order = dict.fromkeys(present + earlier)  # the others had no ranks yet
        if self._options.best and len(self._selections) > 1:
            raise several_runs(self.run, [each.history.folder for each in self._selections])
        for each in self._selections:
            for step in filterfalse(set(each.finished).__contains__, each.series):
                self._record(step, SweptStep("saving", step.location.tag, step.number))
            self._roles |= self._roles_in(each)
        self._leading = [step for step, role in self._roles.items() if role.is_leading]
        self._outputs = Counter(step.output(self._options) for step in self._roles)

    def _roles_in(self, selection: Selection) -> dict[Step, Role]:
        if not (self._options.best and selection.finished):
            return selection.roles()
        try:
            best = selection.best[0]
        except CheckpointError as error:
            if not self._handler.is_patient:
                raise
            self._notes.warn(f"Waiting for a best step: {error}")
            return {}
        assert selection.criterion
        selection.history.announce(selection.criterion, best.name, selection.logged(best), self._notes)
        return selection.roles()

    def _require_branches(self) -> None:
        """Before anything is converted: each model needs a branch of its own, and the right to write there."""
        owners: dict[tuple[str, str], object] = {}
        for step, role in self._roles.items():
            if role.pushes and (branch := step.branch(self._options)):
                owner = series_folder(step.location), step.location.siblings
                if owners.setdefault(branch, owner) != owner:
                    raise UsageError(
                        f"{self.run} holds several models, which would replace each other in {branch[0]}. "
                        "Put {name} in --revision, or point at one."
                    )
        if owners and not self._may_push:
            self._handler.pusher.open(*next(iter(owners)), Notes(silent=True))
            self._may_push = True

    def _prune(self) -> None:
        self.is_working = True
        for selection in self._selections if self._options.keep and self._roles else ():
            for step, result in self._pruner.prune(selection):
                self._record(step, result)
        self.is_working = False

    def go_through(self, waits: bool) -> None:
        """Visit each step. With `waits`, stay until others are done with theirs, and take over from those that die."""
        with self._reporting():
            self._choose()
        self._require_branches()
        todo = list(self._roles)
        if self._options.then:  # so that a command which publishes each export ends with the newest
            todo.reverse()
        if todo and not self._options.conversion.general.dry_run:
            Ledger.of(todo[0], self._options).clear_abandoned()
        while todo:
            busy = {}
            for step in todo:
                before = self.results.get(step)
                with self._reporting():
                    if error := self._visit(step):
                        busy[step] = error
                    elif self._roles[step].is_surplus and self.results.get(step) != before:
                        self._prune()  # now, or a long run's exports would all be there at once
            if busy and not waits:
                break
            todo = [*busy, *(step for step in self._leading if step not in self._settled and step not in busy)]
            if busy:
                self._notes.remark(f"Waiting: {busy[todo[0]]}")
                time.sleep(CLAIM_POLL_SECONDS)
        with self._reporting():
            self._prune()

    def has_the_newest(self) -> bool:
        """Whether there is a finished step, and the newest stayed as it was while it was being read."""
        statuses = {self.results[step].status for step in self._leading if step in self.results}
        return bool(statuses) and not statuses & {"saving", "deleted"}

    def watch(self, interval: float) -> None:
        try:
            while True:
                forget_listings()
                try:
                    if lexists(self.run):  # training may not have started
                        self.go_through(waits=False)
                except BucketError as error:  # an outage is not to end a watch that has worked
                    if not self.order:
                        raise
                    self.is_working = False
                    Notes().warn(str(error))
                time.sleep(interval)
        except KeyboardInterrupt:  # the way to end a watch, but a step that was cut short is no success
            if self.is_working:
                raise


def _log(step: SweptStep, quiet: bool) -> None:
    notes = Notes(silent=quiet)
    (notes.warn if step.is_bad else notes.remark)(str(step))


def sweep(
    run_dir: PathLike,
    output: PathLike | None = None,
    *,
    last: int | None = None,
    best: str | None = None,
    keep: int | None = None,
    delete_checkpoints: bool = False,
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
    settings = SweepOptions.parse(output, then, strip, last, options, best, keep, delete_checkpoints)
    report = on_step or partial(_log, quiet=settings.conversion.general.quiet)
    handler, repository = StepHandler(settings, watch), settings.conversion.hub.push_to_hub
    sweeper = _Sweeper(absolute(run_dir), handler, report, interval * _INTERVALS_BEFORE_RETRY)
    if strip:
        require_strippable(sweeper.run)
    if repository and watch and not FIELD.search(repository):  # now, and not hours later at the first step
        handler.pusher.open(repository, MAIN, Notes(silent=True))
    elif repository:
        _ = handler.pusher.account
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
    if any(step.is_bad for step in steps):
        return Sweep(False, steps)
    try_later = not watch and not sweeper.has_the_newest()
    return Sweep(not try_later, steps, try_later)
