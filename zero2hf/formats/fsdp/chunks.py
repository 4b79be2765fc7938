"""Puts tensors together from the boxes that ranks hold, and compares the boxes that several hold."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from zero2hf.containers.dcp import join_chunks
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.compare import same_values
from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError
from zero2hf.tensors import Constant, DType, LazyTensor, Shape, SourceFile, Stored

# Each rank keeps its own, and torch saves the first rank's.
_UNSYNCHRONISED = (".running_mean", ".running_var", ".num_batches_tracked")


class Format(Enum):
    DISTCP = "FSDP distributed checkpoint"
    SAFETENSORS = "FSDP safetensors shards"
    RANK_FILES = "FSDP rank files"
    FULL = "full state dict"


class Shard(NamedTuple):
    """A box of a tensor, and the file that holds it."""

    offsets: Shape
    sizes: Shape
    tensor: LazyTensor
    path: Path


class Replica(NamedTuple):
    """Two files' copies of one box."""

    name: str
    first: Shard
    other: Shard


@dataclass
class Contents:
    """What a reader found in the files of one save."""

    format: Format
    ranks: int
    files: list[SourceFile]
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # without the state of the optimizer and its like
    owners: dict[str, str] = field(default_factory=dict)  # for a nested key, the prefix of the dictionary that held it
    replicas: list[Replica] = field(default_factory=list)
    optimizer_keys: list[str] = field(default_factory=list)
    sizes: Counter[str] = field(default_factory=Counter)  # bytes by use
    step: int | None = None

    def add(self, name: str, shape: Shape, dtype: DType, shards: Sequence[Shard], listed_in: Path) -> None:
        """Join the shards of one tensor. `listed_in` is the file or folder that answers for their being all."""
        boxes: dict[tuple[Shape, Shape], Shard] = {}
        distinct = []
        for shard in shards:
            first = boxes.setdefault(shard[:2], shard)
            if first is shard or first.path == shard.path:  # twice in one file is an overlap
                distinct.append(shard)
            elif shard.tensor.numel:
                self.replicas.append(Replica(name, first, shard))
        if 0 in shape:
            self.tensors[name] = Constant(dtype, shape)
            return
        try:
            self.tensors[name] = join_chunks(name, shape, distinct, lambda shard: shard.tensor)
        except ValueError as error:
            raise CheckpointError(
                f"In {listed_in}, {error}. A rank's file is missing or from another save: restore it, add the folders "
                "on other nodes' disks with --also, or use another step."
            ) from error

    def compare_replicas(self) -> None:
        for name, first, other in self.replicas:
            is_recorded_alike = _recorded_content(first.tensor) == _recorded_content(other.tensor)
            if (
                not is_recorded_alike
                and not name.endswith(_UNSYNCHRONISED)
                and not same_values(first.tensor, other.tensor)
            ):
                with Reader() as reader:  # damage is the likelier cause, and has its own message
                    reader.check(storages_of([first.tensor, other.tensor]))
                raise CheckpointError(
                    f"{first.path} and {other.path} hold replicas of {name} that differ, so they are from two steps, "
                    "or the ranks had drifted apart. Restore the files of one save, or use another step."
                )


def _recorded_content(tensor: LazyTensor) -> object:
    """What its file records of a tensor's bytes, so that equal records need no reading."""
    if isinstance(tensor, Stored) and tensor.storage.crc is not None:
        return tensor.storage.crc, tensor.storage.nbytes, tensor.offset, tensor.dtype
    return tensor
