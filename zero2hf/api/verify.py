"""`zero2hf.verify`."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zero2hf.core import manifest
from zero2hf.core.location import Location
from zero2hf.errors import BusyError, Faults
from zero2hf.filesystems.files import PathLike, absolute, exists, is_file
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.check import Tally, check_whole
from zero2hf.pipeline.compare import Comparison, Difference, compare_saves
from zero2hf.pipeline.layers import LayerChange
from zero2hf.pipeline.load import open_source
from zero2hf.runs.history import locate_chosen, logged_of
from zero2hf.runs.locate import export_at, locate_any
from zero2hf.runs.steps import has_ranks, is_finished, is_run, steps_of_run
from zero2hf.text import some


@dataclass(frozen=True)
class Verification:
    """What `verify` found."""

    ok: bool
    path: Path
    other: Path | None
    faults: tuple[str, ...]
    differences: tuple[Difference, ...]
    tensors: int
    bytes_checked: int
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    layers: tuple[LayerChange, ...] = ()
    """Of two paths: how far each layer has moved from the first to the second."""


def _locate_other(path: Path, options: Options, notes: Notes) -> Location:
    """A run's folder may hold its final model, and a step's folder an export. As the second path, they mean that."""
    if (export := export_at(path)) and (exists(path / manifest.NAME) or is_run(path)):
        return export
    return locate_any(path, options.source.tag, notes)


def _as_export(save: Location, other: Location) -> Location:
    return (export_at(save.tag) if is_file(save.tag) and not is_file(other.tag) else None) or save


def _warn_if_diverged(step: Location, notes: Notes) -> None:
    if how := logged_of(step).diverged:
        notes.warn(f"{step.step_folder} has diverged: {how}. Whole files do not make it a good model.")


def _check(path: Path, options: Options, notes: Notes, faults: Faults, tally: Tally) -> Path:
    """Check every step of a run, or else the one checkpoint or export. Returns what was checked."""
    if not (options.source.tag is not None or options.source.best or options.source.also) and is_run(path):
        steps = steps_of_run(path)
        if unfinished := [step for step in steps if not is_finished(step)]:
            notes.remark(f"Not checked, as still being saved: {some(step.step_folder for step in unfinished)}.")
        if len(unfinished) == len(steps):
            raise BusyError(f"No step in {path} has finished saving. Try later, or point at one.")
        steps, checked = [step for step in steps if step not in unfinished], path
    else:
        steps = [locate_chosen(path, options, notes, locate_any)]
        checked = steps[0].tag
    for step in steps:
        _warn_if_diverged(step, notes)
        with faults.noting():
            check_whole(open_source(step, options, notes, faults), options.general, tally)
    return checked


def verify(path: PathLike, other: PathLike | None = None, **options: Any) -> Verification:
    """Check every byte of a checkpoint, an export or a run; or, given `other`, that deleting `path` would lose nothing.

    Faults and differences are returned, not raised: look at `ok`. Takes the options of `zero2hf verify`.
    """
    started, settings = time.monotonic(), Options.parse("verify", options)
    notes, faults = Notes(settings.general.quiet), Faults(collects=True)
    comparison = Comparison(faults, notes, settings.general)
    differences, second = [], None
    if other is None:
        settings = settings.changed(exported_adapter=settings.output.adapter_dir)
        checked = _check(absolute(path), settings, notes, faults, comparison.tally)
    else:
        paths = absolute(path), absolute(other)
        first, second = locate_chosen(path, settings, notes, locate_any), _locate_other(paths[1], settings, notes)
        if has_ranks(first) and has_ranks(second):  # beside a checkpoint, a file of weights is what was made of it
            first, second = _as_export(first, second), _as_export(second, first)
        _warn_if_diverged(first, notes)
        checked, differences = first.tag, compare_saves((first, second), paths, settings, comparison)
        record = manifest.Manifest.read(paths[1]) if differences and is_run(paths[0]) else None
        if record and (tag := record.content["source"].get("tag")) not in (None, first.tag.name):
            notes.remark(f"{paths[1]} was made from {tag}. Point at that step, or give the same --best.")
    return Verification(
        ok=not faults.found and not differences,
        path=checked,
        other=second.tag if second else None,
        faults=tuple(faults.found),
        differences=tuple(differences),
        tensors=comparison.tally.tensors,
        bytes_checked=comparison.tally.nbytes,
        seconds=time.monotonic() - started,
        notes=tuple(notes.remarks),
        warnings=tuple(notes.warnings),
        layers=comparison.layers,
    )
