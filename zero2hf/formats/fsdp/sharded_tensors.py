"""Where the local part of a `DTensor` or `ShardedTensor` lies. The fields of their pickles are private to torch."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from zero2hf import limits
from zero2hf.containers.pickles.records import Global, Instance, as_attributes, as_int, as_list, as_mapping
from zero2hf.containers.torch_file import TorchFile
from zero2hf.containers.torch_records import as_shape, as_tensor
from zero2hf.filesystems.files import LimitExceeded
from zero2hf.formats.fsdp.chunks import Shard
from zero2hf.tensors import DType, LazyTensor, Shape, narrow
from zero2hf.tensors.dtypes import BY_NAME

Runs = list[range]  # the indices along one axis that a rank holds, in its order
Placement = tuple[str, Mapping[str, Any]]  # its class's name, and its fields
_MOST_RUNS = 256


class LocalPart(NamedTuple):
    """What one rank holds of a tensor."""

    shape: Shape  # of the whole
    dtype: DType
    shards: list[Shard]
    ranks: int = 1  # how many share the tensor


class _Cut(NamedTuple):
    """A placement that shards: this rank has `piece` of `pieces`, from each of `split_factor` parts."""

    axis: int
    pieces: int
    piece: int
    split_factor: int


def _fields(value: Any) -> dict[Any, Any]:
    """The attributes of an object, whether they are in its `__dict__` or in slots."""
    state = value.states[-1] if isinstance(value, Instance) and value.states else value
    return {**as_mapping(state[0]), **as_mapping(state[1])} if isinstance(state, tuple) else as_mapping(state)


def _product(sizes: Any) -> int:
    return math.prod(as_shape(sizes)) if isinstance(sizes, (tuple, list)) else as_int(sizes)


def _mesh_shape(mesh: dict[Any, Any]) -> Shape:
    if "_layout" not in mesh:  # before torch 2.9
        return as_tensor(mesh["mesh"]).shape
    layout = _fields(mesh["_layout"])
    if "axes" in layout:
        return as_shape([_product(_fields(axis)["shape"]) for axis in as_list(layout["axes"])[: limits.AXES + 1]])
    sizes = layout["shape"] if isinstance(layout["shape"], tuple) else [layout["shape"]]
    return as_shape(list(map(_product, sizes[: limits.AXES + 1])))


def _cuts(placements: Sequence[Placement], mesh: Shape, coordinate: Sequence[int], axes: int) -> list[_Cut]:
    """The cuts in the order in which they were made."""
    cuts = []
    for (kind, fields), count, index in zip(placements, mesh, coordinate, strict=True):
        if kind not in ("Shard", "_StridedShard", "Replicate"):
            raise ValueError(f"a tensor has the placement {kind}, which is not supported")
        if index >= count:
            raise ValueError("a rank lies outside its mesh")
        if kind != "Replicate":
            cuts.append(_Cut(range(axes)[fields["dim"]], count, index, as_int(fields.get("split_factor", 1))))
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        # A stride that stands for the later cuts of the same axis says that those came first, as TP does under FSDP.
        if 1 < cut.split_factor == math.prod(later.pieces for later in ordered if later.axis == cut.axis):
            ordered.append(cut._replace(split_factor=1))
        else:
            ordered.insert(0, cut)
    return ordered


def _piece(runs: Runs, count: int, index: int) -> Runs:
    """Piece `index` of `torch.chunk`, where the last pieces may be shorter or empty."""
    length = -(-sum(map(len, runs)) // count)
    start, piece = index * length, []
    for run in runs:
        piece.append(run[max(start, 0) : max(start + length, 0)])
        start -= len(run)
    return list(filter(None, piece))


def held_runs(shape: Shape, placements: Sequence[Placement], mesh: Shape, coordinate: Sequence[int]) -> list[Runs]:
    """For each axis of a `DTensor`, what the rank at `coordinate` holds."""
    held = [[range(size)] for size in shape]
    cuts = _cuts(placements, mesh, coordinate, len(shape))
    if math.prod(cut.split_factor for cut in cuts) > _MOST_RUNS:
        raise LimitExceeded("the number of a shard's strides", _MOST_RUNS)
    for axis, count, index, split_factor in cuts:
        parts = (_piece(held[axis], split_factor, part) for part in range(split_factor))
        held[axis] = [run for part in parts for run in _piece(part, count, index)]
    return held


def boxes_of(local: LazyTensor, held: Sequence[Sequence[range]]) -> list[tuple[Shape, LazyTensor]]:
    """A local tensor's boxes, each with its offsets in the whole."""
    if local.shape != tuple(sum(map(len, runs)) for runs in held):
        raise ValueError("a local tensor does not have the shape that its placements give")
    boxes = []
    for box in product(*(list(enumerate(runs)) for runs in held)):
        part = local
        for axis, (number, run) in enumerate(box):
            if len(held[axis]) > 1:
                part = narrow(part, axis, sum(map(len, held[axis][:number])), len(run))
        boxes.append((tuple(run.start for _, run in box), part))
    return boxes


