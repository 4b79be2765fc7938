"""Cuts the optimizer's state as the resumed engine will, and describes each rank's file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import accumulate
from operator import add
from typing import Any

from zero2hf.containers.pickles.records import Global, Instance, as_list, as_mapping
from zero2hf.containers.torch_digest import digest
from zero2hf.containers.torch_records import is_tensor
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read.config import round_robin
from zero2hf.formats.deepspeed.read.optimizer import MASTERS, Group, Key, SavedOptimizer, inner_of, key_name, nested
from zero2hf.formats.deepspeed.read.partitions import even_share, striped_length
from zero2hf.formats.deepspeed.read.states import MOMENTS_KEYS
from zero2hf.formats.deepspeed.write.flats import Flat, Slots
from zero2hf.formats.deepspeed.write.rank_file import NewStorages, ordered_dict
from zero2hf.formats.deepspeed.write.request import Request
from zero2hf.tensors import DType, Shape

_PARTITION_GROUPS = "ds_zero_partition_groups"
_BELOW_STAGE_3 = ("clip_grad", "universal_checkpoint_info", "base_optimizer_state_step")
# The entries that depend on the world size or the stage. All others pass through.
_REWRITTEN = (
    *MOMENTS_KEYS,
    *("zero_stage", "partition_count", "fp32_flat_groups", _PARTITION_GROUPS, "single_partition_of_fp32_groups"),
    *("group_paddings", "param_alignment_paddings", "param_slice_mappings"),
)


class FlatGroup:
    """The parameters that each rank will hold as one flat tensor: a group, or at stage 3 a sub-group."""

    def __init__(self, group: Group, shapes: dict[str, Shape], request: Request) -> None:
        self.group, self.shapes, self._is_striped = group, shapes, request.stage == 3
        self.holders = request.config.holders(request.ranks, len(group.shares))
        self.count = len(self.holders[0])
        if self._is_striped:
            lengths = [striped_length({name: shape}, self.count) for name, shape in shapes.items()]
            self.length = sum(lengths)
        else:
            self.paddings = request.config.paddings(shapes, request.stage, request.precision)
            lengths = [math.prod(shape) + gap for shape, gap in zip(shapes.values(), self.paddings, strict=True)]
            self.length = even_share(sum(lengths), self.count)
            # DeepSpeed maps the slices as if round robin had not reordered the group.
            spans = map(add, map(math.prod, group.shapes.values()), self.paddings)
            self._starts = dict(zip(group.shapes, accumulate(spans, initial=0), strict=False))
        self._total = sum(lengths)
        self._slots = [
            {key: Slots([tensors[name] for name in shapes], lengths) for key, tensors in share.items()}
            for share in group.shares
        ]

    def place_of(self, rank: int) -> tuple[int, int]:
        """A data-parallel rank's expert rank, and which partition it holds."""
        return next((number, ranks.index(rank)) for number, ranks in enumerate(self.holders) if rank in ranks)

    def used(self, rank: int) -> int:
        """The length of a rank's flat tensor as it is saved. Stages 1 and 2 leave out the padding at its end."""
        before = 0 if self._is_striped else self.place_of(rank)[1] * self.length
        return min(max(self._total - before, 0), self.length)

    def tensors(self, rank: int) -> dict[Key, Flat]:
        expert_rank, partition = self.place_of(rank)
        offset, stripe = (0, partition) if self._is_striped else (partition * self.length, 0)
        return {key: Flat(slots, self.length, offset, stripe) for key, slots in self._slots[expert_rank].items()}

    def slice_mapping(self, rank: int) -> Instance:
        first, slices = self.place_of(rank)[1] * self.length, {}
        for name, start in self._starts.items():
            if start - first >= self.length:
                break
            low, high = max(start - first, 0), min(start - first + math.prod(self.shapes[name]), self.length)
            if low < high:
                maker = Global("deepspeed.utils.tensor_fragment", "fragment_address")
                slices[name] = Instance(maker, (), by_new=True, states=[{"numel": high - low, "start": low}])
        return ordered_dict(slices)


