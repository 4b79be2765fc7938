"""Concatenation, and slices that reach through it so that they read only the parts that they need."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from zero2hf.tensors.bits import Bits, as_strided
from zero2hf.tensors.casts import converts_with_torch
from zero2hf.tensors.dtypes import widest
from zero2hf.tensors.lazy import Cast, LazyTensor, Loader, Read, cast
from zero2hf.tensors.stored import Stored, Striped
from zero2hf.tensors.view import narrow_view, reshape


class _Band(NamedTuple):
    """Some rows of one part's columns."""

    part: LazyTensor
    source: int  # its first element in the part
    target: int  # and in the joined tensor
    rows: int
    width: int


class Join(LazyTensor):
    """`torch.cat`. Seen as a matrix whose rows are the axes before `axis`, each part owns a band of columns."""

    __slots__ = ("_edges", "axis", "is_uniform", "parts")

    def __init__(self, parts: Sequence[LazyTensor], axis: int) -> None:
        before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
        shapes = {part.shape for part in parts}
        if any(len(shape) <= axis or shape[:axis] != before or shape[axis + 1 :] != after for shape in shapes):
            raise ValueError(f"cannot join the shapes {sorted(shapes)} on axis {axis}")
        length = sum(part.shape[axis] for part in parts)
        dtypes = {part.dtype for part in parts}
        dtype = widest(dtypes)
        needs_torch = any(p.needs_torch for p in parts) or any(converts_with_torch(each, dtype) for each in dtypes)
        super().__init__(dtype, (*before, length, *after), needs_torch)
        self.axis, self.parts = axis, tuple(part for part in parts if part.numel)
        self.is_uniform = self.numel > 0 and all(part.dtype == self.dtype for part in self.parts)
        self._edges = [0, *accumulate(math.prod(part.shape[axis:]) for part in self.parts)]

    def overlaps(self, start: int, stop: int) -> Iterator[tuple[LazyTensor, int, int]]:
        """The parts that reach into [start, stop) of the joined axis, each with its own start and length there."""
        step = math.prod(self.shape[self.axis + 1 :])
        for index in range(bisect_right(self._edges, start * step) - 1, bisect_left(self._edges, stop * step)):
            low, high = self._edges[index] // step, self._edges[index + 1] // step
            yield self.parts[index], max(start - low, 0), min(stop, high) - max(start, low)

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        for band in self._bands(start, stop):
            yield from band.part.reads(band.source, band.source + band.rows * band.width)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        for part, source, target, rows, width in self._bands(start, start + len(out)):
            widened, rest = cast(part, self.dtype), out[target - start :]
            if rows == 1:
                widened.fill(source, rest[:width], loader)
            else:
                with widened.borrowed(source, source + rows * width, loader) as values:
                    as_strided(rest, (rows, width), (self._edges[-1], 1))[:] = values.reshape(rows, width)

    def source_of(self, start: int, length: int) -> tuple[LazyTensor, int] | None:
        band = next(self._bands(start, start + length))
        return (band.part, band.source) if (band.rows, band.width) == (1, length) else None

    def _bands(self, start: int, stop: int) -> Iterator[_Band]:
        edges, row_length = self._edges, self._edges[-1]
        while start < stop:
            row, column = divmod(start, row_length)
            rows = (stop - start) // row_length
            if column == 0 and rows > 1:
                for part, left, right in zip(self.parts, edges, edges[1:], strict=False):
                    yield _Band(part, row * (right - left), start + left, rows, right - left)
                start += rows * row_length
            else:
                index = bisect_right(edges, column) - 1
                left, right = edges[index : index + 2]
                width = min(right - column, stop - start)
                yield _Band(self.parts[index], row * (right - left) + column - left, start, 1, width)
                start += width


def join(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    if axis < 0:
        raise ValueError("axes are counted from the front")
    return parts[0] if len(parts) == 1 else Join(parts, axis)


def stack(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    return join([reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)


def narrow(tensor: LazyTensor, axis: int, start: int, length: int) -> LazyTensor:
    """`torch.narrow`."""
    if length > 0 and 0 <= start <= tensor.shape[axis] - length:
        if isinstance(tensor, Cast):
            return Cast(narrow(tensor.source, axis, start, length), tensor.dtype)
        if isinstance(tensor, Join) and tensor.is_uniform and axis == tensor.axis:
            return join([narrow(part, axis, *span) for part, *span in tensor.overlaps(start, start + length)], axis)
        if isinstance(tensor, Join) and tensor.is_uniform:
            return join([narrow(part, axis, start, length) for part in tensor.parts], tensor.axis)
    return narrow_view(tensor, axis, start, length)


def select(tensor: LazyTensor, index: int) -> LazyTensor:
    """`tensor[index]`."""
    one = narrow(tensor, 0, index, 1)
    if isinstance(one, Join) and one.is_uniform and one.axis:
        return join([select(part, 0) for part in one.parts], one.axis - 1)
    return reshape(one, tensor.shape[1:])


def take(tensor: LazyTensor, axis: int, indices: Sequence[int]) -> LazyTensor:
    """`torch.index_select`, as a join of the runs in `indices`."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and sum(runs[-1]) == index:
            runs[-1][1] += 1
        else:
            runs.append([index, 1])
    return join([narrow(tensor, axis, start, length) for start, length in runs or [[0, 0]]], axis)


def origin_of(tensor: LazyTensor) -> LazyTensor:
    """The stored tensor that `tensor` is element for element, if there is one; otherwise `tensor`.

    It sees through joins and views that undo each other, as when experts are fused and then saved apart.
    """
    below, start = tensor, 0
    while tensor.numel and (source := below.source_of(start, tensor.numel)):
        below, start = source
    is_same = isinstance(below, (Stored, Striped)) and (below.shape, below.dtype) == (tensor.shape, tensor.dtype)
    return below if is_same else tensor
