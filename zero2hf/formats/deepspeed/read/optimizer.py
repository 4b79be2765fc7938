"""The optimizer's state by parameter name, free of the world size and the stage that saved it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from zero2hf.containers.pickles.records import as_int, as_list, as_mapping, as_named, is_mapping
from zero2hf.containers.torch_digest import digest
from zero2hf.containers.torch_records import as_tensor, is_tensor
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read import partitions
from zero2hf.formats.deepspeed.read.config import Config, round_robin
from zero2hf.formats.deepspeed.read.consistency import require_agreement
from zero2hf.formats.deepspeed.read.experts import Experts
from zero2hf.formats.deepspeed.read.masters import naming_the_rank
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.read.states import MOMENTS_KEYS, OptimizerState
from zero2hf.tensors import LazyTensor, Shape

Key = tuple[Any, ...]  # the way to a value in a flat tensor's state, which may be nested
MASTERS: Key = ()
AS_SAVED = "Resume it at the saved world size and stage"


class NotDivisible(CheckpointError):
    """A sound checkpoint whose state cannot be partitioned anew."""


@dataclass(frozen=True)
class Group:
    """A parameter group. At stage 3, its AutoEP experts are a `Group` of their own with the same `index`."""

    index: int  # in the optimizer's `param_groups`
    shapes: dict[str, Shape]  # in the optimizer's order, which stage 3 keeps only within each dtype
    shares: list[dict[Key, dict[str, LazyTensor]]]  # for each expert rank, the masters and all state by element
    counters: dict[Key, Any]  # the rest of the state, such as `step`, as records of the first rank's file


def key_name(key: Key) -> str:
    return ".".join(map(str, key)) or "masters"


def _leaves(state: Any, above: Key = ()) -> Iterator[tuple[Key, Any]]:
    for key, value in as_mapping(state).items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def inner_of(optimizer: OptimizerState) -> Any:
    """The wrapped optimizer's state dict. It is a list under `elastic_checkpoint`, and empty once stripped."""
    return next((optimizer.state[key] for key in MOMENTS_KEYS if key in optimizer.state), None)


def param_groups_of(optimizer: OptimizerState) -> list[dict[Any, Any]]:
    inner = inner_of(optimizer)
    with blaming(optimizer.file.path):
        return list(map(as_mapping, as_list(as_mapping(inner).get("param_groups")))) if is_mapping(inner) else []


def settings_of(optimizer: OptimizerState) -> list[dict[Any, Any]]:
    """Each group's learning rate and the like."""
    return [{key: group[key] for key in group if key != "params"} for group in param_groups_of(optimizer)]


def _state_of(optimizer: OptimizerState, flat: int) -> dict[Key, Any]:
    inner = inner_of(optimizer)
    with blaming(optimizer.file.path):
        states = dict(enumerate(inner)) if isinstance(inner, list) else as_mapping(as_mapping(inner).get("state"))
        return dict(_leaves(states.get(flat)))


