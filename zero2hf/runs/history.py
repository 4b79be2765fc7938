"""What a run's logs say of its steps: their metrics, whether they have diverged, and which is the best."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

from zero2hf.core.location import DEFAULT_OUTPUT, HUGGING_FACE, Location
from zero2hf.core.manifest import Manifest
from zero2hf.core.training_log import Metrics, TrainingLog, stamp_of_log
from zero2hf.errors import BusyError, CheckpointError, UsageError
from zero2hf.filesystems.files import PathLike, absolute, matching, source_file
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.runs.locate import lost_ranks, nothing_in
from zero2hf.runs.steps import is_finished, series_folder, series_of, step_number, steps_of_run
from zero2hf.runs.trainers import training_arguments
from zero2hf.text import some

Key = TypeVar("Key")

_LOWER_IS_BETTER = {"loss", "perplexity", "ppl", "nll", "bpb", "wer", "cer", "error", "mse", "rmse", "mae", "fid"}
_HIGHER_IS_BETTER = re.compile(
    r"acc(urac(y|ies))?|f1|precision|recall|(ro|pr)?auc|(sacre)?bleu|rouge\w*|meteor|chrf|exact|em|pearson|spearman"
    r"|matthews|map|mrr|ndcg|m?iou|reward|margins"
)


@dataclass(frozen=True)
class Logged:
    """What was logged of one step."""

    step: int | None = None
    metrics: Metrics = field(default_factory=dict)
    diverged: str | None = None
    damage: str | None = None  # why nothing is known, although the step has a log


@dataclass(frozen=True)
class Criterion:
    """What makes a step the best."""

    metric: str
    lowest: bool

    def __str__(self) -> str:
        return f"the {'lowest' if self.lowest else 'highest'} {self.metric}"

    def pick(self, values: Mapping[Key, float]) -> Key | None:
        """Of equals the first, as the Trainer has it."""
        finite = {key: value for key, value in values.items() if math.isfinite(value)}
        return (min if self.lowest else max)(finite, key=finite.__getitem__, default=None)

    def best(self, steps: Mapping[Key, Logged], allow_diverged: bool = False) -> Key | None:
        """`steps` are oldest first."""
        sound = {key: each.metrics for key, each in steps.items() if allow_diverged or not each.diverged}
        return self.pick({key: metrics.get(self.metric, math.nan) for key, metrics in sound.items()})


def _logged_in(log: TrainingLog, step: int | None) -> Logged:
    return Logged() if step is None else Logged(step, log.metrics_at(step), log.divergence_at(step))


@lru_cache(4096)  # a watching sweep asks again and again
def _in_own_log(folder: Path, stamp: object, number: int | None) -> Logged | None:
    log = TrainingLog.in_folder(folder)
    if log.damage:
        return Logged(number, damage=log.damage)
    return _logged_in(log, number if log.step is None else log.step) if log.series else None


def _by_its_name(metric: str) -> bool | None:
    """Whether lower is better, if the name tells."""
    words = re.findall(r"[a-z0-9]+", metric.lower())
    if _LOWER_IS_BETTER.intersection(words):
        return True
    return False if any(map(_HIGHER_IS_BETTER.fullmatch, words)) and "std" not in words else None


class History:
    """The logs of one series of steps."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def _newest(self) -> tuple[Path, TrainingLog]:
        """The newest step that has a log, which holds those of the steps before it."""
        names = filter(re.compile(r"checkpoint-\d+").fullmatch, matching(self.folder, ["checkpoint-*"]))
        folders = [self.folder / name for name in sorted(names, key=lambda name: (len(name), name), reverse=True)]
        logs = ((folder, TrainingLog.in_folder(folder)) for folder in (*folders, self.folder))
        return next(((folder, log) for folder, log in logs if log.series), (self.folder, TrainingLog()))

    @property
    def log(self) -> TrainingLog:
        return self._newest[1]

    def _own(self, location: Location) -> Logged:
        """By the step's own log. A final model has none, and goes by its run's, as does a step whose log is damaged."""
        folder, number = location.step_folder, step_number(location)
        own = _in_own_log(folder, stamp_of_log(folder), number)
        if own and not (own.damage and number is not None and number <= (self.log.step or -1)):
            return own
        return _logged_in(self.log, number) if location.trainer.name == HUGGING_FACE.name else Logged(number)

    def of(self, location: Location) -> Logged:
        """The same, and what later steps have logged of it, such as an evaluation at the end of an epoch."""
        own = self._own(location)
        if own.step is None or not own.metrics or not self.log.continues(own.step, own.metrics):
            return own
        return Logged(
            own.step, self.log.metrics_at(own.step) | own.metrics, own.diverged or self.log.in_hindsight(own.step)
        )

    @cached_property
    def _trainers_criterion(self) -> Criterion | None:
        arguments = training_arguments(self._newest[0])
        metric, greater = arguments.get("metric_for_best_model"), arguments.get("greater_is_better")
        if not isinstance(metric, str):
            return None
        return Criterion(f"eval_{metric.removeprefix('eval_')}", not greater)

    def criterion(self, given: str) -> Criterion:
        """What `--best` means here."""
        direction, name = (given[:3], given[4:]) if given.startswith(("min:", "max:")) else (None, given)
        logged = self.log.series
        if not logged:
            raise CheckpointError(
                f"No step in {self.folder} has metrics in a trainer_state.json. Leave out --best, and point at a step."
            )
        if not (metric := next(filter(logged.__contains__, (name, f"eval_{name}")), None)):
            raise CheckpointError(f"'{name}' is no metric of {self.folder}. Give --best one of: {some(logged, 20)}.")
        if direction:
            return Criterion(metric, direction == "min")
        trainers = self._trainers_criterion
        # `greater_is_better` is true by default even of an error rate, so it cannot overrule the name.
        answers = {_by_its_name(metric), trainers.lowest if trainers and trainers.metric == metric else None}
        if len(answers - {None}) != 1:
            raise UsageError(
                f"It is not clear whether {metric} is better low or high. Pass --best min:{metric} or max:{metric}."
            )
        return Criterion(metric, True in answers)

    def usual_criterion(self) -> Criterion | None:
        """Without `--best`: the Trainer's `metric_for_best_model`, or else the loss of evaluation."""
        if not (logged := self.log.series):
            return None
        trainers = self._trainers_criterion
        losses = (name for name in logged if re.fullmatch(r"eval_(.+_)?loss", name))
        for metric in (trainers.metric if trainers else "", "eval_loss", *losses):
            with suppress(UsageError):
                if metric in logged:
                    return self.criterion(metric)
        return None

    def announce(self, criterion: Criterion, name: str, best: Logged, notes: Notes) -> None:
        notes.remark(
            f"Using {name}, the step in {self.folder} with {criterion} ({best.metrics[criterion.metric]:.6g})."
        )
        if remark := self.passed_over(criterion, best):
            notes.remark(remark)

    def passed_over(self, criterion: Criterion, best: Logged) -> str | None:
        """What to say if a step that cannot be chosen has logged a better value than `best`."""
        points = self.log.series.get(criterion.metric, {})
        step = criterion.pick({-1: best.metrics[criterion.metric], **points})
        if step is None or step in (-1, best.step):
            return None
        remark = f"Step {step} logged {points[step]:.6g}, but is not among the steps to choose from."
        record = Manifest.read(export := self.folder / DEFAULT_OUTPUT / f"checkpoint-{step}")
        metrics = record.content["source"].get("metrics") if record and record.is_complete else None
        is_its = isinstance(metrics, dict) and self.log.continues(step, metrics)
        return f"{remark} Its export is {export}." if is_its else remark

    def none_is_best(self, criterion: Criterion) -> CheckpointError:
        return CheckpointError(
            f"No step in {self.folder} has a finite {criterion.metric} and has not diverged. Only what was logged at "
            "a saved step counts. See `zero2hf inspect`, and point at a step."
        )


