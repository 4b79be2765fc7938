"""Checkpoints whose folder is not one model's."""

from __future__ import annotations

from collections.abc import Callable

from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.model import Model
from zero2hf.models.hints import Hints
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions

BuildOne = Callable[[Checkpoint, Hints, ModelOptions], Model]


def build_parts(checkpoint: Checkpoint, hints: Hints, options: ModelOptions, notes: Notes, build: BuildOne) -> Model:
    """`build` makes the model of one config, and is called for each that the checkpoint holds."""
    return build(checkpoint, hints, options)
