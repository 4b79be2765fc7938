"""From a path to a source, and on to a model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from zero2hf.core.location import Location
from zero2hf.core.model import Model, Transform
from zero2hf.errors import Faults
from zero2hf.filesystems.files import PathLike
from zero2hf.formats import source_class
from zero2hf.formats.base import Source
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.runs.history import locate_chosen
from zero2hf.runs.locate import locate, locate_also, lost_ranks
from zero2hf.transforms import cast_model

# What is done to every model before a target gets it. Rounding comes last.
TRANSFORMS: tuple[Transform, ...] = (cast_model,)


def open_source(location: Location, options: Options, notes: Notes, faults: Faults | None = None) -> Source[Any]:
    """The reader of a save. Nothing is read yet."""
    if location.format is None:
        raise lost_ranks(location)
    also = tuple(str(locate_also(path, location)) for path in options.source.also)
    source = source_class(location.format)
    threads = options.general.num_proc
    return source(location, replace(options.source, also=also), options.model, threads, notes, faults or Faults())


def open_checkpoint_at(path: PathLike, options: Options) -> Source[Any]:
    """The reader of the training checkpoint at `path`, once its redundant copies have been found to agree."""
    notes = Notes(options.general.quiet)
    source = open_source(locate_chosen(path, options, notes, locate), options, notes)
    source.compare_copies()
    return source


def model_of(source: Source[Any]) -> Model:
    model = source.to_model(source.model_options)
    for transform in TRANSFORMS:
        model = transform(model)
    return model
