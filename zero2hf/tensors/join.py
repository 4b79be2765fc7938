"""Concatenation."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from zero2hf.tensors.bits import Bits, as_strided, converts_with_torch
from zero2hf.tensors.dtypes import widest
from zero2hf.tensors.lazy import LazyTensor, Loader, cast
from zero2hf.tensors.storage import Read
from zero2hf.tensors.view import reshape


class _Piece(NamedTuple):
    part: LazyTensor
    source: int  # its first element in the part
    target: int  # and in the joined tensor
    rows: int
    width: int


class Join(LazyTensor):
    """Seen as a matrix whose rows are the axes before `axis`, each part owns a band of columns."""

    __slots__ = ("_edges", "axis", "is_uniform", "parts")

    def __init__(self, parts: Sequence[LazyTensor], axis: int) -> None:
        before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
        if any(len(p.shape) <= axis or (p.shape[:axis], p.shape[axis + 1 :]) != (before, after) for p in parts):
            raise ValueError(f"cannot join the shapes {sorted({p.shape for p in parts})} on axis {axis}")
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
        for piece in self._pieces(start, stop):
            yield from piece.part.reads(piece.source, piece.source + piece.rows * piece.width)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        for part, source, target, rows, width in self._pieces(start, start + len(out)):
            widened, rest = cast(part, self.dtype), out[target - start :]
            if rows == 1:
                widened.fill(source, rest[:width], loader)
            else:
                with widened.borrowed(source, source + rows * width, loader) as band:
                    as_strided(rest, (rows, width), (self._edges[-1], 1))[:] = band.reshape(rows, width)

    def _pieces(self, start: int, stop: int) -> Iterator[_Piece]:
        edges, row_length = self._edges, self._edges[-1]
        while start < stop:
            row, column = divmod(start, row_length)
            rows = (stop - start) // row_length
            if column == 0 and rows > 1:
                for part, left, right in zip(self.parts, edges, edges[1:], strict=False):
                    yield _Piece(part, row * (right - left), start + left, rows, right - left)
                start += rows * row_length
            else:
                index = bisect_right(edges, column) - 1
                left, right = edges[index : index + 2]
                width = min(right - column, stop - start)
                yield _Piece(self.parts[index], row * (right - left) + column - left, start, 1, width)
                start += width


def join(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    if axis < 0:
        raise ValueError("axes are counted from the front")
    return parts[0] if len(parts) == 1 else Join(parts, axis)


def stack(parts: Sequence[LazyTensor], axis: int = 0) -> LazyTensor:
    return join([reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts], axis)
