"""Tensor parallelism: each model-parallel rank saves a whole checkpoint of its local shards."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from zero2hf.containers.pickles.records import as_int, as_list, as_mapping, as_named
from zero2hf.containers.torch_records import as_shape
from zero2hf.core.checkpoint import Role, ShapeOf, Weights
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.compare import same_bits, same_values
from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read.states import ModelState
from zero2hf.tensors import LazyTensor, RowWise, cast, contiguous_strides, join, strided
from zero2hf.text import some

# Projections that hold several matrices, each of which AutoTP cuts on its own, and Yuan's, which it
# permutes. Joined end to end they would have the right shape and wrong values.
_FUSED = re.compile(r"qkv|query_key_value|Wqkv|W_pack|c_attn|gate_up|dense_h_to_4h|in_proj|lf_gate")
_SAMPLE = 2**16

_Replicas = list[tuple[LazyTensor, LazyTensor]]  # the values that are exported, and another rank's copy of them


def _unescape(pattern: str) -> str:
    """The name that a pattern escapes. Running it as an expression would let a file stall the reader."""
    return re.sub(r"\\(.)", r"\1", pattern.removeprefix("^").removesuffix("$"))


def _by_map(entry: Any, shards: Sequence[LazyTensor], replicas: _Replicas) -> LazyTensor:
    """Rebuild a tensor from the affine map's pieces, which must be slabs along one axis."""
    whole = as_shape(as_mapping(entry)["logical_shape"])
    dense = contiguous_strides(whole)
    slabs: dict[int, LazyTensor] = {}
    for rank, layout in as_mapping(as_mapping(entry)["ranks"]).items():
        shard = shards[int(rank)]
        if as_shape(as_mapping(layout)["shard_shape"]) != shard.shape or len(whole) != len(shard.shape):
            raise ValueError("the map does not describe its shard")
        for piece in map(as_mapping, as_list(as_mapping(layout)["pieces"])):
            (start, steps), (offset, strides) = as_list(piece["source"]), as_list(piece["dest"])
            if tuple(map(as_int, as_list(steps))) != dense:
                raise ValueError("a piece is not a slab")
            slab = strided(shard, as_shape(piece["shape"]), list(map(as_int, as_list(strides))), as_int(offset))
            if (scale := float(piece.get("scale", 1))) != 1:
                slab = RowWise(slab, lambda rows, _, scale=scale: rows.div_(scale))
            if slab.numel and slabs.setdefault(as_int(start), slab) is not slab:
                replicas.append((slabs[start], slab))
    first = slabs[0]
    axis = next((axis for axis, size in enumerate(whole) if first.shape[axis] != size), None)
    if axis is None and len(slabs) == 1:
        return first
    edge = 0
    for start in sorted(slabs):
        if axis is None or start != edge * dense[axis]:
            raise ValueError("the pieces overlap or leave a gap")
        edge += slabs[start].shape[axis]
    joined = join([slabs[start] for start in sorted(slabs)], axis or 0)
    if joined.shape != whole:
        raise ValueError("the pieces leave a gap")
    return joined


def _by_shape(
    name: str, shards: Sequence[LazyTensor], shape_of: ShapeOf, model: ModelState, replicas: _Replicas
) -> LazyTensor:
    """Join the shards on the axis that gives the model's shape."""
    whole = shape_of(name)
    problem = "there is no model to compare shapes with. Pass --config"
    if whole is not None:
        if all(shard.shape == whole for shard in shards):
            replicas += [(shards[0], shard) for shard in shards[1:]]
            return shards[0]
        problem = f"the model's shape {whole} does not settle it. Check --config"
        for axis in range(len(whole)):
            before, after = whole[:axis], whole[axis + 1 :]
            alike = all(
                len(shard.shape) == len(whole) and shard.shape == (*before, shard.shape[axis], *after)
                for shard in shards
            )
            if alike and sum(shard.shape[axis] for shard in shards) == whole[axis]:
                if not _FUSED.search(name):
                    return join(shards, axis)
                problem = "it is a fused projection, whose shape cannot tell. Save it again with DeepSpeed 0.20"
    raise CheckpointError(f"{model.file.path} does not record how {name} was cut between ranks, and {problem}.")


