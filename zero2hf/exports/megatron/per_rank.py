"""Lays out the `torch` format: one file for each rank."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import Any

from zero2hf.checkpoints.megatron import names
from zero2hf.checkpoints.megatron.folders import RANK_FILE
from zero2hf.checkpoints.megatron.names import Cut
from zero2hf.checkpoints.megatron.per_rank import is_gated
from zero2hf.containers.layout import FileLayout
from zero2hf.containers.torch_records import describe_tensor
from zero2hf.containers.torch_writer import zip_layout
from zero2hf.errors import ModelError
from zero2hf.exports.megatron.target import Target, stateful_modules
from zero2hf.tensors import LazyTensor, join, narrow


def _slice(name: str, tensor: LazyTensor, rank: int, target: Target) -> LazyTensor:
    cut, tp = names.cut_of(name), target.layout.tp
    if tp == 1 or cut is Cut.COPIED or (cut is Cut.LATENT and target.layer_spec == "te"):
        return tensor
    axis, halves = int(cut is Cut.COLUMNS), 2 if cut is Cut.FC1 and is_gated(target.args) else 1
    if cut is None or tensor.shape[axis] % (tp * halves):
        raise ModelError(f"No table says how to cut {name} over {tp} ranks. Use --format torch_dist.")
    length = tensor.shape[axis] // (tp * halves)
    return join([narrow(tensor, axis, (half * tp + rank) * length, length) for half in range(halves)], axis)


def _held_by(stage: int, ep_rank: int, target: Target) -> Iterator[tuple[str, str]]:
    """A rank's own name for each tensor that it has a part of, and the tensor's name in the whole model."""
    layers = target.args["num_layers"] // target.layout.pp
    experts = (target.args["num_experts"] or 0) // target.layout.ep
    last = target.layout.pp - 1
    for name in target.tensors:
        local = names.folded(name, target.tensors) if target.layer_spec == "te" else name
        if expert := names.EXPERT.fullmatch(local):
            if int(expert[2]) // experts != ep_rank:
                continue
            local = names.of_expert(expert[1], int(expert[2]) % experts, expert[3])
        if layer := names.LAYER.fullmatch(local):
            if int(layer[1]) // layers == stage:
                yield names.in_layer(int(layer[1]) % layers, layer[2]), name
        elif stage == (0 if name.startswith("embedding.") else last):
            yield local, name
    if 0 < stage == last and names.OUTPUT not in target.tensors:
        yield names.OUTPUT, names.EMBEDDING


def per_rank_files(target: Target) -> dict[str, FileLayout]:
    layout, files = target.layout, {}
    for stage, ep_rank in product(range(layout.pp), range(layout.ep)):
        held = dict(_held_by(stage, ep_rank, target))
        modules = [*stateful_modules(list(held), target.layer_spec), *["output_layer"] * (stage == layout.pp - 1)]
        for tp_rank in range(layout.tp):
            model: dict[str, Any] = dict.fromkeys(module + names.EXTRA_STATE for module in modules)
            storages = {}
            for number, (local, name) in enumerate(held.items()):
                tensor = _slice(name, target.tensors[name], tp_rank, target)
                model[local] = describe_tensor(str(number), tensor.dtype, tensor.shape)
                storages[str(number)] = name, tensor
            root = target.common | {"model": model}
            files[f"{layout.folder(tp_rank, stage, ep_rank)}/{RANK_FILE}"] = zip_layout("archive", root, storages)
    return files