def logged_of(location: Location) -> Logged:
    return History(series_folder(location)).of(location)


def require_logs(steps: Iterable[Logged]) -> None:
    """For a choice that a step's log could change."""
    if damage := next((step.damage for step in steps if step.damage), None):
        raise CheckpointError(damage)


def diverged_error(location: Location, how: str, refused: str) -> CheckpointError:
    return CheckpointError(
        f"{location.step_folder} has diverged, so it is not {refused}: {how}. "
        "Use an earlier step, or pass --allow-nonfinite."
    )


def finished_steps(path: PathLike) -> list[Location]:
    """Those of one run, oldest first. A final model that repeats a numbered step is left out."""
    source_file(folder := absolute(path))  # says why, if it cannot be reached
    if not (runs := series_of(steps_of_run(folder))):
        raise nothing_in(folder)
    if series_folder(runs[0][0]) == folder.parent:
        raise UsageError(f"{folder} is one step, so there is nothing to choose from. Point at its run.")
    if len(runs) > 1:
        raise several_runs(folder, [series_folder(series[0]) for series in runs])
    if not (finished := list(filter(is_finished, runs[0]))):
        raise BusyError(f"No step in {folder} has finished saving. Try later, or point at one.")
    return without_repeats(finished)


def without_repeats(steps: list[Location]) -> list[Location]:
    """All but the final models that repeat a numbered step."""
    numbered = {step_number(step) for step in steps if not step.trainer.is_final}
    return [step for step in steps if not (step.trainer.is_final and step_number(step) in numbered)]


def several_runs(folder: Path, runs: list[Path]) -> CheckpointError:
    return CheckpointError(f"{folder} holds several runs ({some(runs)}). Point at one.")


def locate_chosen(
    path: PathLike, options: Options, notes: Notes, locate: Callable[[PathLike, str | None, Notes], Location]
) -> Location:
    """The step of a run that `--best` picks, or without that what `locate` finds."""
    if options.source.best is None:
        return locate(path, options.source.tag, notes)
    steps = finished_steps(path)
    history = History(series_folder(steps[0]))
    criterion, logged = history.criterion(options.source.best), {step: history.of(step) for step in steps}
    require_logs(logged.values())
    if (best := criterion.best(logged, options.model.allow_nonfinite)) is None:
        raise history.none_is_best(criterion)
    if best.format is None:
        raise lost_ranks(best)
    if best.siblings:
        raise CheckpointError(f"{best.step_folder} is the best step, and holds several models. Point at one of them.")
    history.announce(criterion, best.step_folder.name, logged[best], notes)
    return best
