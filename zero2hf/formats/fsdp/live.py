"""What one process of a running FSDP2 job holds: the local parts of its `DTensor`s."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement

from zero2hf.containers.dcp import join_chunks
from zero2hf.errors import ModelError
from zero2hf.formats.fsdp.chunks import Shard
from zero2hf.formats.fsdp.sharded_tensors import boxes_of, held_runs
from zero2hf.models.running import LOCATION, LocalPart, RunningModule
from zero2hf.options import Options
from zero2hf.tensors import LazyTensor, Shape, Stored

Held = tuple[tuple[range, ...], ...]  # for each axis, the runs of indices


def _held(shape: Shape, placements: Sequence[Placement], mesh: DeviceMesh) -> Held:
    described = [
        (type(each).__name__, {key: getattr(each, key) for key in ("dim", "split_factor") if hasattr(each, key)})
        for each in placements
    ]
    return tuple(map(tuple, held_runs(shape, described, mesh.shape, mesh.get_coordinate() or mesh.shape)))


class RunningFsdp(RunningModule):
    """Any mesh and any sharding placements, so also HSDP, and FSDP over tensor parallelism."""

    @classmethod
    def detect(cls, model: Any) -> bool:
        if not isinstance(model, torch.nn.Module):
            return False
        return any(isinstance(each, (FSDPModule, DTensor)) for each in (*model.modules(), *model.parameters()))

    def __init__(self, model: Any, options: Options) -> None:
        self._held = cache(_held)
        super().__init__(model, options)

    def local_part(self, name: str, tensor: torch.Tensor) -> LocalPart:
        shape = tuple(tensor.shape)
        if not isinstance(tensor, DTensor):
            return LocalPart(shape, None, tensor)
        try:
            held = self._held(shape, tensor.placements, tensor.device_mesh)
        except ValueError as error:
            raise ModelError(f"{name} cannot be read: {error}. Redistribute it first.") from error
        with torch.no_grad():
            return LocalPart(shape, held, tensor.to_local())

    def joined(self, name: str, shape: Shape, parts: Mapping[Held, Stored]) -> LazyTensor:
        boxes = (box for held, part in parts.items() if part.numel for box in boxes_of(part, held))
        shards = [Shard(offsets, part.shape, part, LOCATION.tag) for offsets, part in boxes]
        return join_chunks(name, shape, shards, lambda shard: shard.tensor) if shards else next(iter(parts.values()))
