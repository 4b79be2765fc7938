"""What every Megatron format is read into."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from zero2hf.containers.torch_file import TorchFile
from zero2hf.core.parallel import Layout
from zero2hf.errors import CheckpointError
from zero2hf.formats.megatron.arguments import Args
from zero2hf.tensors import LazyTensor

# Experts as modules of their own, as Transformer Engine's `weight0`, `weight1` ..., or in two blocks for all.
ExpertForm = Literal["sequential", "numbered", "blocks"]


class Copy(NamedTuple):
    """Two places that must hold the same values."""

    name: str
    used: LazyTensor
    other: LazyTensor


class Passthrough(NamedTuple):
    """Part of a pickle that is passed on unread, and the file that has the bytes of any tensor in it."""

    value: Any
    file: TorchFile | None = None


ExtraStates = dict[str, dict[tuple[int, int], Passthrough]]  # by key, then by tensor and expert rank


@dataclass
class State:
    """The whole model as one rank would hold it, with the vocabulary still padded."""

    format: str
    args: Args
    iteration: int | None = None
    layout: Layout = field(default_factory=Layout)
    ranks: int = 1
    files: list[TorchFile] = field(default_factory=list, repr=False)
    tensors: dict[str, LazyTensor] = field(default_factory=dict, repr=False)
    copies: list[Copy] = field(default_factory=list, repr=False)
    sizes: Counter[str] = field(default_factory=Counter)  # bytes on disk, by use
    multimodal: bool = False  # the language model's names then had a prefix

    # How it was saved, which only resharding needs.
    layer_spec: str = "te"
    expert_tp: int = 1
    expert_form: ExpertForm = "sequential"
    layers_per_stage: tuple[int, ...] | None = None  # in the order of the layers, virtual stages included
    folded: set[str] = field(default_factory=set, repr=False)  # norms that lay under the next module's name
    numbered_layers: bool = False  # `torch_dist` did not stack them
    common: Passthrough = field(default=Passthrough({}), repr=False)  # a file's entries, the model's among them
    read_extra_states: Callable[[], ExtraStates] = field(default=dict, repr=False)


def refuse_legacy_model(where: object, keys: list[str]) -> None:
    if any(key == "language_model" or key.startswith("language_model.encoder.") for key in keys):
        raise CheckpointError(
            f"{where} holds a legacy Megatron-LM model, not a Megatron-core one. "
            "Convert it with Megatron-LM's tools/checkpoint/convert.py first."
        )