def _in_one_dtype(saved: SavedOptimizer, group: Group, dtypes: Mapping[str, DType], order: Mapping[str, int]) -> Group:
    """For stages 1 and 2. Stage 3 sorted a group by dtype, which can be undone if it was in the model's `order`."""
    kinds = {dtypes[name] for each in (saved.groups if not saved.settings else [group]) for name in each.shapes}
    if saved.stage < 3 or len(kinds) == 1:
        return group
    runs = [[order.get(name, -1) for name in group.shapes if dtypes[name] == kind] for kind in kinds]
    if not saved.settings or any(run != sorted(run) or -1 in run for run in runs):
        raise CheckpointError(
            f"{saved.model.file.path} has parameters of several dtypes, and does not tell in which order the "
            "optimizer had them. Resume it at stage 3."
        )
    return replace(group, shapes={name: group.shapes[name] for name in sorted(group.shapes, key=order.__getitem__)})


def cut_groups(saved: SavedOptimizer, request: Request, dtypes: Mapping[str, DType]) -> Iterator[FlatGroup]:
    """`dtypes` are those of the running model's parameters, in its order."""
    order = {name: place for place, name in enumerate(dtypes)}
    for group in saved.groups:
        ranks = request.ranks // len(group.shares)
        if request.stage == 3:
            yield from (
                FlatGroup(group, shapes, request) for shapes in request.config.sub_groups(group.shapes, dtypes, ranks)
            )
            continue
        group = _in_one_dtype(saved, group, dtypes, order)
        items = list(group.shapes.items())
        is_reordered = request.config.is_round_robin(request.stage)
        yield FlatGroup(group, dict(round_robin(items, ranks) if is_reordered else items), request)


def require_foreseeable(saved: SavedOptimizer, dtypes: Mapping[str, DType], precision: DType) -> None:
    """Refuse a save that the same rules would not have given at its own world size and stage."""
    config, ranks = saved.config, len(saved.ranks)
    expected: list[dict[str, Shape]] = []
    for group in saved.groups:
        count, items = ranks // len(group.shares), list(group.shapes.items())
        if saved.stage == 3:
            expected += config.sub_groups(group.shapes, dtypes, count)
        else:
            expected.append(dict(round_robin(items, count) if config.is_round_robin(saved.stage) else items))
    agrees = list(map(list, expected)) == list(map(list, saved.flats))
    for flat, shapes in enumerate(saved.flats):
        holders = list(map(list, saved.holders(flat)))
        agrees &= holders == list(map(list, config.holders(ranks, len(holders))))
        if saved.first.paddings:
            agrees &= saved.first.paddings[flat] == config.paddings(shapes, saved.stage, precision)
    if not agrees:
        raise CheckpointError(
            f"{saved.first.file.path} is not partitioned as its config says, so the resumed run's partitions cannot "
            "be foreseen. Pass --deepspeed-config with the config that training will resume with."
        )


