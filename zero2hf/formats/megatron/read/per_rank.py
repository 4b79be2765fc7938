"""Reads the `torch` format, where each rank's file holds its slices under its own numbering."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from zero2hf import limits
from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.pickles.records import as_mapping, as_named, scalar
from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.core.location import Location
from zero2hf.core.parallel import Layout
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import RESTORE, LimitExceeded, blaming, damaged, exists
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args, expert_tp_of, layout_of, read_arguments
from zero2hf.formats.megatron.checkpoint import (
    RANK_FILE,
    ExtraStates,
    MegatronCheckpoint,
    Passthrough,
    rank_folder,
    rank_folders,
    refuse_legacy_model,
)
from zero2hf.formats.megatron.read.slices import Placement, Slices
from zero2hf.text import some


class _Rank(NamedTuple):
    tp: int
    stage: int
    ep: int


@dataclass(frozen=True)
class _RankFiles:
    files: dict[_Rank, TorchFile]
    args: Args
    iteration: int | None
    layout: Layout
    expert_tp: int


def _model_chunks(file: TorchFile) -> list[dict[str, Any]]:
    """One state dict, or one for each virtual stage."""
    with blaming(file.path):
        root = as_mapping(file.root)
        virtual = sum(isinstance(key, str) and key[:5] == "model" and key[5:].isdigit() for key in root)
        return [as_named(root[key]) for key in [f"model{index}" for index in range(virtual)] or ["model"]]


def _missing(folder: Path, folders: list[str]) -> CheckpointError:
    listed = some((f"{name}/{RANK_FILE}" for name in folders), 6)
    return CheckpointError(f"{folder} lacks {listed}. If it is still being saved, try later. {RESTORE}")


def _iteration(file: TorchFile) -> object:
    with blaming(file.path):
        return scalar(as_mapping(file.root).get("iteration"))


def _rank_of(name: str, has_ep: bool) -> _Rank:
    tp, *rest = map(int, name.split("_")[2:])
    ep = rest.pop() if has_ep and rest else 0
    return _Rank(tp, rest[0] if rest else 0, ep)


def _sizes(first: TorchFile) -> tuple[Args, Layout, int]:
    with blaming(first.path):
        args = read_arguments(as_mapping(first.root).get("args"))
        if "tensor_model_parallel_size" not in args:
            raise CheckpointError(
                f"{first.path} has no training arguments, which alone tell how its tensors are cut. "
                "Load it in Megatron and save it again."
            )
        layout = layout_of(args)
        if math.prod(layout) > limits.RANKS:
            raise LimitExceeded("its number of ranks", limits.RANKS)
        expert_tp = expert_tp_of(args)
    if layout.tp % expert_tp:
        raise CheckpointError(
            f"{first.path} was saved at expert TP {expert_tp} and TP {layout.tp}, where ranks with different parts "
            "of an expert overwrite one file. Use a save in the torch_dist format."
        )
    return args, layout, expert_tp


def _open_ranks(folder: Path, threads: int) -> _RankFiles:
    folders, cache = rank_folders(folder), PickleCache()
    if empty := [name for name in folders if not exists(folder / name / RANK_FILE)]:
        raise _missing(folder, empty)
    opened = map_in_order(lambda name: read_torch_file(folder / name / RANK_FILE, cache), folders, threads)
    first = opened[0]
    refuse_legacy_model(folder, list(_model_chunks(first)[0]))
    args, layout, expert_tp = _sizes(first)
    files = {_rank_of(name, layout.ep > 1): file for name, file in zip(folders, opened, strict=True)}

    # Megatron's own PP converter leaves the old size in `args`, so a last stage that ends the model outranks them.
    last = max(files, key=lambda rank: rank.stage)
    ends = any(
        key.removeprefix(names.LANGUAGE).startswith("decoder.final_layernorm.")
        for key in _model_chunks(files[last])[-1]
    )
    layout = layout._replace(pp=last.stage + 1 if ends else max(last.stage + 1, layout.pp))
    possible = {
        rank_folder(layout, t, s, e) for t in range(layout.tp) for s in range(layout.pp) for e in range(layout.ep)
    }
    if strays := [name for name in folders if name not in possible]:
        raise CheckpointError(
            f"{folder} holds {some(strays)}, which is no rank at TP {layout.tp}, PP {layout.pp} and EP {layout.ep}. "
            "Two saves may be mixed there: move the other one's folders away."
        )
    needed = (
        rank_folder(layout, number % layout.tp, stage, number // expert_tp % layout.ep)
        for stage in range(layout.pp)
        for number in range(max(layout.tp, expert_tp * layout.ep))
    )
    if missing := sorted(set(needed) - set(folders)):
        raise _missing(folder, missing)
    iteration = _iteration(first)
    if other := next((file for file in opened if _iteration(file) != iteration), None):
        raise CheckpointError(
            f"{other.path} is of iteration {_iteration(other)}, but {first.path} of {iteration}. {RESTORE}"
        )
    return _RankFiles(files, args, iteration if isinstance(iteration, int) else None, layout, expert_tp)


def _layer_count(file: TorchFile, chunk: int) -> int:
    return len(names.layers_in(key.removeprefix(names.LANGUAGE) for key in _model_chunks(file)[chunk]))


def _layers_per_stage(ranks: _RankFiles) -> tuple[int, ...]:
    """Counting serves every way of splitting the layers."""
    leaders = {rank.stage: file for rank, file in sorted(ranks.files.items(), reverse=True)}
    chunks = len(_model_chunks(leaders[0]))
    for rank, file in ranks.files.items():
        if len(_model_chunks(file)) != chunks:
            raise damaged(file.path, f"it has another number of virtual stages than {leaders[0].path}")
        for ours, theirs in zip(_model_chunks(file), _model_chunks(leaders[rank.stage]), strict=True):
            if odd := sorted(key for key in ours.keys() ^ theirs.keys() if names.EXTRA_STATE not in key):
                raise CheckpointError(f"Only one of {file.path} and {leaders[rank.stage].path} has {odd[0]}. {RESTORE}")
    return tuple(_layer_count(leaders[stage], chunk) for chunk in range(chunks) for stage in range(ranks.layout.pp))


def read_per_rank(location: Location, threads: int) -> MegatronCheckpoint:
    ranks = _open_ranks(location.tag, threads)
    files = list(ranks.files.values())
    multimodal = any(key.startswith(names.LANGUAGE) for file in files for key in _model_chunks(file)[-1])
    layers_per_stage = _layers_per_stage(ranks)
    firsts = [0, *accumulate(layers_per_stage)]
    extra_states: ExtraStates = {}
    sizes: Counter[str] = Counter()
    with blaming(location.tag):
        slices = Slices(ranks.args, ranks.layout, ranks.expert_tp)
    for rank, file in sorted(ranks.files.items()):
        nbytes = 0
        with blaming(file.path):
            for chunk, values in enumerate(_model_chunks(file)):
                first_layer = firsts[chunk * ranks.layout.pp + rank.stage]
                placement = Placement(rank.tp, rank.tp % ranks.expert_tp, rank.ep, first_layer)
                tensors = {}
                for key, value in values.items():
                    name = names.without_prefix(key, multimodal)
                    if names.EXTRA_STATE in name:
                        by_rank = extra_states.setdefault(slices.global_name(name, placement), {})
                        by_rank[rank.tp, rank.ep] = Passthrough(value, file)
                    elif value is not None and (stored := file.tensor(value)).numel:
                        tensors[name], nbytes = stored, nbytes + stored.nbytes
                slices.add(tensors, placement)
            use = "other" if as_mapping(file.root).get("optimizer") is None else "optimizer"
        sizes.update({"weights": nbytes, use: max(0, file.file.size - nbytes)})
    with blaming(location.tag):
        return slices.checkpoint(
            location,
            format="torch",
            step=ranks.iteration,
            ranks=len(files),
            files=[file.file for file in files],
            open_all=lambda: files,
            sizes=sizes,
            multimodal=multimodal,
            layers_per_stage=layers_per_stage,
            common=Passthrough(files[0].root, files[0]),
            read_extra_states=lambda: extra_states,
        )
