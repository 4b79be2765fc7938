"""The state dict under its training names."""

from __future__ import annotations

from collections.abc import Mapping

from zero2hf.core.checkpoint import Checkpoint, Role, Weight, Weights
from zero2hf.core.model import Model, Tensors
from zero2hf.errors import CheckpointError
from zero2hf.models.training_names import SplitWeights, clean_names, packed_names
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import DType, LazyTensor
from zero2hf.text import count, some


def as_trained(weights: Mapping[str, Weight], dtype: DType | None) -> Tensors:
    """Without `dtype`, each tensor gets the one that it had in the running model."""
    packed = packed_names(weights)
    values = {name: weight.tensor for name, weight in weights.items() if weight.tensor is not None}
    buffers = {name for name in values if weights[name].role is Role.BUFFER}
    dtypes = {name: dtype or weights[name].dtype for name in values if name not in packed}
    return Tensors(values, packed | buffers, dtypes=dtypes)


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


def with_filled(weights: Weights, parts: SplitWeights, base: Mapping[str, LazyTensor]) -> Weights:
    """The training state dict with the base's tensors under the names that they had in it."""
    present, filled = clean_names(weights), dict(weights)
    for name, tensor in base.items():
        full = parts.prefix + parts.training_name(name)
        if full not in present or present[full].tensor is None:
            filled[full] = Weight(tensor, Role.FROZEN, tensor.dtype)
    return filled


def state_dict(
    checkpoint: Checkpoint, weights: Weights, dtype: DType | None, options: ModelOptions, notes: Notes
) -> Model:
    weights = {name: weight for name, weight in weights.items() if name.startswith(options.prefix or "")}
    if options.exclude_frozen_parameters:
        weights = only_trained(weights)
    elif not options.base:
        warn_of_absent(checkpoint, notes)
    tensors = as_trained(weights, dtype)
    if not tensors.values:
        raise CheckpointError(f"{checkpoint.location.tag} holds no tensor that these options select. Check them.")
    return Model(dtype or checkpoint.precision, tensors)
