"""Reads the `torch` format, where each rank's file holds its slices under its own numbering."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from zero2hf.checkpoints.megatron import names
from zero2hf.checkpoints.megatron.arguments import Args
from zero2hf.checkpoints.megatron.names import Cut
from zero2hf.checkpoints.megatron.ranks import Ranks, model_chunks, open_ranks
from zero2hf.checkpoints.megatron.state import Copy, State
from zero2hf.containers.files import RESTORE, blaming, damaged
from zero2hf.containers.records import as_int, as_mapping
from zero2hf.containers.torch_file import TorchFile
from zero2hf.errors import CheckpointError
from zero2hf.tensors import LazyTensor, join, narrow, permute, reshape

_GROUPED = re.compile(r"(.*\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d+)")
_BLOCK = re.compile(r"(.*\.experts)\.weight([12])")


def _sequential(key: str, tensor: LazyTensor, args: Args, experts: int) -> Iterator[tuple[str, LazyTensor]]:
    """Grouped experts as sequential ones. `experts` is how many a rank has."""
    if grouped := _GROUPED.fullmatch(key):
        yield names.of_expert(grouped[1], int(grouped[3]), grouped[2]), tensor
    elif block := _BLOCK.fullmatch(key):
        # Whatever shape the block claims, its memory holds one (in, out) matrix after another.
        hidden = as_int(args["hidden_size"])
        width = tensor.numel // (experts * hidden)
        shape = (hidden, width) if block[2] == "1" else (width, hidden)
        matrices = reshape(tensor, (experts, *shape))
        for number in range(experts):
            matrix = permute(reshape(narrow(matrices, 0, number, 1), shape), 1, 0)
            yield names.of_expert(block[1], number, f"linear_fc{block[2]}.weight"), matrix
    else:
        yield names.unfolded(key), tensor


def _layer_count(file: TorchFile, chunk: int) -> int:
    return len({match[1] for key in model_chunks(file)[chunk] if (match := names.LAYER.fullmatch(key))})


def _first_layers(ranks: Ranks) -> dict[tuple[int, int], int]:
    """By virtual chunk and stage. Counting serves every way of splitting the layers."""
    leaders = {rank.stage: file for rank, file in sorted(ranks.files.items(), reverse=True)}
    chunks = len(model_chunks(leaders[0]))
    for rank, file in ranks.files.items():
        if len(model_chunks(file)) != chunks:
            raise damaged(file.path, f"it has another number of virtual stages than {leaders[0].path}")
        for ours, theirs in zip(model_chunks(file), model_chunks(leaders[rank.stage]), strict=True):
            if odd := sorted(key for key in ours.keys() ^ theirs.keys() if names.EXTRA_STATE not in key):
                raise CheckpointError(f"Only one of {file.path} and {leaders[rank.stage].path} has {odd[0]}. {RESTORE}")
    firsts, total = {}, 0
    for chunk in range(chunks):
        for stage in range(ranks.layout.pp):
            firsts[chunk, stage] = total
            total += _layer_count(leaders[stage], chunk)
    return firsts


def _global_name(name: str, first_layer: int, ep_rank: int, experts: int) -> str:
    if layer := names.LAYER.fullmatch(name):
        name = names.in_layer(first_layer + int(layer[1]), layer[2])
    if expert := names.EXPERT.fullmatch(name):
        if int(expert[2]) >= experts:
            raise ValueError(f"it holds {name}, but its arguments give each rank {experts} experts")
        name = names.of_expert(expert[1], ep_rank * experts + int(expert[2]), expert[3])
    return name


def _is_whole_latent(name: str, part: LazyTensor, args: Args) -> bool:
    rows = args["q_lora_rank"] if "linear_q_" in name else args["kv_lora_rank"] + args["qk_pos_emb_head_dim"]
    return bool(part.shape[0] == rows)


def _joined(name: str, parts: list[LazyTensor], state: State) -> LazyTensor:
    cut, first = names.cut_of(name), parts[0]
    if len(parts) == 1:
        return first
    if any((part.shape, part.dtype) != (first.shape, first.dtype) for part in parts):
        raise ValueError(f"its ranks hold {name} in different shapes or dtypes")
    if cut is None:
        raise CheckpointError(
            f"No table says how {name} is cut over tensor-parallel ranks. Use a save in the torch_dist format."
        )
    if cut is Cut.COPIED or (cut is Cut.LATENT and _is_whole_latent(name, first, state.args)):
        state.copies += [Copy(name, first, other) for other in parts[1:]]
        return first
    if cut is Cut.FC1 and is_gated(state.args):
        half = first.shape[0] // 2
        return join([narrow(part, 0, start, half) for start in (0, half) for part in parts])
    return join(parts, 1 if cut is Cut.COLUMNS else 0)


def is_gated(args: Args) -> bool:
    return any(args.get(name) for name in ("swiglu", "geglu", "quick_geglu", "gated_linear_unit"))


def _require_right_gating(state: State, folder: Path) -> None:
    """A wrong idea of the gating would join fc1 in the right shape and the wrong order."""
    for name, fc1 in state.tensors.items():
        fc2 = state.tensors.get(name.replace("linear_fc1.weight", "linear_fc2.weight"), fc1)
        if fc2 is not fc1 and fc1.shape[0] != fc2.shape[-1] * (2 if is_gated(state.args) else 1):
            raise damaged(folder, f"the shape of {name} contradicts what its arguments say about a gated MLP")


def read_per_rank(folder: Path, threads: int) -> State:
    ranks = open_ranks(folder, threads)
    state = State("torch", ranks.args, ranks.iteration, ranks.layout, len(ranks.files), list(ranks.files.values()))
    firsts = _first_layers(ranks)
    slices: dict[str, dict[int, LazyTensor]] = {}
    folds = False
    for rank, file in sorted(ranks.files.items()):
        nbytes = 0
        with blaming(file.path):
            experts = as_int(ranks.args.get("num_experts") or 0) // ranks.layout.ep
            for chunk, values in enumerate(model_chunks(file)):
                for key, value in values.items():
                    if value is None or names.EXTRA_STATE in key or not (stored := file.tensor(value)).numel:
                        continue
                    nbytes, folds = nbytes + stored.nbytes, folds or ".layer_norm_" in key
                    for local, tensor in _sequential(key, stored, ranks.args, experts):
                        name = _global_name(local, firsts[chunk, rank.stage], rank.ep, experts)
                        index = rank.tp % ranks.expert_tp if names.EXPERT.fullmatch(name) else rank.tp
                        if (used := slices.setdefault(name, {}).setdefault(index, tensor)) is not tensor:
                            state.copies.append(Copy(name, used, tensor))
            use = "other" if as_mapping(file.root).get("optimizer") is None else "optimizer"
        state.sizes.update({"weights": nbytes, use: max(0, file.file.size - nbytes)})
    with blaming(folder):
        state.tensors = {name: _joined(name, [p[i] for i in sorted(p)], state) for name, p in slices.items()}
        _require_right_gating(state, folder)
    state.layer_spec = "te" if folds else "local"
    return state
