"""Expert parallelism: DeepSpeed-MoE numbers each rank's experts from 0, and AutoEP stacks them on axis 0."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from zero2hf.containers.pickles.records import as_int, as_list, as_mapping, as_named
from zero2hf.containers.torch_records import is_tensor
from zero2hf.core.checkpoint import Weights
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, damaged
from zero2hf.formats.deepspeed.read.partitions import RankSlice
from zero2hf.formats.deepspeed.read.rank_files import FileKind
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.read.states import ModelState
from zero2hf.tensors import LazyTensor, Shape, join, narrow, stack, take

_NUMBERED = re.compile(r"(.*\.deepspeed_experts\.)(\d{1,9})(\..*)")
_STACKED = re.compile(r"(.*)\.experts\.w[123]")


@dataclass(frozen=True)
class _MoeBlock:
    """An MoE block that AutoEP replaced."""

    placement: list[list[int]]  # the global experts of each expert rank
    rank: int  # of the file that says so


def _read_blocks(model: ModelState) -> dict[str, _MoeBlock]:
    blocks = {}
    with blaming(model.file.path):
        for layer in map(as_mapping, as_list(model.root.get("ds_autoep_layers"))):
            local, size = as_int(layer["num_local_experts"]), as_int(layer["ep_size"])
            if local * size > 2**20:
                raise ValueError("it claims more than a million experts")
            placement = [list(range(rank * local, (rank + 1) * local)) for rank in range(size)]
            for entry in map(as_mapping, as_list(as_mapping(layer.get("expert_placement")).get("ranks"))):
                placement[as_int(entry["rank"])] = list(map(as_int, as_list(entry["experts"])))
            if sorted(expert for experts in placement for expert in experts) != list(range(local * size)):
                raise ValueError("it does not place each expert on exactly one rank")
            if not isinstance(layer["module_path"], str):
                raise ValueError("an MoE block has no name")
            blocks[layer["module_path"]] = _MoeBlock(placement, as_int(layer.get("ep_rank", 0)))
    return blocks


class Experts:
    """Who holds which expert. A model without expert parallelism is the case of one holder for everything."""

    def __init__(self, save: RankSet, model: ModelState, rank_models: Sequence[ModelState] = ()) -> None:
        self._model, self._rank_models = model, rank_models
        self.blocks = _read_blocks(model)
        self.copies = self._read_copies(save)
        self._totals: dict[str, int] = {}
        for name in self.copies:
            if match := _NUMBERED.fullmatch(name):
                self._totals[match[1]] = max(self._totals.get(match[1], 0), int(match[2]) + 1)
        self._ep_sizes: dict[str, int] = {}  # how many expert ranks share each DeepSpeed-MoE layer

    def _read_copies(self, save: RankSet) -> dict[str, LazyTensor]:
        """The experts' 16-bit values, which lie in a file each under their global numbers."""
        slots = save.listing.slots(FileKind.EXPERT)
        with blaming(self._model.file.path):
            counts = [] if self._rank_models else list(map(as_int, as_list(self._model.root.get("num_experts"))))
        present = {(slot.layer, slot.expert) for slot in slots}
        for layer, count in enumerate(counts):
            for expert in range(count):
                if (layer, expert) not in present:
                    raise save.listing.missing(f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt")
        copies: dict[str, LazyTensor] = {}
        rows: dict[str, list[LazyTensor]] = {}
        for slot in slots:
            file = save.files[slot]
            with blaming(file.path):
                for name, value in as_named(file.root).items():
                    stem = name.removesuffix(f".{slot.expert}")
                    if self._block_of(stem):
                        rows.setdefault(stem, []).append(file.tensor(value))
                    elif is_tensor(value):
                        copies[name] = file.tensor(value)
        with blaming(self._model.file.path):
            return copies | {name: stack(experts) for name, experts in rows.items()}

    def _block_of(self, name: str) -> _MoeBlock | None:
        match = _STACKED.fullmatch(name)
        return self.blocks.get(match[1]) if match else None

    def is_stacked(self, name: str) -> bool:
        return self._block_of(name) is not None

    @cached_property
    def _expert_ranks(self) -> list[dict[str, int]]:
        """For each rank at stage 3, which expert rank it says it is in each block."""
        distinct = {id(model.root): model for model in self._rank_models}
        said = {}
        for key, model in distinct.items():
            said[key] = {path: block.rank for path, block in _read_blocks(model).items()}
        return [said[id(model.root)] for model in self._rank_models]

    def holders(self, shapes: Mapping[str, Shape], count: int | None, ranks: int) -> list[Sequence[int]]:
        """For each expert rank, the `count` data-parallel ranks over which its group is partitioned."""
        name = next(iter(shapes), "")
        block = self._block_of(name)
        if block and self._rank_models:
            path = name.rpartition(".experts.")[0]
            claims = [said.get(path, block.rank) for said in self._expert_ranks]
            holders = [[rank for rank in range(ranks) if claims[rank] == each] for each in range(len(block.placement))]
            if not all(holders):
                raise damaged(self._model.file.path, f"no rank claims some of the experts of {path}")
            return list(holders)
        if count in (None, ranks):
            return [range(ranks)]
        are_experts = all(self._block_of(each) or _NUMBERED.fullmatch(each) for each in shapes)
        if not count or ranks % count or not are_experts:
            raise CheckpointError(
                f"{self._model.file.path}: {name} is partitioned over {count} of {ranks} ranks in a way that is "
                "not supported. Pass --weights module to use the 16-bit copy."
            )
        ep_size = ranks // count
        self._ep_sizes |= {match[1]: ep_size for match in map(_NUMBERED.fullmatch, shapes) if match}
        if self._model.setting("use_data_before_expert_parallelism"):
            return [range(expert_rank * count, (expert_rank + 1) * count) for expert_rank in range(ep_size)]
        return [range(expert_rank, ranks, ep_size) for expert_rank in range(ep_size)]

    def _global_name(self, name: str, expert_rank: int) -> str:
        match = _NUMBERED.fullmatch(name)
        if not match or not expert_rank:
            return name
        layer, local, leaf = match.groups()
        first = expert_rank * self._totals[layer] // self._ep_sizes[layer]
        return f"{layer}{first + int(local)}{leaf}"

    def locate(
        self, name: str, shape: Shape, expert_rank: int, held: RankSlice
    ) -> Iterator[tuple[str, int, LazyTensor]]:
        """Where a slice of an expert rank's tensor lies in the whole model: name, offset and values."""
        _, start, values = held
        block = self._block_of(name)
        if block is None:
            yield self._global_name(name, expert_rank), start, values
            return
        size = math.prod(shape[1:])
        for local, expert in enumerate(block.placement[expert_rank]):
            low, high = max(start, local * size), min(start + values.numel, (local + 1) * size)
            if low < high:
                yield name, (expert - local) * size + low, narrow(values, 0, low - start, high - low)

    def unite(self, shares: Sequence[Mapping[str, LazyTensor]]) -> dict[str, LazyTensor]:
        """The whole model's tensors from those of each expert rank."""
        united = {}
        for name in shares[0]:
            if block := self._block_of(name):
                if len(shares) != len(block.placement):
                    raise ValueError(f"{name} is not spread over as many ranks as it says")
                order = [expert for experts in block.placement for expert in experts]
                rows = sorted(range(len(order)), key=order.__getitem__)
                united[name] = take(join([share[name] for share in shares]), 0, rows)
            else:
                united |= {
                    self._global_name(name, expert_rank): share[name] for expert_rank, share in enumerate(shares)
                }
        return united

    def local_copies(self, expert_rank: int, ep_size: int) -> dict[str, LazyTensor]:
        """The experts' 16-bit values as one of `ep_size` expert ranks holds them, under their global names."""
        held = {}
        for name, tensor in self.copies.items():
            if block := self._block_of(name):
                held[name] = take(tensor, 0, block.placement[expert_rank % len(block.placement)])
            elif match := _NUMBERED.fullmatch(name):
                total = self._totals[match[1]]
                if total % ep_size or int(match[2]) * ep_size // total == expert_rank:
                    held[name] = tensor
        return held

    def unite_stacked(self, by_rank: Sequence[Mapping[str, LazyTensor]]) -> dict[str, LazyTensor]:
        """Those of AutoEP's stacked tensors of which `by_rank` has every expert rank's share."""
        united: dict[str, LazyTensor] = {}
        for name in self.copies:
            if block := self._block_of(name):
                shares = [{name: held[name]} for held in by_rank[: len(block.placement)] if name in held]
                if len(shares) == len(block.placement):
                    united |= self.unite(shares)
        return united

    def router_aliases(self, names: Sequence[str]) -> dict[str, str]:
        """The second names of AutoEP's routers: it registers each under the original's name too, unrecorded."""
        known = set(names)
        aliases = {}
        for name in names:
            for path in self.blocks:
                owner, _, leaf = name.removeprefix(f"{path}.").partition(".")
                first = f"{path}.router.{leaf}"
                if name.startswith(f"{path}.") and owner != "router" and first in known:
                    aliases[name] = first
        return aliases


def undo_autoep(weights: Weights, blocks: Sequence[str], in_model: Callable[[str], bool]) -> Weights:
    """Give the tensors of AutoEP's blocks the names and fusion of the blocks that they replaced."""
    restored: Weights = {}
    for name, weight in weights.items():
        path = next((path for path in blocks if name.startswith(f"{path}.")), None)
        leaf = name.removeprefix(f"{path}.")
        if path is None:
            restored[name] = weight
        elif leaf == "experts.w1":
            gate, up = weight.tensor, weights.get(f"{path}.experts.w3", weight).tensor
            fused = join([gate, up], 1) if gate and up and up is not gate else None
            restored[f"{path}.experts.gate_up_proj"] = replace(weight, tensor=fused)
        elif leaf != "experts.w3" and not (weight.tied_to or "").startswith(f"{path}.router."):
            inner = leaf.removeprefix("router.")
            guesses = [
                inner.replace("experts.w2", "experts.down_proj"),
                f"gate.{inner}",
                inner.replace("shared_experts", "shared_expert"),
            ]
            restored[next((f"{path}.{guess}" for guess in guesses if in_model(f"{path}.{guess}")), name)] = weight
    return restored
