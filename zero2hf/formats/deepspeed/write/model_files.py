"""Describes the model files: one below stage 3, and at stage 3 one for each rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from zero2hf.containers.pickles.records import Global, Instance, as_list, as_mapping
from zero2hf.containers.torch_digest import digests
from zero2hf.containers.torch_records import describe_tensor
from zero2hf.core.checkpoint import Role, Weights
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read.module import Module
from zero2hf.formats.deepspeed.read.optimizer import SavedOptimizer
from zero2hf.formats.deepspeed.read.partitions import striped_length
from zero2hf.formats.deepspeed.read.states import AUTOEP_LAYERS, LAYOUT_KEYS, PARAMETER_KEYS, UNIVERSAL_INFO, ModelState
from zero2hf.formats.deepspeed.write.flats import Flat, Slots
from zero2hf.formats.deepspeed.write.optimizer_files import FlatGroup
from zero2hf.formats.deepspeed.write.rank_file import NEW, NewStorages, ordered_dict
from zero2hf.formats.deepspeed.write.request import Request
from zero2hf.notes import Notes
from zero2hf.tensors import Constant, DType, LazyTensor, Shape, cast

FROZEN = "a frozen parameter"  # the name of each. They may hold any bits: 4-bit codes can be packed into floats.


def _sizes(shapes: dict[str, Shape]) -> Instance:
    return ordered_dict({name: Instance(Global("torch", "Size"), (shape,)) for name, shape in shapes.items()})


class StateDict(NamedTuple):
    module: Module  # under the parameters' names
    names: dict[str, str]  # those names, by the keys in the file

    @staticmethod
    def read(saved: SavedOptimizer) -> StateDict:
        module = Module.read(saved.model, Notes(silent=True))
        renamed = module.renamed_like({*saved.model.fragments, *(name for flat in saved.flats for name in flat)})
        return StateDict(renamed, dict(zip(module.tensors, renamed.tensors, strict=True)))

    def dtypes(self, saved: SavedOptimizer, precision: DType) -> dict[str, DType]:
        """Of the trained parameters, in the model's order. Those that it lacks, such as experts, come last."""
        trained = dict.fromkeys(name for flat in saved.flats for name in flat)
        known = {name: tensor.dtype for name, tensor in self.module.tensors.items() if name in trained}
        return known | {name: next(iter(known.values()), precision) for name in trained if name not in known}