class OptimizerFiles:
    """The new optimizer files of one model-parallel rank. What all ranks share is taken from the first."""

    def __init__(self, saved: SavedOptimizer, flats: list[FlatGroup], request: Request) -> None:
        self._saved, self._flats, self._request = saved, flats, request
        self._kept = self._kept_entries()

    def _kept_entries(self) -> dict[Any, Any]:
        first, request = self._saved.first, self._request
        kept = {key: value for key, value in first.state.items() if key not in _REWRITTEN}
        for key in (key for key in kept if key not in _BELOW_STAGE_3):
            expected = digest(kept[key], first.file)
            for other in (rank for rank in self._saved.ranks if digest(rank.state.get(key), rank.file) != expected):
                raise CheckpointError(
                    f"{other.file.path} and {first.file.path.name} differ in '{key}', so it cannot be given to "
                    "other ranks. Restore the file if it is of another save, or resume at the saved world size."
                )
        if request.config.has_bf16_optimizer(request.stage):
            return kept | {"ds_version": first.release}
        # BF16_Optimizer has no loss scaler, and ZeRO in bf16 one that does nothing.
        unscaled = Instance(Global("deepspeed.runtime.fp16.loss_scaler", "LossScaler"), (1.0,))
        kept = {"loss_scaler": unscaled, "dynamic_loss_scale": False, "overflow": False} | kept
        if request.stage == 3:
            return {"zero_stage": 3} | {key: kept[key] for key in kept if key not in (*_BELOW_STAGE_3, "ds_version")}
        clipping = request.config.get("gradient_clipping")
        kept = ({"clip_grad": clipping} if isinstance(clipping, (int, float)) else {}) | kept
        return kept | {"zero_stage": request.stage, "ds_version": first.release or self._saved.model.release}

    def _inner(self, states: list[dict[Any, Any]]) -> Any:
        """The wrapped optimizer's state dict."""
        inner = inner_of(self._saved.first)
        if isinstance(inner, list):
            return states if inner else []
        if not self._saved.settings:
            return {}
        groups = [
            settings | {"params": [number for number, flat in enumerate(self._flats) if flat.group.index == index]}
            for index, settings in enumerate(self._saved.settings)
        ]
        return as_mapping(inner) | {
            "state": {n: state for n, state in enumerate(states) if state},
            "param_groups": groups,
        }

    def _partition_groups(self, rank: int) -> list[dict[Any, Any]]:
        """AutoEP's record of who shares each sub-group, which loading compares with the engine's own."""
        with blaming(self._saved.first.file.path):
            entries = zip(self._saved.flats, as_list(self._saved.first.state[_PARTITION_GROUPS]), strict=True)
            of_name = {name: as_mapping(entry) for shapes, entry in entries for name in shapes}
        groups = []
        for number, flat in enumerate(self._flats):
            expert_rank, partition = flat.place_of(rank)
            place = {"partition_count": flat.count, "partition_rank": partition}
            place_of_all = {"sub_group": number, "partition_ranks": list(flat.holders[expert_rank])}
            groups.append(of_name[next(iter(flat.shapes))] | place | place_of_all)
        return groups

    def root(self, rank: int, new: NewStorages) -> dict[Any, Any]:
        first, flats, request = self._saved.first, self._flats, self._request
        is_elastic, is_padded = isinstance(inner_of(first), list), request.config.has_bf16_optimizer(request.stage)
        masters, states = [], []
        for flat in flats:
            tensors, used = flat.tensors(rank), flat.used(rank)
            names = {key: f"'{key_name(key)}' of parameter group {flat.group.index}" for key in tensors}
            masters.append(new.add(names[MASTERS], tensors.pop(MASTERS), None if is_padded else used))
            # A counter is stepped in place, so no two flat tensors may share one.
            state = {
                key: new.add(key_name(key), first.file.tensor(value)) if is_tensor(value) else value
                for key, value in flat.group.counters.items()
            }
            state |= {key: new.add(names[key], tensors[key], used if is_elastic else None) for key in tensors}
            states.append(nested(state))

        own: dict[str, Any]
        if request.stage == 3:
            own = {
                "partition_count": request.ranks,
                "optimizer_state_dict": self._inner(states),
                "fp32_flat_groups": masters,
            }
            own |= {_PARTITION_GROUPS: self._partition_groups(rank)} if _PARTITION_GROUPS in first.state else {}
        else:
            own = {
                "base_optimizer_state": self._inner(states),
                "single_partition_of_fp32_groups": masters,
                "group_paddings": [flat.length - flat.used(rank) for flat in flats],
                "param_alignment_paddings": [flat.paddings for flat in flats],
                "partition_count": [flat.count for flat in flats],
                "param_slice_mappings": [flat.slice_mapping(rank) for flat in flats],
            }
        return as_mapping(first.file.root) | {
            "optimizer_state_dict": self._kept | own,
            "ds_config": request.config.entries,
        }