class SavedOptimizer:
    """The optimizer of one model-parallel rank. `config` is the one that it ran with."""

    def __init__(self, save: RankSet, mp_rank: int, config: Config) -> None:
        self.config, self._folders = config, save.listing.folders
        self.model, self.ranks = save.model(mp_rank), save.optimizers(mp_rank)
        self.first = self.ranks[0]
        self.stage = self.first.stage or 1
        self.rank_models = save.rank_models(mp_rank) if self.stage == 3 else []
        self.experts = Experts(save, self.model, self.rank_models)
        self.flats: Sequence[dict[str, Shape]] = self.model.groups or ()
        self.settings = settings_of(self.first)
        expected = digest(self.settings, self.first.file)
        for other in (rank for rank in self.ranks if digest(settings_of(rank), rank.file) != expected):
            raise NotDivisible(
                f"{other.file.path} and {self.first.file.path.name} differ in the settings of the optimizer's groups, "
                f"so there are none to give to other ranks. {AS_SAVED}, or restore a file that is of another save."
            )

    def refusal(self, key: Key, problem: str, rank: int = 0) -> NotDivisible:
        return NotDivisible(
            f"{self.ranks[rank].file.path} cannot be resharded: the optimizer's '{key_name(key)}' {problem}. "
            f"{AS_SAVED}; or strip it, reshard that, and go on with a fresh optimizer."
        )

    def holders(self, flat: int) -> list[Sequence[int]]:
        return self.experts.holders(self.flats[flat], self.first.partition_counts[flat], len(self.ranks))

    def _is_by_element(self, key: Key, value: Any) -> bool:
        if not is_tensor(value):
            return False
        try:
            record = as_tensor(value)
        except (TypeError, ValueError):
            raise self.refusal(key, "is a quantised or otherwise special tensor") from None
        if record.shape == () or (record.shape == (1,) and key[-1] == "step"):
            return False
        if record.dtype.itemsize == 1 and record.dtype.name != "bool":
            raise self.refusal(key, "is quantised in blocks, which end where the partitions do")
        return True

    def _split(self, flat: int, tensors: Sequence[LazyTensor]) -> dict[str, LazyTensor]:
        shapes = self.flats[flat]
        if self.stage == 3:
            return dict(partitions.split_striped(tensors, shapes))
        split = partitions.split_end_to_end(tensors, shapes, self.first.paddings[flat] if self.first.paddings else ())
        return {name: partitions.assemble(slices, shapes[name], tensors[0]) for name, slices in split}

    def _read_share(self, flat: int, ranks: Sequence[int], keys: Sequence[Key]) -> dict[Key, dict[str, LazyTensor]]:
        length = partitions.striped_length(self.flats[flat], len(ranks))
        paths = [self.ranks[rank].file.path for rank in ranks]
        masters = [self.ranks[rank].master(flat, rank, self._folders, length) for rank in ranks]
        with naming_the_rank(paths, self.model.file.path):
            share = {MASTERS: self._split(flat, masters)}
        states = [_state_of(self.ranks[rank], flat) for rank in ranks]
        for key in keys:
            tensors = [self.ranks[rank].file.tensor(state[key]) for rank, state in zip(ranks, states, strict=True)]
            require_agreement(f"the dtype of '{key_name(key)}'", zip(paths, (t.dtype for t in tensors), strict=True))
            try:
                if len(tensors[0].shape) != 1:
                    raise partitions.WrongLength(0, tensors[0].numel, masters[0].numel)
                share[key] = self._split(flat, tensors)
            except partitions.WrongLength as error:
                rank, shape = ranks[error.rank], list(tensors[error.rank].shape)
                raise self.refusal(key, f"is shaped {shape}, and not one value for each element", rank) from None
        return share

    def _read_group(self, index: int, flats: Sequence[int]) -> Group:
        state = _state_of(self.first, flats[0])
        keys = [key for key, value in state.items() if self._is_by_element(key, value)]
        counters = {key: value for key, value in state.items() if key not in keys}
        expected = {key: digest(value, self.first.file) for key, value in counters.items()}
        for rank, optimizer in enumerate(self.ranks):
            for theirs in (_state_of(optimizer, flat) for flat in flats):
                if odd := next(iter(theirs.keys() ^ state.keys()), None):
                    raise CheckpointError(
                        f"Only one of {optimizer.file.path} and {self.first.file.path.name} holds the optimizer's "
                        f"'{key_name(odd)}'. Restore the other; or if stripping them was interrupted, finish it."
                    )
                for key in (key for key in counters if digest(theirs[key], optimizer.file) != expected[key]):
                    raise self.refusal(key, "has another value for each partition, and none for each element", rank)

        shares: list[dict[Key, dict[str, LazyTensor]]] = []
        for expert_rank, ranks in enumerate(self.holders(flats[0])):
            shares.append({key: {} for key in (MASTERS, *keys)})
            for flat in flats:
                for key, tensors in self._read_share(flat, ranks, keys).items():
                    shares[expert_rank][key] |= tensors
            for key, tensors in shares[expert_rank].items():
                if len({tensor.dtype for tensor in tensors.values()}) > 1:
                    raise self.refusal(key, "has several dtypes within one group")
        return Group(
            index, {name: shape for flat in flats for name, shape in self.flats[flat].items()}, shares, counters
        )

    def _before_round_robin(self, group: Group) -> Group:
        """`group` in the optimizer's order. `param_slice_mappings` keeps that, where `param_shapes` does not."""
        names, holders = list(group.shapes), self.holders(group.index)[0]
        places = dict(zip(round_robin(range(len(names)), len(holders)), names, strict=True))
        undone = [places[place] for place in range(len(names))]
        listed: dict[str, Any] = {}
        for optimizer in (self.ranks[rank] for rank in holders):
            with blaming(optimizer.file.path):
                if mappings := as_list(optimizer.state.get("param_slice_mappings")):
                    listed |= as_named(mappings[group.index])
        is_reordered = self.config.is_round_robin(self.stage)
        if listed.keys() == group.shapes.keys():
            if list(listed) not in (names, undone):
                raise NotDivisible(
                    f"{self.first.file.path} lists its parameters in an order that no known release of DeepSpeed "
                    f"makes. {AS_SAVED}."
                )
            is_reordered = list(listed) == undone
        return replace(group, shapes={name: group.shapes[name] for name in undone}) if is_reordered else group

    def _group_of_each_flat(self) -> list[int]:
        """At stage 3. Stripping drops the record of it, and then the flat tensors' lengths and order tell."""
        if self.settings:
            with blaming(self.first.file.path):
                groups = enumerate(param_groups_of(self.first))
                owners = {as_int(flat): index for index, group in groups for flat in as_list(group["params"])}
                return [owners[flat] for flat in range(len(self.flats))]
        position = {name: place for place, name in enumerate(self.model.module)}
        indices = [0]
        for before, flat in enumerate(self.flats[1:]):
            length = partitions.striped_length(self.flats[before], len(self.holders(before)[0]))
            goes_on = position.get(list(self.flats[before])[-1], 0) <= position.get(next(iter(flat)), 0)
            indices.append(indices[-1] + (length < self.config.sub_group_size or not goes_on))
        return indices

    @cached_property
    def groups(self) -> list[Group]:
        if self.stage < 3:
            return [self._before_round_robin(self._read_group(flat, [flat])) for flat in range(len(self.flats))]
        indices = self._group_of_each_flat()
        kinds = [
            (index, self.experts.is_stacked(next(iter(flat)))) for index, flat in zip(indices, self.flats, strict=True)
        ]
        runs = groupby(range(len(kinds)), kinds.__getitem__)
        return [self._read_group(index, list(flats)) for (index, _), flats in runs]


def nested(values: Mapping[Key, Any]) -> dict[Any, Any]:
    """A flat tensor's state from its leaves."""
    state: dict[Any, Any] = {}
    for (*above, key), value in values.items():
        inner = state
        for each in above:
            inner = inner.setdefault(each, {})
        inner[key] = value
    return state
