"""Puts together what ranks hold under their own numbering, be it in files or in memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from zero2hf.containers.pickles.records import as_int
from zero2hf.core.location import Location
from zero2hf.core.parallel import Layout
from zero2hf.formats.megatron import cuts, experts, names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import Copy, ExpertForm, MegatronCheckpoint
from zero2hf.tensors import LazyTensor


class Placement(NamedTuple):
    """Where one state dict lies in the whole model."""

    tp_rank: int
    expert_tp_rank: int = 0
    ep_rank: int = 0
    first_layer: int = 0


def _is_whole_latent(name: str, part: LazyTensor, args: Args) -> bool:
    rows = args["q_lora_rank"] if "linear_q_" in name else args["kv_lora_rank"] + args["qk_pos_emb_head_dim"]
    return bool(part.shape[0] == rows)


class Slices:
    """The ranks' tensors, by their names in the whole model. What makes no sense raises one of `MALFORMED`."""

    def __init__(self, args: Args, layout: Layout, expert_tp: int = 1) -> None:
        self._args, self._layout, self._expert_tp = args, layout, expert_tp
        self._experts = as_int(args.get("num_experts") or 0) // layout.ep
        self._slices: dict[str, dict[int, LazyTensor]] = {}
        self._copies: list[Copy] = []
        self._folded: set[str] = set()
        self._expert_form: ExpertForm = "sequential"

    def global_name(self, name: str, placement: Placement) -> str:
        if layer := names.LAYER.fullmatch(name):
            name = names.in_layer(placement.first_layer + int(layer[1]), layer[2])
        if expert := names.EXPERT.fullmatch(name):
            if int(expert[2]) >= self._experts:
                raise ValueError(f"it holds {name}, but its arguments give each rank {self._experts} experts")
            name = names.of_expert(expert[1], placement.ep_rank * self._experts + int(expert[2]), expert[3])
        return name

    def add(self, tensors: Mapping[str, LazyTensor], placement: Placement) -> None:
        """Of equal slices, the first one added is used."""
        for key, stored in tensors.items():
            if (form := experts.form_of_key(key)) != "sequential":
                self._expert_form = form
            for local, tensor in experts.as_sequential(key, stored, self._args, self._experts):
                unfolded = names.unfolded(local)
                name = self.global_name(unfolded, placement)
                if unfolded != local:
                    self._folded.add(name)
                index = placement.expert_tp_rank if names.EXPERT.fullmatch(name) else placement.tp_rank
                if (used := self._slices.setdefault(name, {}).setdefault(index, tensor)) is not tensor:
                    self._copies.append(Copy(name, used, tensor))

    def _joined(self, name: str, firsts: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        first, parts = firsts[name], self._slices[name]
        ranks = self._expert_tp if names.EXPERT.fullmatch(name) else self._layout.tp
        if parts.keys() != set(range(ranks)):
            raise ValueError(f"it has {len(parts)} of the {ranks} slices of {name}")
        if ranks == 1:
            return {name: first}
        if (rule := cuts.rule_of(name, firsts)) is None:
            return {f"{name}{names.UNJOINED}{rank}": parts[rank] for rank in range(ranks)}
        if any((part.shape, part.dtype) != (first.shape, first.dtype) for part in parts.values()):
            raise ValueError(f"its ranks hold {name} in different shapes or dtypes")
        if cut := cuts.cut_of(name, firsts, rule is cuts.CutRule.LATENT and _is_whole_latent(name, first, self._args)):
            return {name: cut.joined([parts[rank] for rank in range(ranks)])}
        self._copies += [Copy(name, first, other) for other in parts.values() if other is not first]
        return {name: first}

    def checkpoint(self, location: Location, **fields: Any) -> MegatronCheckpoint:
        """The whole model, once every rank has been added."""
        firsts = {name: next(iter(parts.values())) for name, parts in self._slices.items()}
        tensors = {key: tensor for name in firsts for key, tensor in self._joined(name, firsts).items()}
        return MegatronCheckpoint.of_saved(
            location,
            self._args,
            tensors,
            self._copies,
            layout=self._layout,
            expert_tp=self._expert_tp,
            expert_form=self._expert_form,
            folded=self._folded,
            layer_spec="te" if any(map(names.LAYER.fullmatch, self._folded)) else "local",
            **fields,
        )