def _of_dtensor(file: TorchFile, state: Any, shape: Shape) -> tuple[list[tuple[Shape, LazyTensor]], int]:
    fields = _fields(state)
    local, spec = file.tensor(fields["_local_tensor"]), _fields(fields["_spec"])
    mesh = _fields(spec["mesh"])
    mesh_shape, coordinate = _mesh_shape(mesh), mesh["_coordinate_on_dim"]
    if coordinate is None or not local.numel:
        return [], math.prod(mesh_shape)
    kinds = [(each.kind.rpartition(".")[2], each) for each in as_list(spec["placements"])]
    placements = [(kind, _fields(each) if kind.endswith("Shard") else {}) for kind, each in kinds]
    held = held_runs(shape, placements, mesh_shape, list(map(as_int, as_list(coordinate))))
    return boxes_of(local, held), math.prod(mesh_shape)


def _of_sharded_tensor(file: TorchFile, state: Any) -> tuple[list[tuple[Shape, LazyTensor]], int]:
    local_shards, _, group, *_ = state
    boxes = []
    for shard in map(_fields, as_list(local_shards)):
        tensor, place = file.tensor(shard["tensor"]), _fields(shard["metadata"])
        if tensor.shape != as_shape(place["shard_sizes"]):
            raise ValueError("a local shard does not have the shape that its metadata gives")
        boxes.append((tuple(map(as_int, as_list(place["shard_offsets"]))), tensor))
    return boxes, as_int(as_attributes(group)["local_world_size"])


def _wrapper_class(value: Instance) -> str | None:
    is_subclass = value.kind.startswith("torch._tensor._rebuild_from_type") and isinstance(value.arguments[1], Global)
    return value.arguments[1].name if is_subclass else None


def local_part(file: TorchFile, value: Instance) -> LocalPart:
    """What a rank's file holds of any kind of tensor. A plain one is whole."""
    if (kind := _wrapper_class(value)) not in ("DTensor", "ShardedTensor"):
        tensor = file.tensor(value)
        return LocalPart(tensor.shape, tensor.dtype, [Shard((0,) * len(tensor.shape), tensor.shape, tensor, file.path)])
    _, _, (_, dtype, size, *_), state = value.arguments
    shape = as_shape(size)
    boxes, ranks = _of_dtensor(file, state, shape) if kind == "DTensor" else _of_sharded_tensor(file, state)
    if any(len(offsets) != len(shape) or len(tensor.shape) != len(shape) for offsets, tensor in boxes):
        raise ValueError("a shard has another number of axes than its tensor")
    shards = [Shard(offsets, tensor.shape, tensor, file.path) for offsets, tensor in boxes]
    return LocalPart(shape, BY_NAME[dtype.name], shards, ranks)
