"""The processes of a running job, read as if each position's memory were a rank's file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from zero2hf.errors import CheckpointError, ModelError
from zero2hf.filesystems.files import MALFORMED
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.live.running import Chunk, RunningModel
from zero2hf.formats.megatron.read.reader import settle
from zero2hf.formats.megatron.read.slices import Slices
from zero2hf.formats.megatron.state import State
from zero2hf.tensors import SourceFile, Storage, Stored

WHERE = Path("the running model")


@dataclass(frozen=True)
class Replicas:
    """Processes that hold the same, and what that is."""

    processes: Sequence[int]
    chunks: Sequence[Chunk]


@dataclass(frozen=True)
class Job:
    state: State
    storages: list[list[Storage]]  # for each set of replicas, in the order of its tensors


def _in_memory(replicas: Replicas) -> list[dict[str, Stored]]:
    memory = SourceFile(Path(f"process {replicas.processes[0]}"), 0, 0, 0)
    return [
        {
            key: Stored(Storage(memory, key, 0, math.prod(shape) * dtype.itemsize), dtype, shape)
            for key, (dtype, shape) in chunk.tensors.items()
        }
        for chunk in replicas.chunks
    ]


def read_job(model: RunningModel, everyone: Sequence[Replicas], own: int) -> Job:
    """Where several hold a slice, that of `everyone[own]` is used, or else of the next after it."""
    state = State("live", model.args, None, model.layout, len(everyone), expert_tp=model.expert_tp)
    stored = [_in_memory(replicas) for replicas in everyone]
    try:
        slices = Slices(state)
        for index in (*range(own, len(everyone)), *range(own)):
            for chunk, tensors in zip(everyone[index].chunks, stored[index], strict=True):
                slices.add(tensors, chunk.place)
        slices.finish()
        if (layers := len(names.layers_in(state.tensors))) != state.args["num_layers"]:
            raise ValueError(f"it has {layers} of {state.args['num_layers']} layers")
        settle(state, WHERE)
    except (*MALFORMED, CheckpointError) as error:
        raise ModelError(
            f"The processes' parts do not make one model: {str(error).partition('. ')[0]}. "
            "Pass every virtual stage of the same model in every process."
        ) from error
    return Job(state, [[tensor.storage for tensors in chunks for tensor in tensors.values()] for chunks in stored])
