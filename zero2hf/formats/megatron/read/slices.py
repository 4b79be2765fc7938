"""Puts together what ranks hold under their own numbering, be it in files or in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from zero2hf.containers.pickles.records import as_int
from zero2hf.formats.megatron import cuts, experts, names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.state import Copy, State
from zero2hf.tensors import LazyTensor


class Place(NamedTuple):
    """Where one state dict lies in the whole model."""

    tp_rank: int
    expert_tp_rank: int = 0
    ep_rank: int = 0
    first_layer: int = 0


def _is_whole_latent(name: str, part: LazyTensor, args: Args) -> bool:
    rows = args["q_lora_rank"] if "linear_q_" in name else args["kv_lora_rank"] + args["qk_pos_emb_head_dim"]
    return bool(part.shape[0] == rows)


class Slices:
    """Fills `state`. What makes no sense raises one of `MALFORMED`."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._experts = as_int(state.args.get("num_experts") or 0) // state.layout.ep
        self._slices: dict[str, dict[int, LazyTensor]] = {}

    def global_name(self, name: str, place: Place) -> str:
        if layer := names.LAYER.fullmatch(name):
            name = names.in_layer(place.first_layer + int(layer[1]), layer[2])
        if expert := names.EXPERT.fullmatch(name):
            if int(expert[2]) >= self._experts:
                raise ValueError(f"it holds {name}, but its arguments give each rank {self._experts} experts")
            name = names.of_expert(expert[1], place.ep_rank * self._experts + int(expert[2]), expert[3])
        return name

    def add(self, tensors: Mapping[str, LazyTensor], place: Place) -> None:
        """Of equal slices, the first one added is used."""
        state = self._state
        for key, stored in tensors.items():
            if (form := experts.form_of_key(key)) != "sequential":
                state.expert_form = form
            for local, tensor in experts.as_sequential(key, stored, state.args, self._experts):
                unfolded = names.unfolded(local)
                name = self.global_name(unfolded, place)
                if unfolded != local:
                    state.folded.add(name)
                index = place.expert_tp_rank if names.EXPERT.fullmatch(name) else place.tp_rank
                if (used := self._slices.setdefault(name, {}).setdefault(index, tensor)) is not tensor:
                    state.copies.append(Copy(name, used, tensor))

    def _joined(self, name: str, firsts: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        state, first, parts = self._state, firsts[name], self._slices[name]
        ranks = state.expert_tp if names.EXPERT.fullmatch(name) else state.layout.tp
        if parts.keys() != set(range(ranks)):
            raise ValueError(f"it has {len(parts)} of the {ranks} slices of {name}")
        if ranks == 1:
            return {name: first}
        if (kind := cuts.kind_of(name, firsts)) is None:
            return {f"{name}{names.UNJOINED}{rank}": parts[rank] for rank in range(ranks)}
        if any((part.shape, part.dtype) != (first.shape, first.dtype) for part in parts.values()):
            raise ValueError(f"its ranks hold {name} in different shapes or dtypes")
        if cut := cuts.cut_of(name, firsts, kind is cuts.Kind.LATENT and _is_whole_latent(name, first, state.args)):
            return {name: cut.joined([parts[rank] for rank in range(ranks)])}
        state.copies += [Copy(name, first, other) for other in parts.values() if other is not first]
        return {name: first}

    def finish(self) -> None:
        state = self._state
        firsts = {name: next(iter(parts.values())) for name, parts in self._slices.items()}
        state.tensors = {key: tensor for name in firsts for key, tensor in self._joined(name, firsts).items()}
        state.layer_spec = "te" if any(map(names.LAYER.fullmatch, state.folded)) else "local"
