"""Reads the `torch_dist` format, whose tensors are global and lie in chunks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from zero2hf.containers import dcp
from zero2hf.containers.dcp import Chunk, Item, Metadata, join_chunks, read_items
from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.pickles.records import as_list, as_mapping
from zero2hf.containers.torch_file import TorchFile, persistent_ids, read_torch_file
from zero2hf.core.location import Location
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import RESTORE, blaming, damaged, exists, read_json, whole_file
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import as_namespace, as_saved, expert_tp_of, layout_of, read_arguments
from zero2hf.formats.megatron.checkpoint import (
    BACKENDS,
    COMMON,
    ExtraStates,
    MegatronCheckpoint,
    Passthrough,
    refuse_legacy_model,
)
from zero2hf.formats.megatron.experts import grouped_form
from zero2hf.formats.megatron.read.run_config import read_run_config
from zero2hf.formats.megatron.stages import stages_of
from zero2hf.tensors import LazyTensor, SourceFile, join, select
from zero2hf.text import some

_COMMON_ITEM = "common_state/shard_0_1"
_OPTIMIZER = re.compile(r"(chained_\d+\.)*optimizer\.")
_STACKED_LAYERS = re.compile(r"((?:vision_model\.)?decoder\.layers)\.(\D.*)")
_EXPERTS = re.compile(r"(.*\.experts)\.experts\.(?:(\d+)\.)?(.+)")


def _unwrapped(key: str) -> str:
    """NeMo saves the model as the attribute `module` of its wrappers."""
    return re.sub(r"^(module\.)+", "", key)


def _tp_of(contents: Metadata) -> int:
    """Each tensor-parallel rank saves one chunk of the embedding."""
    return next((len(entry.chunks) for key, entry in contents.tensors.items() if key.endswith(names.EMBEDDING)), 1)


def _require_files(folder: Path, files: Iterable[str]) -> None:
    if missing := sorted(name for name in files if not exists(folder / name)):
        raise CheckpointError(f"{folder} lacks {some(missing, 6)}. If it is still being saved, try later. {RESTORE}")


def _read_table(folder: Path) -> tuple[SourceFile, Metadata]:
    """`.metadata`, once every file that it names has been found whole."""
    if not exists(folder / BACKENDS):
        raise CheckpointError(
            f"{folder} lacks {BACKENDS}: it is unfinished, or in the torch_dcp or fsdp_dtensor format, which are not "
            "supported. Restore the file, or save with --ckpt-format torch_dist."
        )
    if (backend := read_json(folder / BACKENDS).get("sharded_backend")) != "torch_dist":
        raise CheckpointError(f"{folder} is in the format '{backend!s:.50}'. Save it with --ckpt-format torch_dist.")
    _require_files(folder, [dcp.NAME])
    file, contents = dcp.read_metadata(folder / dcp.NAME)
    ends: dict[str, int] = {}
    for _, item in contents.items:
        ends[item.file] = max(ends.get(item.file, 0), item.offset + item.nbytes)
    _require_files(folder, ends)
    for name, end in ends.items():
        if (size := whole_file(folder / name).nbytes) < end:
            raise damaged(folder / name, f"it has {size:,} of {end:,} bytes, so it was probably truncated")
    return file, contents


def _open_items(folder: Path, items: Iterable[tuple[str, Item]], threads: int) -> dict[Item, TorchFile]:
    by_file: dict[str, list[tuple[str, Item]]] = {}
    for key, item in items:
        by_file.setdefault(item.file, []).append((key, item))
    cache = PickleCache()
    found = map_in_order(lambda name: read_items(folder / name, by_file[name], cache), by_file, threads)
    return {item: file for part in found for item, file in part.items()}


def _chunk_tensor(key: str, dtype: str, items: dict[Item, TorchFile], chunk: Chunk) -> LazyTensor:
    file = items[chunk.item]
    tensor = file.tensor(file.root)
    if (tensor.shape, tensor.dtype.name) != (chunk.sizes, dtype):
        raise damaged(file.path, f"its chunk of {key} is not of the shape and dtype that {dcp.NAME} gives")
    return tensor


def _along_first_axis(tensor: LazyTensor) -> Iterator[tuple[int, LazyTensor]]:
    return ((index, select(tensor, index)) for index in range(tensor.shape[0]))


def _unstacked(key: str, tensor: LazyTensor) -> Iterator[tuple[str, LazyTensor]]:
    if stacked := _STACKED_LAYERS.fullmatch(key):
        for layer, part in _along_first_axis(tensor):
            yield from _unstacked(f"{stacked[1]}.{layer}.{stacked[2]}", part)
    elif experts := _EXPERTS.fullmatch(key):
        for number, part in [(int(experts[2]), tensor)] if experts[2] else _along_first_axis(tensor):
            yield names.of_expert(experts[1], number, experts[3]), part
    else:
        yield key, tensor


def _one_by_one(stacked: dict[str, LazyTensor]) -> tuple[dict[str, LazyTensor], set[str]]:
    """Each layer's and expert's own tensors, and the norms among them that were folded."""
    tensors: dict[str, LazyTensor] = {}
    folded = set()
    for key, tensor in stacked.items():
        for stored_name, part in _unstacked(key, tensor):
            if (name := names.unfolded(stored_name)) != stored_name:
                folded.add(name)
            if tensors.setdefault(name, part) is not part:
                raise ValueError(f"it holds {name} under two keys")
    return tensors, folded


def _with_halves_joined(tensors: dict[str, LazyTensor]) -> Iterator[tuple[str, LazyTensor]]:
    """`singleton_local_shards` keeps the gate and the up projection under two keys."""
    for key, tensor in tensors.items():
        if not re.search(r"linear_fc1\.(weight|bias)_[wv]$", key):
            yield key, tensor
            continue
        gate, up = tensors[f"{key[:-1]}w"], tensors[f"{key[:-1]}v"]
        if tensor is gate:
            yield key[:-2], join([gate, up])


def _read_extra_states(folder: Path, contents: Metadata, multimodal: bool, threads: int) -> ExtraStates:
    wanted = [(key, item) for key, item in contents.objects.items() if f"{names.EXTRA_STATE}/shard_" in key]
    items, found = _open_items(folder, wanted, threads), {}
    for key, item in wanted:
        with blaming(items[item].path):
            name, _, shard = names.without_prefix(_unwrapped(key), multimodal).partition("/shard_")
            index = [int(number) for number in shard.partition("_")[0].split(".")]
            if stacked := _STACKED_LAYERS.fullmatch(name):
                name = f"{stacked[1]}.{index.pop(0)}.{stacked[2]}"
            if experts := _EXPERTS.fullmatch(name):
                name = names.of_expert(experts[1], int(experts[2] or index.pop(0)), experts[3])
            found[name] = {(0, 0): Passthrough(as_list(items[item].root)[0], items[item])}
    return found


def _read_common(folder: Path, contents: Metadata) -> tuple[TorchFile, dict[str, object]]:
    if item := contents.objects.get(_COMMON_ITEM):
        file = _open_items(folder, [(_COMMON_ITEM, item)], 1)[item]
        with blaming(file.path):
            return file, as_mapping(as_list(file.root)[0])
    _require_files(folder, [COMMON])
    file = read_torch_file(folder / COMMON)
    with blaming(file.path):
        return file, as_mapping(file.root)


def read_torch_dist(location: Location, threads: int) -> MegatronCheckpoint:
    folder = location.tag
    table, contents = _read_table(folder)
    refuse_legacy_model(folder, list(contents.tensors))
    common_file, common = _read_common(folder, contents)
    with blaming(common_file.path):
        args = read_arguments(common.get("args"))
        if any(next(persistent_ids(value), None) for key, value in common.items() if re.fullmatch(r"model\d*", key)):
            raise CheckpointError(
                f"{common_file.path} holds tensors of the model that were saved unsharded, which is not supported. "
                "Save it with --ckpt-format torch."
            )
        iteration = common.get("iteration", common.get("global_step"))
        if not args and (
            args := read_run_config(folder, _tp_of(contents))
        ):  # a resharded copy records them as Megatron-LM does
            common = {"args": as_namespace(as_saved(args)), "checkpoint_version": 3.0, "iteration": iteration or 0}
        layout, expert_tp = layout_of(args), expert_tp_of(args)
    multimodal = any(_unwrapped(key).startswith(names.LANGUAGE) for key in contents.tensors)
    layer_spec = "local" if args.get("transformer_impl") == "local" else "te"

    weights = {
        key: entry
        for key, entry in contents.tensors.items()
        if not _OPTIMIZER.match(key) and not key.endswith(names.EXTRA_STATE) and 0 not in entry.shape
    }
    sizes: Counter[str] = Counter()
    for key, item in contents.items:
        sizes["weights" if key in weights else "optimizer" if _OPTIMIZER.match(key) else "other"] += item.nbytes
    items = _open_items(folder, ((key, item) for key, item in contents.items if key in weights), threads)
    with blaming(table.path):
        whole = {
            key: join_chunks(key, entry.shape, entry.chunks, partial(_chunk_tensor, key, entry.dtype, items))
            for key, entry in sorted(weights.items())
        }
        stacked = {
            names.without_prefix(_unwrapped(key), multimodal): tensor for key, tensor in _with_halves_joined(whole)
        }
        tensors, folded = _one_by_one(stacked)
    return MegatronCheckpoint.of_saved(
        location,
        args,
        tensors,
        format="torch_dist",
        step=iteration if isinstance(iteration, int) else None,
        layout=layout,
        ranks=len({item.file.rpartition("_")[0] for _, item in contents.items}),
        files=[table, common_file.file],
        open_all=lambda: [common_file, *_open_items(folder, contents.items, threads).values()],
        sizes=sizes,
        multimodal=multimodal,
        layer_spec=layer_spec,
        expert_tp=expert_tp,
        expert_form=grouped_form(args, layer_spec) if args.get("moe_grouped_gemm") else "sequential",
        layers_per_stage=stages_of(args, layout.pp),
        folded=folded,
        numbered_layers=any(map(names.LAYER.fullmatch, stacked)),
        common=Passthrough(common, common_file),
        read_extra_states=partial(_read_extra_states, folder, contents, multimodal, threads),
    )
