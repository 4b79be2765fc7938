"""The processes of a running job, read as if each one's memory were a rank's file, and the checks on them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from zlib_ng import zlib_ng

from zero2hf.core.location import NO_TRAINER, Location
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.filesystems.files import MALFORMED
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint
from zero2hf.formats.megatron.live.running import ModelChunk, RunningModel
from zero2hf.formats.megatron.read.slices import Slices
from zero2hf.tensors import DType, Shape, SourceFile, Storage, Stored, lazy

_LOCATION = Location(Path("the running model"), NO_TRAINER, None)
_DIFFER = "Check that the optimizer step and its parameter gather have finished, or pass check_replicas=False."


@dataclass(frozen=True)
class Replicas:
    """Processes that hold the same, and what that is."""

    processes: Sequence[int]
    chunks: Sequence[ModelChunk]

    @cached_property
    def state_dicts(self) -> list[dict[str, Stored]]:
        """One for each chunk, whose storages stand for the memory of the first process."""
        memory = SourceFile(Path(f"process {self.processes[0]}"), 0, 0, 0)

        def stored(key: str, dtype: DType, shape: Shape) -> Stored:
            return Stored(Storage(memory, key, 0, math.prod(shape) * dtype.itemsize), dtype, shape)

        return [{key: stored(key, *described) for key, described in chunk.tensors.items()} for chunk in self.chunks]

    @property
    def storages(self) -> list[Storage]:
        return [tensor.storage for state_dict in self.state_dicts for tensor in state_dict.values()]


def read_processes(model: RunningModel, everyone: Sequence[Replicas], own: int, args: Args) -> MegatronCheckpoint:
    """Where several hold a slice, that of `everyone[own]` is used, or else of the next after it."""
    try:
        slices = Slices(args, model.layout, model.expert_tp)
        for replicas in (*everyone[own:], *everyone[:own]):
            for chunk, state_dict in zip(replicas.chunks, replicas.state_dicts, strict=True):
                slices.add(state_dict, chunk.placement)
        return slices.checkpoint(_LOCATION, format="live", ranks=len(everyone))
    except (*MALFORMED, CheckpointError) as error:
        raise ModelError(
            f"The processes' parts do not make one model: {str(error).partition('. ')[0]}. "
            "Pass every virtual stage of the same model in every process."
        ) from error


def require_finite(name: str, flat: torch.Tensor, dtype: DType | None) -> None:
    if not flat.is_floating_point():
        return
    extremes = torch.stack(torch.aminmax(flat))
    if not extremes.isfinite().all():
        fault = "holds NaN or infinity: training may have diverged. Go back to an earlier step"
    elif dtype and not extremes.to(dtype.as_torch).isfinite().all():
        fault = f"holds {float(extremes.abs().max()):.6g}, which overflows {dtype}. Use a wider dtype"
    else:
        return
    raise CheckpointError(f"{name} {fault}, or pass allow_nonfinite=True.")


def checksum(flat: torch.Tensor) -> int:
    crc = 0
    for block in torch.split(flat, lazy.BLOCK_ELEMENTS):
        crc = zlib_ng.crc32(block.cpu().view(torch.uint8).numpy().data, crc)
    return crc


class ReplicaCheck:
    """Data-parallel replicas, what tensor and expert ranks each have whole, and a tied output must all be equal."""

    def __init__(self, checkpoint: MegatronCheckpoint, everyone: Sequence[Replicas]) -> None:
        self._sets = [(replicas, replicas.storages) for replicas in everyone]
        self._pairs: list[tuple[str, Storage, Storage]] = []
        for name, used, other in checkpoint.copies:
            if (used.shape, used.dtype) != (other.shape, other.dtype):
                raise CheckpointError(f"{name} has different shapes or dtypes in different processes. Use one model.")
            self._pairs += [(name, *pair) for pair in zip(storages_of([used]), storages_of([other]), strict=True)]
        self.needed = {storage for _, *pair in self._pairs for storage in pair}
        self.needed.update(s for replicas, storages in self._sets if len(replicas.processes) > 1 for s in storages)

    def _differences(self, by_process: Sequence[Sequence[int | None]]) -> Iterable[tuple[str, object, object]]:
        crcs: dict[Storage, int | None] = {}
        for replicas, storages in self._sets:
            first, *others = replicas.processes
            crcs.update(zip(storages, by_process[first], strict=True))
            for process in others:
                odd = (s for s, crc in zip(storages, by_process[process], strict=True) if crc != crcs[s])
                yield from ((storage.name, storage.file.path, f"process {process}") for storage in odd)
        yield from ((name, a.file.path, b.file.path) for name, a, b in self._pairs if crcs[a] != crcs[b])

    def require_equal(self, by_process: Sequence[Sequence[int | None]]) -> None:
        """`by_process` has the checksum of each of a process's tensors that is `needed`."""
        for name, one, other in self._differences(by_process):
            raise CheckpointError(f"{name} differs between {one} and {other}. {_DIFFER}")