class ModelFiles:
    """The new model files of one model-parallel rank. `weights` are its tensors, as the source holds them."""

    def __init__(
        self,
        saved: SavedOptimizer,
        state_dict: StateDict,
        weights: Weights,
        flats: Sequence[FlatGroup],
        request: Request,
    ) -> None:
        self._saved, self._weights, self._flats, self._request = saved, weights, flats, request
        self._first = saved.model
        self._trained = {name for flat in saved.flats for name in flat}
        self._module, self._names = state_dict
        self._param_shapes = [_sizes(flat.shapes) for flat in flats]
        self._modules: dict[int, Any] = {}  # by the id of the source's, which ranks share

    @cached_property
    def _parameters(self) -> dict[str, str]:
        """For each key of the state dict that stage 3 partitions, the first name of its parameter."""
        saved, lists_frozen = self._saved, self._first.root.get("frozen_param_fragments") is not None
        found = {}
        for key, name in self._names.items():
            weight = self._weights[name]
            first = weight.tied_to or name
            if saved.stage == 3:
                is_parameter = self._module.tensors[name].shape == (0,)
            elif lists_frozen:
                is_parameter = first in self._trained or first in self._first.fragments
            else:  # a quantised weight keeps its scales in the state dict, under its own name
                is_parameter = ".weight." not in name
            if is_parameter and weight.role is not Role.BUFFER:
                found[key] = first
        return found

    @cached_property
    def _frozen(self) -> dict[str, LazyTensor] | None:
        """The frozen parameters by their first names, or `None` if the save may have excluded some."""
        names = list(self._first.fragments)
        if self._first.root.get("frozen_param_fragments") is None:
            # Stage 1 lists none. Excluding them removes only their first names from the state dict.
            names = [name for name in dict.fromkeys(self._parameters.values()) if name not in self._trained]
            is_whole = names and self._module.tensors.keys() >= set(names) and not self._saved.experts.copies
            if self._saved.stage > 1 or not is_whole:
                return None
        return {name: tensor for name in names if (tensor := self._weights[name].tensor) is not None}

    @cached_property
    def _striped(self) -> tuple[dict[str, Instance], dict[DType, Slots]]:
        """For stage 3, the fragments' records. Those of one dtype share a storage, so that a file has only a few."""
        partitioned = set(self._parameters.values())
        by_dtype: dict[DType, dict[str, LazyTensor]] = {}
        for name, tensor in (self._frozen or {}).items():
            # One that was added after stage 3 had partitioned the model stays whole.
            if name in partitioned or name not in self._module.tensors:
                by_dtype.setdefault(tensor.dtype, {})[name] = tensor
        records, slots = {}, {}
        for dtype, tensors in by_dtype.items():
            lengths = [striped_length({name: tensor.shape}, self._request.ranks) for name, tensor in tensors.items()]
            slots[dtype] = Slots(list(tensors.values()), lengths)
            for name, length, end in zip(tensors, lengths, accumulate(lengths), strict=True):
                records[name] = describe_tensor(
                    f"{NEW}_frozen_{dtype}", dtype, (length,), end - length, slots[dtype].length
                )
        return records, slots

    def _with_entries(self, origin: ModelState, entries: dict[str, Any]) -> Any:
        module = origin.root["module"]
        return replace(module, entries=entries) if isinstance(module, Instance) else entries

    def _placeholders(self, origin: ModelState) -> Any:
        """Stage 3's state dict. The placeholders share an empty storage, and an equal offset marks a tie."""
        if id(origin.module) not in self._modules:
            offsets = {first: number for number, first in enumerate(dict.fromkeys(self._parameters.values()))}
            entries = dict(origin.module)
            for key, first in self._parameters.items():
                dtype = self._module.tensors[self._names[key]].dtype
                entries[key] = describe_tensor(f"{NEW}_empty_{dtype}", dtype, (0,), offsets[first], 0)
            self._modules[id(origin.module)] = self._with_entries(origin, entries)
        return self._modules[id(origin.module)]

    @cached_property
    def _frozen_shapes(self) -> Instance | None:
        if self._frozen is not None:
            return _sizes({name: tensor.shape for name, tensor in self._frozen.items()})
        # Without shapes, a save is known to have excluded them. Stage 1 may leave that open.
        has_all_names = self._module.tensors.keys() >= set(self._parameters.values())
        is_open = (self._saved.stage == 1 and has_all_names) or self._first.root.get("frozen_param_shapes") is not None
        return _sizes({}) if is_open else None

    @cached_property
    def _fragments(self) -> Instance | None:
        """For stage 3. The records of whole ones are the same in each source file."""
        records = self._striped[0]
        if self._frozen is None:
            return None
        return ordered_dict({name: records.get(name) or self._first.fragments[name] for name in self._frozen})

    def _partitioned(self, origin: ModelState, rank: int, new: NewStorages) -> dict[str, Any]:
        for dtype in self._placeholder_dtypes:
            new[f"{NEW}_empty_{dtype}"] = "a placeholder", Constant(dtype, (0,))
        for dtype, slots in self._striped[1].items():
            new[f"{NEW}_frozen_{dtype}"] = FROZEN, Flat(slots, slots.length, stripe=rank)
        return {
            "module": self._placeholders(origin),
            "frozen_param_shapes": self._frozen_shapes,
            "frozen_param_fragments": self._fragments,
        }

    @cached_property
    def _placeholder_dtypes(self) -> set[DType]:
        return {tensor.dtype for tensor in self._module.tensors.values()}

    def _gathered(self, new: NewStorages) -> tuple[Any, dict[str, Any]]:
        """A stage 3 source's state dict with every value, and the record of each parameter. Masters are rounded."""
        records = {}
        for name in dict.fromkeys([*self._parameters.values(), *(self._frozen or ())]):
            if (weight := self._weights[name]).tensor is not None:  # else it was excluded for being frozen
                records[name] = new.add(name if name in self._trained else FROZEN, cast(weight.tensor, weight.dtype))
        entries = dict(self._first.module)
        for key, name in self._parameters.items():
            if name in records:
                entries[key] = records[name]
            else:
                del entries[key]
        return self._with_entries(self._first, entries), records

    def _whole(self, new: NewStorages) -> dict[str, Any]:
        """Below stage 3, where the state dict has every value."""
        first = self._first
        if self._saved.stage in (2, self._request.stage):  # stage 1 lists no frozen parameters, but loads those listed
            return {}
        module, records = first.root["module"], {name: first.module[key] for key, name in self._names.items()}
        if self._saved.stage == 3:
            module, records = self._gathered(new)
        fragments = None if self._frozen is None else ordered_dict({name: records[name] for name in self._frozen})
        return {"module": module, "frozen_param_shapes": self._frozen_shapes, "frozen_param_fragments": fragments}

    def _autoep(self, origin: ModelState, rank: int) -> dict[str, Any]:
        """AutoEP's description of its layers, which counts the replicas of each expert."""
        if not origin.root.get(AUTOEP_LAYERS):
            return {}
        flat = max(self._flats, key=lambda flat: len(flat.holders))
        replicas = {"expert_data_parallel_rank": flat.place_of(rank)[1], "expert_data_parallel_world_size": flat.count}
        with blaming(origin.file.path):
            layers = [as_mapping(layer) | replicas for layer in as_list(origin.root[AUTOEP_LAYERS])]
            info = as_mapping(origin.root.get(UNIVERSAL_INFO)) | {AUTOEP_LAYERS: layers}
        return {AUTOEP_LAYERS: layers, UNIVERSAL_INFO: info}

    def origin(self, rank: int) -> ModelState:
        """The source's file whose buffers and client state a rank gets: in turn, those with the same experts."""
        if not (models := self._saved.rank_models):
            return self._first
        flat = max(self._flats, key=lambda flat: len(flat.holders))
        expert_rank, partition = flat.place_of(rank)
        holders = self._saved.config.holders(len(models), len(flat.holders))[expert_rank]
        return models[holders[partition % len(holders)]]

    def own_state(self) -> list[str]:
        """The buffers and entries of the client's state in which the source's ranks differ."""
        first, models = self._first, self._saved.rank_models
        skipped = (*LAYOUT_KEYS, *PARAMETER_KEYS)

        def entries(model: ModelState) -> dict[Any, Any]:
            buffers = {key: model.module.get(key) for key, name in self._names.items() if name in first.buffers}
            return buffers | {key: value for key, value in model.root.items() if key not in skipped}

        alike = digests(entries(first), first.file).items()
        return sorted(
            {str(key) for model in models[1:] for key, _ in alike ^ digests(entries(model), model.file).items()}
        )

    def root(self, rank: int, new: NewStorages) -> dict[Any, Any]:
        origin, request = self.origin(rank), self._request
        changes = {
            "param_shapes": self._param_shapes,
            "dp_world_size": request.ranks,
            "ds_config": request.config.entries,
        }
        changes |= {
            "ds_version": self._saved.first.release or origin.release
        }  # the client's state may have overwritten it
        tensors = self._partitioned(origin, rank, new) if request.stage == 3 else self._whole(new)
        return origin.root | changes | tensors | self._autoep(origin, rank)
