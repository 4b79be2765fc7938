"""The checkpoint to be written, before it is laid out in either format."""

from __future__ import annotations

from dataclasses import dataclass

from zero2hf.checkpoints.megatron.arguments import Args
from zero2hf.checkpoints.megatron.state import Carried, ExpertForm, State
from zero2hf.exports.megatron.extra_states import ExtraStates
from zero2hf.exports.megatron.spread import Spread
from zero2hf.tensors import LazyTensor


@dataclass(frozen=True)
class Target:
    source: State
    spread: Spread
    layer_spec: str
    expert_form: ExpertForm
    args: Args
    tensors: dict[str, LazyTensor]
    stored_names: dict[str, str]  # with folded norms, but numbered as in the whole model
    common: Carried
    extra_states: ExtraStates
