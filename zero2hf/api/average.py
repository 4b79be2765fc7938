"""`zero2hf.average`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

from zero2hf.api.write import export
from zero2hf.core.location import NO_TRAINER, Location
from zero2hf.core.results import Averaging
from zero2hf.errors import CheckpointError, OutputError, UsageError
from zero2hf.filesystems.files import PathLike, absolute, real_path
from zero2hf.notes import Notes
from zero2hf.options import Options, require_steps
from zero2hf.pipeline.average import Average
from zero2hf.pipeline.load import open_source
from zero2hf.runs.history import diverged_error, finished_steps, logged_of
from zero2hf.runs.locate import locate_source
from zero2hf.text import count, some


def _newest(run: PathLike, last: int, notes: Notes) -> list[Location]:
    steps = finished_steps(run)
    if several := next((step for step in steps if step.siblings), None):
        raise CheckpointError(f"{several.step_folder} holds several models. Leave out --last, and name each tag.")
    if len(steps) < last:
        raise CheckpointError(f"{absolute(run)} has only {count(len(steps), 'finished step')}. Give a smaller --last.")
    notes.remark(f"Using {some((step.step_folder.name for step in steps[-last:]), 20)} in {absolute(run)}.")
    return steps[-last:]


def average(
    sources: PathLike | Sequence[PathLike], output_dir: PathLike, *, last: int | None = None, **options: Any
) -> Averaging:
    """Write the mean of several checkpoints, folders or Hub ids as one model, or of the `last` steps of one run.

    It is computed from the fp32 masters in float64, and rounded once. `options` are the long options of
    `zero2hf average` with underscores, such as `coefficients` and `dtype`, and `progress=True` for a bar.
    """
    paths = [sources] if isinstance(sources, (str, os.PathLike)) else list(sources)
    require_steps("last", last)
    if (len(paths) != 1 or last == 1) if last else len(paths) < 2:
        raise UsageError("Give average two or more sources, or one run and --last with 2 or more.")
    settings, output, number = Options.parse("average", options), absolute(output_dir), last or len(paths)
    coefficients = settings.model.coefficients or (1.0,) * number
    if len(coefficients) != number:
        raise UsageError(
            f"--coefficients has {count(len(coefficients), 'number')}. Give {number}, one for each source."
        )
    settings = settings.changed(coefficients=coefficients, is_converted=True)
    locations: list[Location] = []

    def find(notes: Notes) -> Average:
        locations.extend(_newest(paths[0], last, notes) if last else (locate_source(p, None, notes) for p in paths))
        opened = [open_source(location, settings, notes) for location in locations]
        for location in locations:
            if not settings.model.allow_nonfinite and (how := logged_of(location).diverged):
                raise diverged_error(location, how, "averaged")
            if location.trainer is not NO_TRAINER and real_path(output).is_relative_to(real_path(location.step_folder)):
                raise OutputError(f"{output} lies in {location.step_folder}. Choose a folder outside the steps.")
        return Average(locations[-1], settings.source, settings.model, settings.general.num_proc, notes, sources=opened)

    result = export(find, output, settings, locations)
    total = math.fsum(coefficients)
    fields: dict[str, Any] = vars(result) | {"status": result.status.replace("converted", "averaged")}
    return Averaging(
        **fields,
        sources=tuple(location.tag for location in locations),
        coefficients=tuple(each / total for each in coefficients),
    )
