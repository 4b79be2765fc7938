"""DeepSpeed's `zero_to_fp32` function, without DeepSpeed and without running a pickle's code."""

from __future__ import annotations

import os
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

from zero2hf.api.load import LazyWeights
from zero2hf.core.checkpoint import Role
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.models import raw
from zero2hf.options import Options
from zero2hf.pipeline.load import open_checkpoint_at
from zero2hf.tensors import FLOAT32, LazyTensor, cast

if TYPE_CHECKING:
    import torch

__all__ = ["get_fp32_state_dict_from_zero_checkpoint"]


class _Unread:
    """As in DeepSpeed's lazy mode: it has a `shape` and a `dtype`, and `contiguous()` reads it."""

    def __init__(self, weights: LazyWeights, name: str, tensor: LazyTensor) -> None:
        import torch

        self._weights, self._name = weights, name
        self.shape, self.dtype = torch.Size(tensor.shape), tensor.dtype.as_torch

    def contiguous(self) -> torch.Tensor:
        return self._weights[self._name]


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: str | os.PathLike[str],
    tag: str | None = None,
    exclude_frozen_parameters: bool = False,
    lazy_mode: bool = False,
) -> dict[str, Any]:
    """The state dict under its training names, with tied names sharing one tensor.

    As with DeepSpeed's, float buffers become float32, and masters and frozen parameters keep their dtype.
    Unlike it, this drops no weight and checks CRCs.
    """
    source = open_checkpoint_at(checkpoint_dir, Options.parse("open_checkpoint", {"tag": tag}))
    checkpoint = source.checkpoint
    if not exclude_frozen_parameters:
        raw.warn_of_absent(checkpoint, source.notes)
    weights = raw.only_trained(checkpoint.weights) if exclude_frozen_parameters else checkpoint.weights
    widened = {
        w.tensor: cast(w.tensor, FLOAT32) if w.role is Role.BUFFER else w.tensor for w in weights.values() if w.tensor
    }
    tensors = {name: widened[weight.tensor] for name, weight in weights.items() if weight.tensor}
    if not lazy_mode:
        return OrderedDict(load_tensors(tensors, Reader(source.threads)))
    lazy = LazyWeights(tensors, source.threads)
    unread = {tensor: _Unread(lazy, name, tensor) for name, tensor in tensors.items()}
    return OrderedDict((name, unread[tensor]) for name, tensor in tensors.items())
