"""Finds and opens the files of the `torch` format, and works out which rank each belongs to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from zero2hf import limits
from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.pickles.records import as_mapping, as_named, scalar
from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.core.parallel import Layout
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import RESTORE, LimitExceeded, blaming, exists
from zero2hf.formats.megatron.arguments import Args, expert_tp_of, layout_of, read_arguments
from zero2hf.formats.megatron.folders import RANK_FILE, rank_folder, rank_folders
from zero2hf.formats.megatron.names import LANGUAGE
from zero2hf.formats.megatron.state import refuse_legacy_model
from zero2hf.text import some


class Rank(NamedTuple):
    tp: int
    stage: int
    ep: int


@dataclass(frozen=True)
class Ranks:
    files: dict[Rank, TorchFile]
    args: Args
    iteration: int | None
    layout: Layout
    expert_tp: int


def model_chunks(file: TorchFile) -> list[dict[str, Any]]:
    """One state dict, or one for each virtual stage."""
    with blaming(file.path):
        root = as_mapping(file.root)
        virtual = sum(isinstance(key, str) and key[:5] == "model" and key[5:].isdigit() for key in root)
        return [as_named(root[key]) for key in [f"model{index}" for index in range(virtual)] or ["model"]]


def _missing(folder: Path, names: list[str]) -> CheckpointError:
    listed = some((f"{name}/{RANK_FILE}" for name in names), 6)
    return CheckpointError(f"{folder} lacks {listed}. If it is still being saved, try later. {RESTORE}")


def _iteration(file: TorchFile) -> object:
    with blaming(file.path):
        return scalar(as_mapping(file.root).get("iteration"))


def _rank_of(name: str, has_ep: bool) -> Rank:
    tp, *rest = map(int, name.split("_")[2:])
    ep = rest.pop() if has_ep and rest else 0
    return Rank(tp, rest[0] if rest else 0, ep)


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


def open_ranks(folder: Path, threads: int) -> Ranks:
    names, cache = rank_folders(folder), PickleCache()
    if empty := [name for name in names if not exists(folder / name / RANK_FILE)]:
        raise _missing(folder, empty)
    opened = map_in_order(lambda name: read_torch_file(folder / name / RANK_FILE, cache), names, threads)
    first = opened[0]
    refuse_legacy_model(folder, list(model_chunks(first)[0]))
    args, layout, expert_tp = _sizes(first)
    files = {_rank_of(name, layout.ep > 1): file for name, file in zip(names, opened, strict=True)}

    # Megatron's own PP converter leaves the old size in `args`, so a last stage that ends the model outranks them.
    last = max(files, key=lambda rank: rank.stage)
    ends = any(
        key.removeprefix(LANGUAGE).startswith("decoder.final_layernorm.") for key in model_chunks(files[last])[-1]
    )
    layout = layout._replace(pp=last.stage + 1 if ends else max(last.stage + 1, layout.pp))
    possible = {
        rank_folder(layout, t, s, e) for t in range(layout.tp) for s in range(layout.pp) for e in range(layout.ep)
    }
    if strays := [name for name in names if name not in possible]:
        raise CheckpointError(
            f"{folder} holds {some(strays)}, which is no rank at TP {layout.tp}, PP {layout.pp} and EP {layout.ep}. "
            "Two saves may be mixed there: move the other one's folders away."
        )
    needed = (
        rank_folder(layout, number % layout.tp, stage, number // expert_tp % layout.ep)
        for stage in range(layout.pp)
        for number in range(max(layout.tp, expert_tp * layout.ep))
    )
    if missing := sorted(set(needed) - set(names)):
        raise _missing(folder, missing)
    iteration = _iteration(first)
    if other := next((file for file in opened if _iteration(file) != iteration), None):
        raise CheckpointError(
            f"{other.path} is of iteration {_iteration(other)}, but {first.path} of {iteration}. {RESTORE}"
        )
    return Ranks(files, args, iteration if isinstance(iteration, int) else None, layout, expert_tp)
