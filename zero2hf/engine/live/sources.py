"""Where each box comes from. Rows that take arithmetic, such as a LoRA's merge, are computed where they lie."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy
import torch

from zero2hf.engine.live.boxes import Box, Piece, bands, copy_box, pieces_of
from zero2hf.engine.live.holdings import Held, Holdings
from zero2hf.engine.live.transfers import Move
from zero2hf.tensors import ColumnNorms, Computed, Constant, LazyTensor, RowWise, Storage, Stored
from zero2hf.tensors.bits import as_strided
from zero2hf.tensors.join import Join
from zero2hf.tensors.lazy import Cast
from zero2hf.tensors.view import View


@dataclass
class Memory:
    """What a process draws on in one pass."""

    device: torch.device
    own: Mapping[str, torch.Tensor]
    fetched: dict[Held, torch.Tensor] = field(default_factory=dict)  # others' inputs to its arithmetic
    norms: dict[LazyTensor, torch.Tensor] = field(default_factory=dict)


Make = Callable[[Memory], torch.Tensor]


class Block(NamedTuple):
    """Some rows of a computed tensor, by numbers that all processes share."""

    tensor: int
    band: int


class _Blocks(NamedTuple):
    """How a computed tensor is cut."""

    number: int
    edges: list[int]
    holders: list[int]


def _computed_in(tensor: LazyTensor, seen: set[LazyTensor]) -> Iterator[LazyTensor]:
    """The outermost tensors under `tensor` that take arithmetic."""
    if isinstance(tensor, (Stored, Constant)) or tensor in seen or not tensor.numel:
        return
    seen.add(tensor)
    if isinstance(tensor, Join):
        for part in tensor.parts:
            yield from _computed_in(part, seen)
    elif isinstance(tensor, (View, Cast)):
        yield from _computed_in(tensor.base if isinstance(tensor, View) else tensor.source, seen)
    else:
        yield tensor


def _before_arithmetic(tensor: LazyTensor, box: Box) -> Iterator[Piece]:
    for piece in pieces_of(tensor, box):
        yield from _before_arithmetic(piece.leaf.source, piece.box) if isinstance(piece.leaf, RowWise) else [piece]


@contextmanager
def _in_full_precision(device: torch.device) -> Iterator[None]:
    """Training may have autocast on, or let float32 products use TF32. A merge does neither."""
    try:
        before = torch.get_float32_matmul_precision()
        backends = []
    except RuntimeError:  # it was set for each back end, which torch does not let us mix with the other way
        before, backends = "highest", [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    settings = [backend.fp32_precision for backend in backends]
    try:
        for backend in backends:
            backend.fp32_precision = "ieee"
        if before != "highest":
            torch.set_float32_matmul_precision("highest")
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for backend, setting in zip(backends, settings, strict=True):
            backend.fp32_precision = setting
        if before != "highest":
            torch.set_float32_matmul_precision(before)


class Sources:
    """Knows the holder of every box of a model's `tensors`, and makes those that this process holds."""

    def __init__(self, tensors: Mapping[str, LazyTensor], holdings: Holdings, block_elements: int) -> None:
        self._holdings, self._block_elements = holdings, block_elements
        self._blocks: dict[LazyTensor, _Blocks] = {}
        self._makers: dict[Hashable, Make] = {}
        self._needed: dict[Held, tuple[Stored, int, int]] = {}  # the range of each tensor that is fetched
        self.computed: dict[Block, str] = {}  # this process's blocks, and a tensor that each is part of
        seen: set[LazyTensor] = set()
        for name in sorted(tensors):
            for tensor in _computed_in(tensors[name], seen):
                self._blocks[tensor] = number, edges, holders = _Blocks(len(self._blocks), *self._cut(tensor))
                for band in (band for band, holder in enumerate(holders) if holder == holdings.process):
                    self._makers[Block(number, band)] = self._computing(tensor, edges[band], edges[band + 1])
                    self.computed[Block(number, band)] = name

    def _cut(self, tensor: LazyTensor) -> tuple[list[int], list[int]]:
        """A row is computed by the holder of its first element. What is small, each process computes itself."""
        if not isinstance(tensor, RowWise):
            return [0, tensor.numel], [self._holdings.process]
        rows = tensor.shape[0]
        width, owners = tensor.numel // rows, numpy.empty(rows, numpy.uint32)
        storages: dict[Storage | None, int] = {}
        for leaf, box, _ in _before_arithmetic(tensor.source, Box(0, 0, ((rows, width, 1),))):
            number = storages.setdefault(leaf.storage if isinstance(leaf, Stored) else None, len(storages))
            as_strided(owners[box.target :], box.shape, [stride for _, _, stride in box.axes])[...] = number
        changes = (numpy.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist()
        step = max(1, self._block_elements // width)
        firsts = [first for start, stop in pairwise([0, *changes, rows]) for first in range(start, stop, step)]
        holders = [self._holdings.nearest(each).process if each else self._holdings.process for each in storages]
        return [row * width for row in (*firsts, rows)], [holders[owners[first]] for first in firsts]

    def _computing(self, tensor: LazyTensor, start: int, stop: int) -> Make:
        """What makes a span of a computed tensor, with the arithmetic of its `fill`."""
        if isinstance(tensor, ColumnNorms):
            norms = self._column_norms(tensor)
            return lambda memory: norms(memory)[start:stop]
        if isinstance(tensor, Computed):
            inputs = [self._assembling(each, Box.run(0, each.numel), each.shape) for each in tensor.inputs]
            dtype = tensor.dtype.as_torch
            return lambda memory: tensor.function(*(each(memory) for each in inputs)).to(dtype).reshape(-1)[start:stop]
        assert isinstance(tensor, RowWise), f"{type(tensor).__name__} cannot be made from memory"
        width = tensor.numel // tensor.shape[0]
        first, last = start // width, -(-stop // width)
        rows = self._assembling(
            tensor.source, Box.run(first * width, last * width), (last - first, width), torch.float32
        )
        small = []
        for number, each in enumerate(tensor.small):
            box = Box.run(0, each.numel)
            if number < tensor.by_row:
                length = math.prod(each.shape[1:])
                box = Box.run(first * length, last * length, first * length)
            small.append(self._assembling(each, box, each.shape, torch.float32))

        def make(memory: Memory) -> torch.Tensor:
            result = tensor.function(rows(memory), slice(first, last), *(each(memory) for each in small))
            return result.view(-1)[start - first * width : stop - first * width]

        return make

    def _column_norms(self, tensor: ColumnNorms) -> Make:
        total, step = tensor.source.numel, max(1, self._block_elements // 4 // tensor.numel) * tensor.numel
        spans = [Box.run(start, min(start + step, total)) for start in range(0, total, step)]
        parts = [self._assembling(tensor.source, box, (box.numel,), torch.float64) for box in spans]

        def make(memory: Memory) -> torch.Tensor:
            if tensor not in memory.norms:
                squares = torch.zeros(tensor.numel, dtype=torch.float64, device=memory.device)
                for part in parts:
                    squares += part(memory).view(-1, tensor.numel).square_().sum(0)
                memory.norms[tensor] = squares.sqrt().float()
            return memory.norms[tensor]

        return make

    def _assembling(
        self, tensor: LazyTensor, box: Box, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> Make:
        """What makes a new tensor and copies `box` of `tensor` into it."""
        parts = [(self._input(piece), piece) for piece in pieces_of(tensor, box)]

        def make(memory: Memory) -> torch.Tensor:
            out = torch.empty(shape, dtype=dtype or tensor.dtype.as_torch, device=memory.device)
            for get, piece in parts:
                source, start = get(memory)
                copy_box(source, out, piece.box.shifted(start), piece.roundings)
            return out

        return make

    def _input(self, piece: Piece) -> Callable[[Memory], tuple[torch.Tensor, int]]:
        """What gives a tensor with a piece's elements, and the number of its first element in the leaf."""
        leaf, start, stop = piece.leaf, piece.box.source, piece.box.source_stop
        if isinstance(leaf, Constant):
            return lambda memory: (self.read(memory, leaf), 0)
        if not isinstance(leaf, Stored):
            make = self._computing(leaf, start, stop)
            return lambda memory: (make(memory), start)
        held, offset = self._holdings.nearest(leaf.storage), leaf.offset
        if held.process == self._holdings.process:
            return lambda memory: (memory.own[held.name], -offset)
        _, low, high = self._needed.get(held, (leaf, offset + start, 0))
        self._needed[held] = leaf, min(low, offset + start), max(high, offset + stop)
        return lambda memory: (memory.fetched[held], self._needed[held][1] - offset)

    def fetches(self) -> list[Move]:
        """What this process's arithmetic needs of the others. It goes into `Memory.fetched`."""
        needed = enumerate(self._needed.items())
        return [Move(*held, number, Box.run(start, stop), leaf.dtype) for number, (held, (leaf, start, stop)) in needed]

    def make_room_for_fetches(self, memory: Memory) -> None:
        for held, (leaf, start, stop) in self._needed.items():
            memory.fetched[held] = torch.empty(stop - start, dtype=leaf.dtype.as_torch, device=memory.device)

    def moves(self, tensors: Sequence[LazyTensor], numbers: Iterable[int]) -> Iterator[Move]:
        """The moves that fill some of `tensors`, which are made of the model's."""
        for target in numbers:
            for leaf, box, roundings in pieces_of(tensors[target]):
                if isinstance(leaf, Stored):
                    held = self._holdings.nearest(leaf.storage)
                    yield Move(*held, target, box.shifted(-leaf.offset), leaf.dtype, roundings)
                elif isinstance(leaf, Constant):
                    yield Move(self._holdings.process, leaf, target, box, leaf.dtype, roundings)
                else:
                    number, edges, holders = self._blocks[leaf]
                    for band, part in bands(box, edges):
                        part = part.shifted(edges[band]).coalesced()
                        yield Move(holders[band], Block(number, band), target, part, leaf.dtype, roundings)

    def read(self, memory: Memory, source: Hashable) -> torch.Tensor:
        """The tensor that a move asks this process for."""
        if isinstance(source, str):
            return memory.own[source]
        if isinstance(source, Constant):
            return torch.full((), source.value, dtype=source.dtype.as_torch, device=memory.device)
        with _in_full_precision(memory.device):
            return self._makers[source](memory)
