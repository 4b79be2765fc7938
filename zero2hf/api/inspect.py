"""`zero2hf.inspect`. It reads metadata only, and must not import torch."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.containers import hf_weights
from zero2hf.core.location import NO_TRAINER, Location
from zero2hf.core.manifest import Manifest
from zero2hf.core.results import BestStep, Inspection
from zero2hf.errors import BusyError, CheckpointError, Faults
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.load import open_source
from zero2hf.runs.history import History, locate_chosen, several_runs
from zero2hf.runs.locate import locate, locate_any
from zero2hf.runs.steps import is_finished, is_run, pointer_in, series_folder, steps_of_run, tags_in


def _command(*words: object) -> str:
    return shlex.join(["zero2hf", *map(str, words)])


def _hollow_files(location: Location) -> tuple[Path, ...]:
    folders = location.folders((location.trainer.config[0], location.trainer.adapter[0]))
    kinds = (hf_weights.MODEL_ENTRIES, hf_weights.ADAPTER_ENTRIES)
    entries = (hf_weights.find_entry(folder, names) for folder in folders for names in kinds)
    return tuple(entry for entry in entries if entry and hf_weights.has_placeholders(entry))


def _finished_export(location: Location) -> Path | None:
    folders = filter(None, (location.default_output, location.output_in_step))
    return next((folder for folder in folders if (found := Manifest.read(folder)) and found.is_complete), None)


def _inspect(location: Location, options: Options, history: History) -> Inspection:
    logged = history.of(location)
    if logged.damage:
        Notes(options.general.quiet).warn(logged.damage)
    report = Inspection("export", location.tag, metrics=logged.metrics, diverged=logged.diverged)
    report = replace(report, next_command=_command("verify", location.tag))
    is_step = location.trainer is not NO_TRAINER
    if is_step:
        report = replace(
            report,
            kind="checkpoint",
            trainer=location.trainer.name,
            format=location.format,
            finished=is_finished(location),
        )
    faults = Faults(collects=True)
    needs: list[str] = []
    with faults.noting():
        source = open_source(location, options, Notes(silent=True), faults)
        if is_step:
            tags = tuple(each.tag.name for each in tags_in(location.tag.parent))
            report = replace(report, tags=tags, export=_finished_export(location), hollow=_hollow_files(location))
        report, needs = source.describe(report)
        report = replace(report, step=logged.step) if is_step and report.step is None else report
    if faults.found or not is_step:
        return replace(report, ok=not faults.found, problems=tuple(faults.found))
    if report.export:
        is_inside = report.export.is_relative_to(location.step_folder) or location.siblings
        return replace(
            report, next_command=_command("verify", location.tag if is_inside else location.step_folder, report.export)
        )
    words = ["--tag", location.tag.name] if location.siblings else []
    words += [word for folder in options.source.also for word in ("--also", folder)]
    return replace(report, next_command=_command(location.step_folder, *words, *needs))


def _best_of(steps: Mapping[Location, Inspection], history: History, given: str | None) -> BestStep | None:
    criterion = history.criterion(given) if given else history.usual_criterion()
    logged = {step: history.of(step) for step, report in steps.items() if report.finished}
    if criterion is None or (best := criterion.best(logged)) is None:
        return None
    value = logged[best].metrics[criterion.metric]
    better = history.passed_over(criterion, logged[best])
    return BestStep(best.tag, logged[best].step, criterion.metric, value, criterion.lowest, steps[best].export, better)


def _inspect_run(folder: Path, options: Options) -> Inspection:
    found = steps_of_run(folder)
    histories = {series: History(series) for series in map(series_folder, found)}
    if options.source.best and len(histories) > 1:
        raise several_runs(folder, list(histories))
    steps = {step: _inspect(step, options, histories[series_folder(step)]) for step in found}
    usable = [step for step in steps.values() if step.ok and step.finished and not step.diverged]
    report = Inspection("run", folder, next_command=usable[-1].next_command if usable else None)
    with suppress(CheckpointError, BusyError):
        if pointer_in(folder):  # the folder stands for one tag too, as it does for `convert`
            report = {step.tag: each for step, each in steps.items()}[locate(folder, None, Notes(silent=True)).tag]
    report = replace(report, steps=tuple(replace(step, tensors=()) for step in steps.values()))
    if len(histories) > 1:
        return report

    (history,) = histories.values()
    best = _best_of(steps, history, options.source.best)
    command = next((step.next_command for step in usable if best and step.path == best.path), report.next_command)
    return replace(
        report,
        diverged=next((step.diverged for step in reversed(report.steps) if step.finished), None),
        best=best,
        curves={name: dict(points) for name, points in history.log.series.items()},
        next_command=command,
    )


def inspect(path: PathLike, **options: Any) -> Inspection:
    """Describe a checkpoint, an export, or each step of a run. Takes `tag`, `best`, `also` and `num_proc`."""
    settings, folder = Options.parse("inspect", options), absolute(path)
    if settings.source.tag is None and is_run(folder):
        return _inspect_run(folder, settings)
    location = locate_chosen(path, settings, Notes(settings.general.quiet), locate_any)
    return _inspect(location, settings, History(series_folder(location)))
