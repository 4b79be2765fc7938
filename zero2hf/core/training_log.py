"""What transformers' Trainer logged: `log_history` in a step's `trainer_state.json`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path, PurePath
from typing import Any

from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import read_json, stat_of

NAME = "trainer_state.json"
Metrics = dict[str, float]

_BOOKKEEPING = re.compile(r"step|epoch|total_flos|.*(runtime|_time|_per_second|num_tokens|tokens_seen)")
_EVALUATION = ("eval_", "test_")
_LOSS = re.compile(r"loss|eval_(.+_)?loss")  # training's, and that of each evaluation set
_EXPLOSION = 100  # times the first loss
_FAR_FROM_ZERO = 0.1  # no real loss gets from there to exactly 0 between two entries


def _number(value: Any) -> float | None:
    """JSON has no NaN, so tools that rewrite a log leave `null` or a string in its place."""
    with suppress(ValueError, TypeError, OverflowError):
        return math.nan if value is None else float(value)
    return None


def _step(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number.is_integer() else None


def _marks_overflow(norm: float) -> bool:
    """Some releases of DeepSpeed log -1 for each parameter group whose gradients are not finite, and their norm."""
    return not math.isfinite(square := norm * norm) or (square > 0.5 and abs(square - round(square)) < 1e-6)


@dataclass(frozen=True)
class TrainingLog:
    """It is empty where there is no log, or none that can be read."""

    step: int | None = None  # at which it was saved
    series: Mapping[str, Mapping[int, float]] = field(default_factory=dict)  # by metric and step, in order
    best_checkpoint: str | None = None  # the name of the folder that the Trainer takes for the best
    damage: str | None = None  # why a log that is there cannot be read

    @staticmethod
    def in_folder(folder: Path) -> TrainingLog:
        return _read(folder / NAME, stamp_of_log(folder))

    def _until(self, name: str, step: int) -> list[tuple[int, float]]:
        return [point for point in self.series.get(name, {}).items() if point[0] <= step]

    def metrics_at(self, step: int) -> Metrics:
        """An evaluation counts only at that very step, and training's metrics as they were last logged."""
        trained = max((at for at, _ in self._until("loss", step)), default=step)
        steps = {name: step if name.startswith(_EVALUATION) else trained for name in self.series}
        return {name: self.series[name][at] for name, at in steps.items() if at in self.series[name]}

    def continues(self, step: int, metrics: Mapping[str, float]) -> bool:
        """Whether it is the log of the training that had `metrics` at `step`, and not of another in the same folder."""
        own = self.metrics_at(step)
        return all(own.get(name) == value for name, value in metrics.items() if math.isfinite(value))

    def _losses(self, name: str, step: int) -> list[tuple[int, float]]:
        """By default the Trainer logs a NaN loss as 0 (`logging_nan_inf_filter`). The gradients give it away."""
        points, norms, before = self._until(name, step), self.series.get("grad_norm", {}), 0.0
        for index, (at, value) in enumerate(points if name == "loss" else ()):
            if value == 0 and (_marks_overflow(norms[at]) if at in norms else before > _FAR_FROM_ZERO):
                points[index] = at, math.nan
            before = value or before
        return points

    def divergence_at(self, step: int) -> str | None:
        """How the log shows that training had diverged by `step`. A loss that has come back down is no divergence."""
        for name in filter(_LOSS.fullmatch, self.series):
            points = self._losses(name, step)
            limit = _EXPLOSION * max([1, *[abs(value) for _, value in points if math.isfinite(value)][:1]])
            bad: list[tuple[int, float]] = []
            while points and not abs(points[-1][1]) <= limit:
                bad.insert(0, points.pop())
            if (at := next((at for at, value in bad if not math.isfinite(value)), None)) is not None:
                hidden = " (the Trainer logs it as 0)" if self.series[name][at] == 0 else ""
                return f"{name} is not finite at step {at}{hidden}"
            if len(bad) > 1:  # one is a spike
                return f"{name} has exploded to {bad[-1][1]:.3g}, from step {bad[0][0]} on"
        return None

    def in_hindsight(self, step: int) -> str | None:
        """Gradients that are not finite may be fp16's routine. Not if none has been since, and the run diverged."""
        norms = self.series.get("grad_norm", {})
        since = max((at for at in norms if at <= step), default=None)
        if since is None or any(math.isfinite(norm) for at, norm in norms.items() if at >= since):
            return None
        later = self.divergence_at(max(norms))
        return later and f"no gradient is finite from step {since} on, and {later}"


def stamp_of_log(folder: Path) -> object:
    """What changes when the log in `folder` does. An empty file is only a marker that the step is finished."""
    status = stat_of(folder / NAME)
    return status and status.st_size and (status.st_size, status.st_mtime_ns, status.st_ino)


@lru_cache(4)  # a long run's takes many MB
def _read(path: Path, stamp: object) -> TrainingLog:
    state: dict[str, Any] = {}
    try:
        state = read_json(path) if stamp else {}
    except CheckpointError as error:
        return TrainingLog(damage=str(error))
    series: dict[str, dict[int, float]] = {}
    entries = state.get("log_history")
    for entry in entries if isinstance(entries, list) else ():
        if not isinstance(entry, dict) or (at := _step(entry.get("step"))) is None:
            continue
        if "train_loss" in entry:  # training has ended, and what is evaluated now may be the best step, loaded again
            break
        for name, value in entry.items():
            if (value is not None or _LOSS.fullmatch(name)) and (number := _number(value)) is not None:
                series.setdefault(name, {}).setdefault(at, number)
    best = state.get("best_model_checkpoint")
    return TrainingLog(
        _step(state.get("global_step")),
        {name: points for name, points in series.items() if not _BOOKKEEPING.fullmatch(name)},
        PurePath(str(best)).name if best else None,
    )
