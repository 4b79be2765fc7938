"""Names the masters of stage 0, which are saved without names, by their values and their order."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from zero2hf.containers.pickles.records import as_list, as_mapping, is_mapping
from zero2hf.containers.torch_file import TorchFile
from zero2hf.containers.torch_records import as_tensor, is_tensor
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import block_bytes
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming
from zero2hf.tensors import BLOCK_ELEMENTS, DType, LazyTensor, Shape, Storage, Stored, cast, narrow, reshape

_SAMPLE = 256

_Candidates = dict[LazyTensor, list[str]]  # for each master, the names that it may have


def _digest(tensor: LazyTensor, dtype: DType, length: int, reader: Reader) -> Hashable:
    digest, stop = hashlib.sha256(), min(length, tensor.numel)
    for start in range(0, stop, BLOCK_ELEMENTS):
        digest.update(block_bytes(cast(tensor, dtype), start, min(start + BLOCK_ELEMENTS, stop), reader))
    return tensor.shape, dtype, digest.digest()


def rounds_to(master: LazyTensor, copy: LazyTensor, length: int = _SAMPLE) -> bool:
    """Whether the first `length` elements of `master` round to those of `copy`."""
    with Reader(checksums=False) as reader:
        return _digest(master, copy.dtype, length, reader) == _digest(copy, copy.dtype, length, reader)


def _by_value(
    masters: Sequence[LazyTensor], copies: Mapping[str, LazyTensor], length: int, reader: Reader
) -> _Candidates:
    """The copies that each master rounds to. A short sample settles nearly all."""
    by_digest: dict[Hashable, tuple[list[LazyTensor], list[str]]] = {}
    for name, copy in copies.items():
        by_digest.setdefault(_digest(copy, copy.dtype, length, reader), ([], []))[1].append(name)
    for master in masters:
        for dtype in {copy.dtype for copy in copies.values() if copy.shape == master.shape}:
            by_digest.get(_digest(master, dtype, length, reader), ([], []))[0].append(master)
    candidates: _Candidates = {}
    for alike, names in by_digest.values():
        if alike and len(alike) + len(names) > 2 and length < alike[0].numel:
            candidates |= _by_value(alike, {name: copies[name] for name in names}, alike[0].numel, reader)
        else:
            candidates |= dict.fromkeys(alike, names)
    return candidates


def _by_order(groups: Sequence[Sequence[LazyTensor]], candidates: _Candidates, order: Sequence[str]) -> _Candidates:
    """The candidates that remain if each group lists its parameters in the model's `order`.

    Optimizers are nearly always built so. If any group was not, order tells nothing.
    """
    position = {name: index for index, name in enumerate(order)}
    left = {
        master: [position[name] for name in names]
        for master, names in candidates.items()
        if all(name in position for name in names)
    }
    before = None
    while left != before:
        before = dict(left)
        taken = {options[0] for options in left.values() if len(options) == 1}
        left |= {master: sorted(set(options) - taken) for master, options in left.items() if len(options) > 1}
        for group in groups:
            for first, second in pairwise(master for master in group if master in left):
                left[second] = [index for index in left[second] if index > min(left[first], default=index)]
                left[first] = [index for index in left[first] if index < max(left[second], default=index)]
        if not all(left.values()):
            return candidates
    return candidates | {master: [order[index] for index in options] for master, options in left.items()}


def _split_flat(flat: LazyTensor, copies: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """A flat master has its parameters where the flat 16-bit storage of the same length has them."""
    flat = reshape(flat, (flat.numel,))
    by_storage: dict[Storage, dict[str, LazyTensor]] = {}
    for name, copy in copies.items():
        if isinstance(copy, Stored) and copy.storage.nbytes == flat.numel * copy.dtype.itemsize:
            master = reshape(narrow(flat, 0, copy.offset, copy.numel), copy.shape)
            by_storage.setdefault(copy.storage, {})[name] = master
    fitting = [
        masters for masters in by_storage.values() if all(rounds_to(masters[name], copies[name]) for name in masters)
    ]
    return fitting[0] if len(fitting) == 1 else {}


def _optimizer_state(file: TorchFile) -> dict[Any, Any]:
    with blaming(file.path):
        optimizer = as_mapping(file.root).get("optimizer")
    return as_mapping(optimizer) if is_mapping(optimizer) else {}


def _read_masters(file: TorchFile) -> tuple[list[list[LazyTensor]], list[LazyTensor]]:
    """The groups of masters that have their shapes, and the groups that are one flat tensor."""
    state = _optimizer_state(file)
    with blaming(file.path):
        groups = [list(map(file.tensor, as_list(group))) for group in as_list(state.get("fp32_groups"))]
        return groups, list(map(file.tensor, as_list(state.get("fp32_groups_flat"))))


def optimized_shapes(file: TorchFile) -> set[Shape]:
    """The shapes that the optimizer keeps state for, if it keeps it by parameter."""
    groups, flats = _read_masters(file)
    if groups or flats:
        return {master.shape for group in groups for master in group}
    with blaming(file.path):
        states = as_mapping(_optimizer_state(file).get("state")).values()
        moments = [as_mapping(state).get("exp_avg") for state in states]
        return {as_tensor(moment).shape for moment in moments} if all(map(is_tensor, moments)) else set()


def name_masters(
    file: TorchFile, copies: Mapping[str, LazyTensor], experts: Collection[str] = ()
) -> tuple[dict[str, LazyTensor], int]:
    """The masters in `file` that could be named, and how many could not.

    `copies` has one name for each tensor, in the model's order except for `experts`.
    """
    groups, flats = _read_masters(file)
    copies = {name: copy for name, copy in copies.items() if copy.dtype.castable and copy.numel}
    splits = [_split_flat(flat, copies) for flat in flats if flat.numel]
    named = {name: master for split in splits for name, master in split.items()}
    masters = [master for group in groups for master in group if master.numel]
    with Reader(checksums=False) as reader:
        by_value = _by_value(masters, copies, _SAMPLE, reader) if masters else {}
    unmatched = splits.count({}) + len(masters) - len(by_value)
    if unmatched and any(storage.crc is None for storage in file.storages.values()):
        raise CheckpointError(
            f"Some masters in {file.path} round to no tensor of the 16-bit copy, and there are no CRCs to tell "
            "which is damaged. Restore the file, or trust the copy with --weights module."
        )
    candidates = _by_order(groups, by_value, [name for name in copies if name not in experts])
    claims = Counter(name for names in candidates.values() for name in names)
    rivals = Counter(name for names in by_value.values() for name in names)
    unnamed = unmatched
    for master, names in candidates.items():
        if experts and names[0] not in experts and len(master.shape) > 1 and rivals[names[0]] == 1:
            named |= dict.fromkeys(by_value[master], master)  # with experts, DeepSpeed saves tied names apart
        elif len(names) == claims[names[0]] == 1:
            named[names[0]] = master
        elif not rounds_to(copies[names[0]], master, master.numel):  # it holds more than the copy does
            unnamed += 1
    return named, unnamed
