"""What a case is: a model, a format and a layout."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import transformers

Tensors = dict[str, torch.Tensor]
StateDict = dict[str, Any]
ITERATION = 10


@dataclass(frozen=True)
class Model:
    """A Hugging Face architecture, its config values and the seed of its weights."""

    model_type: str
    seed: int
    config: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16
    divisible_by: int = 128

    def hf_config(self) -> Any:
        return transformers.AutoConfig.for_model(self.model_type, **self.config)

    def padded_vocab(self, tp: int) -> int:
        step = self.divisible_by * tp
        return -(-int(self.config["vocab_size"]) // step) * step


@dataclass(frozen=True)
class Case:
    """One model saved in one format at one layout."""

    name: str
    model: Model
    format: Literal["torch_dist", "torch", "modelscope"]
    special: str
    tp: int = 1
    pp: int = 1
    ep: int = 1
    etp: int | None = None
    dp: int = 1
    vpp: int | None = None
    first_layers: int | None = None
    last_layers: int | None = None
    te_names: bool = False
    per_layer_keys: bool = False
    llava: bool = False
    optimizer: bool = False
    release: bool = False
    mcore: str = "0.16.1"
    extra_args: dict[str, Any] = field(default_factory=dict)

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    @property
    def world(self) -> int:
        return max(self.tp * self.dp, self.expert_tp * self.ep) * self.pp

    @property
    def folder(self) -> str:
        return "release" if self.release else f"iter_{ITERATION:07d}"
