"""Which processes hold each stored tensor of a running job."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from zero2hf.errors import ModelError
from zero2hf.tensors import DType, Shape, SourceFile, Storage, Stored
from zero2hf.tensors.view import extent_of

_MEMORY = SourceFile(Path("the running model"), 0, 0, 0)


class Held(NamedTuple):
    """A tensor in one process's memory."""

    process: int
    name: str


def _reach(tensor: torch.Tensor) -> int:
    """How many bytes of storage a tensor that is not empty needs."""
    return (int(tensor.storage_offset()) + extent_of(tensor.shape, tensor.stride())) * tensor.element_size()


def unusable(tensor: torch.Tensor, device: torch.device) -> str | None:
    """Why a pass on `device` can neither read nor write a tensor's memory, to follow its name."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:  # FP8, DTensor and their like
        return f"is a {type(tensor).__name__}, which is not supported. Keep plain, whole parameters."
    if tensor.layout != torch.strided:
        return f"has the layout {tensor.layout}, which is not supported. Keep dense parameters."
    if tensor.numel() and (tensor.is_meta or tensor.untyped_storage().nbytes() < _reach(tensor)):
        return "has no values: it is offloaded, or on the meta device. Bring it back first."
    if tensor.device != device:
        return f"is on {tensor.device}, and the job's collectives run on {device}. Bring it there first."
    return None


class Holdings:
    """Every process makes the same calls to `add` and `equate`, in the same order, and only then asks."""

    def __init__(self, process: int) -> None:
        self.process = process
        self.own: dict[str, Stored] = {}
        self.buffers: set[str] = set()  # of `own`, those that may hold NaN and infinity
        self._holders: dict[Storage, list[Held]] = {}
        self._equals: dict[Storage, list[Storage]] = {}  # one list for all that are in it

    def add(self, processes: Sequence[int], name: str, dtype: DType, shape: Shape) -> Stored:
        """The tensor that each of `processes` has as `name`."""
        storage = Storage(_MEMORY, name, 0, math.prod(shape) * dtype.itemsize)
        stored = Stored(storage, dtype, shape)
        self._holders[storage] = [Held(process, name) for process in processes]
        self._equals[storage] = [storage]
        if self.process in processes:
            self.own[name] = stored
        return stored

    def equate(self, one: Storage, other: Storage) -> None:
        """Either may stand for the other, and they must be equal."""
        if (kept := self._equals[one]) is not (joining := self._equals[other]):
            self._holders[kept[0]] += self._holders.pop(joining[0])
            kept += joining
            self._equals.update(dict.fromkeys(joining, kept))

    @cached_property
    def replicas(self) -> list[list[Held]]:
        """Each set of tensors that must be equal."""
        return [holders for holders in self._holders.values() if len(holders) > 1]

    @cached_property
    def _nearest(self) -> dict[Storage, Held]:
        """A process draws on the replica with its own number, which spreads the load and keeps to its node."""
        own = {self._equals[stored.storage][0]: Held(self.process, name) for name, stored in self.own.items()}
        fewest = min(own, key=lambda storage: len(self._holders[storage]), default=None)
        replica = self._holders[fewest].index(own[fewest]) if fewest else self.process
        return {storage: holders[replica % len(holders)] for storage, holders in self._holders.items()} | own

    def nearest(self, storage: Storage) -> Held:
        """The copy that this process uses: its own, if it has one."""
        return self._nearest[self._equals[storage][0]]

    def as_planned(self, found: Mapping[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
        """This process's tensors, once each is known to be there and to be what the plan was made for."""
        for name, stored in self.own.items():
            tensor, dtype, shape = found.get(name), stored.dtype, list(stored.shape)
            if tensor is None or (tensor.dtype, list(tensor.shape)) != (dtype.as_torch, shape):
                raise ModelError(
                    f"{name} is no longer the {dtype} tensor of the shape {shape} that it was. Plan again."
                )
            if fault := unusable(tensor, device):
                raise ModelError(f"{name} {fault}")
        return {name: found[name].detach() for name in self.own}
