"""Strided copies: which ones a lazy tensor is made of, how to cut them, and how to carry one out."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from zero2hf.tensors import Constant, DType, LazyTensor, contiguous_strides
from zero2hf.tensors.join import Join
from zero2hf.tensors.lazy import Cast
from zero2hf.tensors.view import View

if TYPE_CHECKING:
    import torch

Axis = tuple[int, int, int]  # its size, its stride in the source, and its stride in the target


class Box(NamedTuple):
    """Elements to copy. Both tensors are addressed by the row-major numbers of their elements."""

    source: int
    target: int
    axes: tuple[Axis, ...]

    @staticmethod
    def run(start: int, stop: int, target: int = 0) -> Box:
        return Box(start, target, ((stop - start, 1, 1),))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size, _, _ in self.axes)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def source_stop(self) -> int:
        return self.source + 1 + sum((size - 1) * stride for size, stride, _ in self.axes)

    def flipped(self) -> Box:
        return Box(self.target, self.source, tuple((size, there, here) for size, here, there in self.axes))

    def with_source(self, source: int, strides: Sequence[int]) -> Box:
        axes = tuple((size, stride, there) for (size, _, there), stride in zip(self.axes, strides, strict=True))
        return Box(source, self.target, axes)

    def shifted(self, start: int) -> Box:
        """For a source that begins at its element `start`."""
        return self._replace(source=self.source - start)

    def narrow(self, axis: int, start: int, stop: int) -> Box:
        _, here, there = self.axes[axis]
        axes = (*self.axes[:axis], (stop - start, here, there), *self.axes[axis + 1 :])
        return Box(self.source + start * here, self.target + start * there, axes)

    def coalesced(self) -> Box:
        """The same copy with the fewest axes, in the target's order."""
        axes: list[Axis] = []
        for size, here, there in sorted((axis for axis in self.axes if axis[0] > 1), key=lambda axis: -axis[2]):
            if axes and axes[-1][1:] == (size * here, size * there):
                size *= axes.pop()[0]
            axes.append((size, here, there))
        return self._replace(axes=tuple(axes))

    def span(self, start: int, stop: int, axis: int = 0) -> Iterator[Box]:
        """Boxes that hold its own elements [start, stop), in order. The axes before `axis` have one index."""
        step = math.prod(self.shape[axis + 1 :])
        if stop - start == self.numel:
            yield self
            return
        while start < stop:
            index, inside = divmod(start, step)
            if not inside and (whole := (stop - start) // step):
                yield self.narrow(axis, index, index + whole)
                start += whole * step
            else:
                length = min(step - inside, stop - start)
                yield from self.narrow(axis, index, index + 1).span(inside, inside + length, axis + 1)
                start += length


def bands(box: Box, edges: Sequence[int]) -> Iterator[tuple[int, Box]]:
    """Cut a box whose source is a matrix, so that each part lies in one band of columns and never wraps around.

    `edges` run from 0 to the length of a row. Each part comes with its band's number.
    """
    row, todo = edges[-1], [box]
    while todo:
        box = todo.pop()
        column = box.source % row
        band = bisect_right(edges, column) - 1
        steps = [stride % row if size > 1 else 0 for size, stride, _ in box.axes]
        beyond = column + sum((size - 1) * step for size, step in zip(box.shape, steps, strict=True)) - edges[band + 1]
        if beyond < 0:
            yield band, box
            continue
        axis = steps.index(step := max(steps))
        size, here, there = box.axes[axis]
        period = row // math.gcd(row, step)
        if column < step and size >= 2 * period:  # the columns repeat, so all those rows are one more axis
            repeats = size // period
            rows = (*box.axes[:axis], (repeats, period * here, period * there), (period, here, there))
            first, done = box._replace(axes=(*rows, *box.axes[axis + 1 :])), repeats * period
        else:
            done = max(1, size - 1 - beyond // step)
            first = box.narrow(axis, 0, done)
        todo += [box.narrow(axis, done, size), first] if done < size else [first]


def _in_view(box: Box, shape: Sequence[int], strides: Sequence[int], offset: int) -> Iterator[Box]:
    """A box whose source is a strided view, as boxes whose source is the memory under it."""
    axes = Box(0, 0, tuple(zip(shape, strides, contiguous_strides(shape), strict=True))).coalesced().axes

    def address(number: int) -> int:
        return sum(number // dense % size * stride for size, stride, dense in axes)

    parts = [box]
    for _, _, dense in axes[:-1]:
        parts = [part for each in parts for _, part in bands(each, (0, dense))]
    for part in parts:
        yield part.with_source(offset + address(part.source), [address(stride) for _, stride, _ in part.axes])


def _in_join(box: Box, tensor: Join) -> Iterator[tuple[LazyTensor, Box]]:
    edges = [0, *accumulate(math.prod(part.shape[tensor.axis :]) for part in tensor.parts)]
    row = edges[-1]
    for band, part in bands(box, edges):
        width = edges[band + 1] - edges[band]
        source, *strides = (n // row * width + n % row for n in (part.source, *(axis[1] for axis in part.axes)))
        yield tensor.parts[band], part.with_source(source - edges[band], strides)


class Piece(NamedTuple):
    """A box of a tensor that is no rearrangement of others: a stored, constant or computed one."""

    leaf: LazyTensor
    box: Box
    roundings: tuple[DType, ...]  # the casts on its way that may change a value


def _roundings(dtype: DType, casts: Sequence[DType]) -> tuple[DType, ...]:
    kept = [dtype]
    for each in casts:
        if each != kept[-1] and each.itemsize <= kept[-1].itemsize:
            kept.append(each)
    return tuple(kept[1:])


def pieces_of(tensor: LazyTensor, box: Box | None = None, casts: tuple[DType, ...] = ()) -> Iterator[Piece]:
    """The copies that make `box` of a tensor, or all of it. They touch no element that is not needed."""
    box = box or Box.run(0, tensor.numel)
    if not box.numel:
        return
    if isinstance(tensor, Cast):
        yield from pieces_of(tensor.source, box, (tensor.dtype, *casts))
    elif isinstance(tensor, View):
        for part in _in_view(box, tensor.shape, tensor.strides, tensor.offset):
            yield from pieces_of(tensor.base, part.coalesced(), casts)
    elif isinstance(tensor, Join):
        for source, part in _in_join(box, tensor):
            yield from pieces_of(source, part.coalesced(), casts)
    else:
        box = box.with_source(0, [0] * len(box.axes)) if isinstance(tensor, Constant) else box
        yield Piece(tensor, box.coalesced(), _roundings(tensor.dtype, casts))


def _in_memory(box: Box, source: torch.Tensor, target: torch.Tensor) -> Iterator[Box]:
    """`box` by the tensors' strides, and from their first elements."""
    if source.is_contiguous() and target.is_contiguous():
        yield box
        return
    for part in _in_view(box, source.shape, source.stride(), 0):
        yield from (each.flipped() for each in _in_view(part.flipped(), target.shape, target.stride(), 0))


def copy_box(source: torch.Tensor, target: torch.Tensor, box: Box, roundings: Sequence[DType] = ()) -> None:
    """The tensors may have any strides. A last rounding to the target's dtype takes no memory."""
    for here, there, axes in _in_memory(box, source, target):
        shape, source_strides, target_strides = zip(*axes, strict=True) if axes else ((), (), ())
        values = source.as_strided(shape, source_strides, source.storage_offset() + here)
        for number, dtype in enumerate(roundings, 1):
            if number < len(roundings) or dtype.as_torch != target.dtype:
                values = values.to(dtype.as_torch)
        target.as_strided(shape, target_strides, target.storage_offset() + there).copy_(values)
