"""Finds out by value which 16-bit tensor a master belongs to, where the files do not say."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence

from zero2hf.containers.pickles.records import as_list, as_mapping, is_mapping
from zero2hf.containers.torch_records import as_tensor, is_tensor
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import block_bytes
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read.states import ModelState
from zero2hf.tensors import BLOCK_ELEMENTS, DType, LazyTensor, Shape, Storage, Stored, cast, narrow, reshape

_SAMPLE = 256


def _digest(tensor: LazyTensor, dtype: DType, length: int, reader: Reader) -> Hashable:
    digest, stop = hashlib.sha256(), min(length, tensor.numel)
    for start in range(0, stop, BLOCK_ELEMENTS):
        digest.update(block_bytes(cast(tensor, dtype), start, min(start + BLOCK_ELEMENTS, stop), reader))
    return tensor.shape, dtype, digest.digest()


def rounds_to(master: LazyTensor, copy: LazyTensor) -> bool:
    with Reader(checksums=False) as reader:
        return _digest(master, copy.dtype, _SAMPLE, reader) == _digest(copy, copy.dtype, _SAMPLE, reader)


def _match(
    masters: Sequence[LazyTensor], copies: Mapping[str, LazyTensor], length: int, reader: Reader
) -> dict[str, LazyTensor]:
    """Pair each master with the one copy that it rounds to. A short sample settles nearly all."""
    groups: dict[Hashable, tuple[list[LazyTensor], list[str]]] = {}
    for name, copy in copies.items():
        groups.setdefault(_digest(copy, copy.dtype, length, reader), ([], []))[1].append(name)
    for master in masters:
        for dtype in {copy.dtype for copy in copies.values() if copy.shape == master.shape}:
            groups.get(_digest(master, dtype, length, reader), ([], []))[0].append(master)
    matched = {}
    for alike, names in groups.values():
        if len(alike) == len(names) == 1:
            matched[names[0]] = alike[0]
        elif alike and length < alike[0].numel:
            matched |= _match(alike, {name: copies[name] for name in names}, alike[0].numel, reader)
    return matched


def _cut_like(flat: LazyTensor, copies: Mapping[str, LazyTensor]) -> list[LazyTensor]:
    """A flat master has its parameters where the flat 16-bit storage of the same length has them."""
    flat = reshape(flat, (flat.numel,))
    views: dict[Storage, list[Stored]] = {}
    for copy in copies.values():
        if isinstance(copy, Stored) and copy.storage.nbytes == flat.numel * copy.dtype.itemsize:
            views.setdefault(copy.storage, []).append(copy)
    for group in views.values():
        parts = [reshape(narrow(flat, 0, view.offset, view.numel), view.shape) for view in group]
        if all(map(rounds_to, parts, group)):
            return parts
    return [flat]


def stage_0_masters(model: ModelState) -> tuple[list[LazyTensor], list[LazyTensor]]:
    """The masters in a model file: those that have their shapes, and flat groups."""
    optimizer = model.root.get("optimizer")
    with blaming(model.file.path):
        state = as_mapping(optimizer) if is_mapping(optimizer) else {}
        shaped = [value for group in as_list(state.get("fp32_groups")) for value in as_list(group)]
        flats = as_list(state.get("fp32_groups_flat"))
    return list(map(model.file.tensor, shaped)), list(map(model.file.tensor, flats))


def optimised_shapes(model: ModelState) -> set[Shape]:
    """The shapes that stage 0's optimizer keeps state for, if it keeps it by parameter."""
    shaped, flats = stage_0_masters(model)
    optimizer = model.root.get("optimizer")
    if shaped or flats or not is_mapping(optimizer):
        return {master.shape for master in shaped}
    with blaming(model.file.path):
        states = as_mapping(as_mapping(optimizer).get("state")).values()
        moments = [as_mapping(state).get("exp_avg") for state in states]
        return {as_tensor(moment).shape for moment in moments} if all(map(is_tensor, moments)) else set()


def name_stage_0_masters(model: ModelState, copies: Mapping[str, LazyTensor]) -> tuple[dict[str, LazyTensor], int]:
    """The masters that could be named, and how many could not. `copies` has one name for each tensor."""
    masters, flats = stage_0_masters(model)
    masters += [part for flat in flats for part in _cut_like(flat, copies)]
    floats = {name: copy for name, copy in copies.items() if copy.dtype.castable and copy.numel}
    with Reader(checksums=False) as reader:
        named = _match(masters, floats, _SAMPLE, reader) if masters else {}
    return named, sum(1 for master in masters if master.numel) - len(named)
