"""What one process of a running FSDP2 job holds: the local parts of its `DTensor`s."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from zero2hf.containers.dcp import join_chunks
from zero2hf.errors import ModelError
from zero2hf.formats.fsdp.chunks import Shard
from zero2hf.formats.fsdp.sharded_tensors import boxes_of, held_runs
from zero2hf.models.running import LOCATION, LocalPart, RunningModule
from zero2hf.tensors import LazyTensor, Shape, Stored

Held = tuple[tuple[range, ...], ...]  # for each axis, the runs of indices


class RunningFsdp(RunningModule):
    """Any mesh and any sharding placements, so also HSDP, and FSDP over tensor parallelism."""

    @classmethod
    def detect(cls, model: Any) -> bool:
        return isinstance(model, torch.nn.Module) and any(isinstance(t, DTensor) for t in model.state_dict().values())

    def local_part(self, name: str, tensor: torch.Tensor) -> LocalPart:
        shape = tuple(tensor.shape)
        if not isinstance(tensor, DTensor):
            return LocalPart(shape, None, tensor)
        mesh = tensor.device_mesh
        placements = [
            (type(each).__name__, {key: getattr(each, key) for key in ("dim", "split_factor") if hasattr(each, key)})
            for each in tensor.placements
        ]
        try:
            held = held_runs(shape, placements, mesh.shape, mesh.get_coordinate() or mesh.shape)
        except ValueError as error:
            raise ModelError(f"{name} cannot be read: {error}. Redistribute it first.") from error
        with torch.no_grad():
            return LocalPart(shape, tuple(map(tuple, held)), tensor.to_local())

    def joined(self, name: str, shape: Shape, parts: Mapping[Held, Stored]) -> LazyTensor:
        boxes = (box for held, part in parts.items() if part.numel for box in boxes_of(part, held))
        shards = [Shard(offsets, part.shape, part, LOCATION.tag) for offsets, part in boxes]
        return join_chunks(name, shape, shards, lambda shard: shard.tensor) if shards else next(iter(parts.values()))
