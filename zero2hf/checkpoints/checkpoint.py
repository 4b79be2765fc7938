"""What every reader produces."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from zero2hf.checkpoints.trainers import Location
from zero2hf.containers.torch_file import TorchFile
from zero2hf.engine.blocks import storages_of
from zero2hf.tensors import DType, LazyTensor, Shape, SourceFile


class Role(Enum):
    TRAINED = "trained"
    FROZEN = "frozen"
    BUFFER = "buffer"


@dataclass(frozen=True)
class Weight:
    tensor: LazyTensor | None  # None: the checkpoint names it, but left its values out
    role: Role
    dtype: DType  # in the running model; `tensor` is wider when it is a master
    tied_to: str | None = None  # the first name of the same tensor


Weights = dict[str, Weight]
ShapeOf = Callable[[str], Shape | None]  # the model's shape for a training name, if there is a model


class Probe(NamedTuple):
    """One rank's part of a master, and the same elements of the 16-bit copy."""

    name: str
    file: SourceFile
    master: LazyTensor
    copy: LazyTensor


@dataclass(frozen=True)
class Checkpoint:
    location: Location
    weights: Weights  # by training name
    precision: DType
    format: str
    release: str | None
    stage: int
    ranks: int
    step: int | None
    files: Sequence[TorchFile] = field(repr=False)
    probes: Sequence[Probe] = field(default=(), repr=False)
    frozen_excluded: bool = False  # known to be saved without frozen parameters, should there be any
    masters_lost: bool = False  # it had masters, but no file that holds them is left
    expert_blocks: Sequence[str] = ()  # the modules that AutoEP replaced

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return {name: weight.tensor for name, weight in self.weights.items() if weight.tensor is not None}


def fingerprint(tensors: Iterable[LazyTensor]) -> str:
    """Changes when the content of `tensors` does, and reads none of it.

    It goes by the stored CRCs, so copying or stripping a checkpoint keeps it. Where a file has none,
    only its size and time of modification can speak for it.
    """
    digest = hashlib.sha256()
    for storage in storages_of(tensors):
        witness = (storage.file.size, storage.file.modified_ns) if storage.crc is None else storage.crc
        digest.update(f"{storage.nbytes} {witness};".encode())
    return digest.hexdigest()
