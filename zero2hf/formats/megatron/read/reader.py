"""From an iteration's folder to a checkpoint."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from zero2hf.core.checkpoint import Checkpoint, Role, Weight, main_dtype
from zero2hf.core.location import Location
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import damaged
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.folders import rank_folders
from zero2hf.formats.megatron.read.modelscope import read_modelscope
from zero2hf.formats.megatron.read.per_rank import read_per_rank
from zero2hf.formats.megatron.read.torch_dist import read_distributed
from zero2hf.formats.megatron.state import Copy, State


@dataclass(frozen=True)
class MegatronCheckpoint(Checkpoint):
    state: State = field(kw_only=True)


def _in_order(name: str) -> tuple[int, list[str]]:
    place = 0 if name.startswith("embedding.") else 1 if names.LAYER.fullmatch(name) else 2
    return place, [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _require_complete(state: State, where: Path) -> None:
    layers = names.layers_in(state.tensors)
    if not layers:
        found = next(iter(state.tensors), "no tensor")
        raise CheckpointError(
            f"{where} holds {found} and no decoder.layers, so it is not Megatron-core's GPTModel. "
            "Use the tools of the code that saved it."
        )
    if (expected := state.args.get("num_layers") or len(layers)) != len(layers) or max(layers) >= len(layers):
        raise damaged(where, f"it holds {len(layers)} of {expected} layers")


def settle(state: State, where: Path) -> None:
    """Check that no layer is missing, take a tied output for a copy, and put the tensors in the model's order."""
    _require_complete(state, where)
    tied = state.args.get("untie_embeddings_and_output_weights") is False
    if tied and names.OUTPUT in names.vocabulary_in(state.tensors):
        state.copies.append(Copy(names.OUTPUT, state.tensors[names.EMBEDDING], state.tensors.pop(names.OUTPUT)))
    state.tensors = {name: state.tensors[name] for name in sorted(state.tensors, key=_in_order)}


def read_megatron(location: Location, threads: int, config: str | None) -> MegatronCheckpoint:
    """Reads no weights, so `state.copies` are yet to be compared."""
    if location.trainer.name == "ModelScope":
        state = read_modelscope(location.tag, threads, config)
    else:
        read = read_per_rank if rank_folders(location.tag) else read_distributed
        state = read(location.tag, threads)
    settle(state, location.tag)
    roles = {name: Role.BUFFER if name.endswith(".expert_bias") else Role.TRAINED for name in state.tensors}
    return MegatronCheckpoint(
        location,
        {
            names.with_prefix(name, state.multimodal): Weight(tensor, roles[name], tensor.dtype)
            for name, tensor in state.tensors.items()
        },
        precision=main_dtype(t for name, t in state.tensors.items() if not name.startswith(names.VISION)),
        step=state.iteration,
        files=[file.file for file in state.files],
        state=state,
    )
