"""A run's metrics as text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import zero2hf

_WIDTH, _HEIGHT = 60, 6
_MOST_COLUMNS = 6


def shown_metrics(report: zero2hf.Inspection) -> list[str]:
    """The loss, what decides the best step, and the evaluations. `--json` has them all."""
    logged = dict.fromkeys(name for step in report.steps or [report] for name in step.metrics)
    wanted = ["loss", report.best and report.best.metric, *(name for name in logged if name.startswith("eval_"))]
    return [name for name in dict.fromkeys([*wanted, "reward"]) if name and name in logged][:_MOST_COLUMNS]


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def curve(name: str, points: Mapping[int, float], steps: range) -> Iterator[str]:
    """Each column is the mean of its steps, or `!` where one of them is not finite."""
    columns: dict[int, list[float]] = {}
    for step, value in points.items():
        columns.setdefault((step - steps.start) * (_WIDTH - 1) // max(len(steps) - 1, 1), []).append(value)
    means = {column: sum(value / len(values) for value in values) for column, values in columns.items()}
    finite = [mean for mean in means.values() if math.isfinite(mean)] or [0.0]
    low, high = min(finite), max(finite)
    grid = [[" "] * _WIDTH for _ in range(_HEIGHT)]
    for column, mean in means.items():
        if math.isfinite(mean):
            grid[round((high / 2 - mean / 2) / ((high / 2 - low / 2) or 1) * (_HEIGHT - 1))][column] = "*"
        else:
            grid[0][column] = "!"
    yield f"  {name}"
    labels = [f"{high:.4g}", *[""] * (_HEIGHT - 2), f"{low:.4g}"]
    yield from (f"  {label:>10} |{''.join(row)}".rstrip() for label, row in zip(labels, grid, strict=True))
    yield f"  {'step':>10}  {steps.start:<{_WIDTH // 2}}{steps[-1]:>{_WIDTH // 2}}"


def curves(report: zero2hf.Inspection) -> Iterator[str]:
    """Of the loss and of what decides the best step, over the same steps."""
    names = dict.fromkeys(["loss", report.best.metric if report.best else "eval_loss"])
    chosen = {name: report.curves[name] for name in names if len(report.curves.get(name, ())) > 1}
    steps = [step for points in chosen.values() for step in points]
    for name, points in chosen.items():
        yield from curve(name, points, range(min(steps), max(steps) + 1))