def _are_equal(first: LazyTensor, other: LazyTensor, reader: Reader) -> bool:
    """Compare two replicas. Where CRCs guard against damage, a sample is enough to show drift."""
    if first.shape != other.shape or not first.numel:
        return first.shape == other.shape
    if any(storage.crc is None for storage in storages_of([first, other])):
        return same_values(first, other)
    start = max(0, (first.numel - _SAMPLE) // 2)
    return same_bits(first, other, start, min(start + _SAMPLE, first.numel), reader)


def _require_equal_replicas(replicas: Mapping[str, _Replicas], weights: Weights, model: ModelState) -> None:
    """Refuse replicas that differ in the dtype that training computed with."""
    differing: dict[str, list[LazyTensor]] = {}
    with Reader(checksums=False) as reader:
        for name, pairs in replicas.items():
            dtype = weights[name].dtype
            for first, other in pairs:
                if not _are_equal(cast(first, dtype), cast(other, dtype), reader):
                    differing[name] = [first, other]
    if differing:
        with Reader() as reader:  # damage has a message of its own
            reader.check([s for s in storages_of(chain(*differing.values())) if s.crc is not None])
        raise CheckpointError(
            f"The tensor-parallel ranks in {model.file.path.parent} hold different values of {some(differing)}, "
            "which they should share, so no single model equals the trained one. Restore any damaged file; if "
            "the ranks drifted apart in training, train with DeepSpeed 0.20 or later, which keeps them equal."
        )


def join_shards(parts: Sequence[Weights], model: ModelState, shape_of: ShapeOf | None, by_value: bool) -> Weights:
    """Whole tensors from each rank's shards. Without `shape_of`, an unrecorded cut gives the first rank's shard."""
    with blaming(model.file.path):
        info = as_mapping(model.root.get("universal_checkpoint_info"))
        entries = as_named(as_mapping(info.get("affine_map")).get("params"))
        maps = {_unescape(pattern): entry for pattern, entry in entries.items()}
        unsupported = set(map(_unescape, as_named(info.get("autotp_unsupported_parameter_patterns"))))
    if odd := next((name for part in parts for name in part.keys() ^ parts[0].keys()), None):
        raise CheckpointError(
            f"Only some tensor-parallel ranks in {model.file.path.parent} hold {odd}, which AutoTP never does. "
            "Megatron-DeepSpeed and other hand-made splits are not supported: use their own converter."
        )
    joined: Weights = {}
    replicas: dict[str, _Replicas] = {name: [] for name in parts[0]}
    for name, weight in parts[0].items():
        shards = [tensor for part in parts if (tensor := part[name].tensor) is not None]
        tensor = shards[0] if len(shards) == len(parts) else None
        if tensor is None or weight.tied_to:
            pass
        elif name in unsupported:
            raise CheckpointError(
                f"{model.file.path} marks {name} as cut in a way that cannot be undone. "
                "Gather the model in DeepSpeed with save_16bit_model instead."
            )
        elif name in maps:
            with blaming(model.file.path):
                try:
                    tensor = _by_map(maps[name], shards, replicas[name])
                except ValueError as error:
                    raise CheckpointError(
                        f"{model.file.path} records a cut of {name} that is not supported: {error}. "
                        "Convert it with DeepSpeed's ds_to_universal first."
                    ) from error
        elif shape_of and not (weight.role is Role.BUFFER and shape_of(name) is None):
            tensor = _by_shape(name, shards, shape_of, model, replicas[name])
        joined[name] = replace(weight, tensor=tensor)
    if by_value:
        _require_equal_replicas(replicas, joined, model)
    return {name: replace(w, tensor=joined[w.tied_to or name].tensor) for name, w in joined.items()}
