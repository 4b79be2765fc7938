"""What both formats are read into."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from zero2hf.checkpoints.megatron.arguments import Args
from zero2hf.checkpoints.megatron.folders import Layout
from zero2hf.containers.torch_file import TorchFile
from zero2hf.errors import CheckpointError
from zero2hf.tensors import LazyTensor


class Copy(NamedTuple):
    """Two places that must hold the same values."""

    name: str
    used: LazyTensor
    other: LazyTensor


@dataclass
class State:
    """The whole model as one rank would hold it, with the vocabulary still padded."""

    format: str
    args: Args
    iteration: int | None
    layout: Layout
    ranks: int
    files: list[TorchFile] = field(repr=False)
    tensors: dict[str, LazyTensor] = field(default_factory=dict, repr=False)
    copies: list[Copy] = field(default_factory=list, repr=False)
    sizes: Counter[str] = field(default_factory=Counter)  # bytes on disk, by use
    layer_spec: str = "te"


def refuse_other_models(where: object, keys: list[str]) -> None:
    if any(key.startswith(("vision_model.", "vision_projection.", "language_model.")) for key in keys):
        raise CheckpointError(
            f"{where} holds a multimodal (LLaVA) model, which is not supported. Use Megatron's tools for it."
        )
    if "language_model" in keys:
        raise CheckpointError(
            f"{where} holds a legacy Megatron-LM model, not a Megatron-core one. "
            "Convert it with Megatron-LM's tools/checkpoint/convert.py first."
        )
