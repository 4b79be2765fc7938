"""The state dict under its training names."""

from __future__ import annotations

from collections.abc import Mapping

from zero2hf.checkpoints.checkpoint import Checkpoint, Role, Weight, Weights
from zero2hf.models.assembly import Tensors
from zero2hf.models.training_names import packed_names
from zero2hf.notes import Notes
from zero2hf.tensors import DType, LazyTensor, cast
from zero2hf.text import count, some


def as_trained(weights: Mapping[str, Weight], dtype: DType | None) -> Tensors:
    """Without `dtype`, each tensor gets the one that it had in the running model."""
    packed = packed_names(weights)
    values: dict[str, LazyTensor] = {}
    for name, weight in weights.items():
        if weight.tensor is not None:
            values[name] = weight.tensor if name in packed else cast(weight.tensor, dtype or weight.dtype)
    return Tensors(values, packed | {name for name in values if weights[name].role is Role.BUFFER})


def only_trained(weights: Weights) -> Weights:
    """Buffers stay, since training changes them too."""
    return {name: weight for name, weight in weights.items() if weight.role is not Role.FROZEN}


def warn_of_absent(checkpoint: Checkpoint, notes: Notes) -> None:
    absent = [name for name, weight in checkpoint.weights.items() if weight.tensor is None]
    if checkpoint.frozen_excluded:
        notes.warn("The checkpoint was saved without frozen parameters, so the output has none. --base fills them in.")
    elif absent:
        notes.warn(
            f"The checkpoint has no values for {count(len(absent), 'tensor')}: {some(absent)}. --base fills them in."
        )
