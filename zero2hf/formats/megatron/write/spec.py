"""The checkpoint to be written, before it is laid out in either format."""

from __future__ import annotations

from dataclasses import dataclass

from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.state import ExpertForm, Passthrough, State
from zero2hf.formats.megatron.write.extra_states import ExtraStates
from zero2hf.formats.megatron.write.rank_grid import RankGrid
from zero2hf.tensors import LazyTensor


@dataclass(frozen=True)
class WriteSpec:
    source: State
    grid: RankGrid
    layer_spec: str
    expert_form: ExpertForm
    args: Args
    tensors: dict[str, LazyTensor]
    stored_names: dict[str, str]  # with folded norms, but numbered as in the whole model
    common: Passthrough
    extra_states: ExtraStates
