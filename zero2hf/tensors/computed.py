"""Tensors whose values take arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from zero2hf.tensors import lazy
from zero2hf.tensors.bits import Bits, as_tensor, bits_in
from zero2hf.tensors.dtypes import FLOAT32, DType
from zero2hf.tensors.lazy import LazyTensor, Loader, Read

if TYPE_CHECKING:
    import torch


def _all_reads(tensors: Sequence[LazyTensor]) -> Iterator[Read]:
    for tensor in tensors:
        if tensor.numel:
            yield from tensor.reads(0, tensor.numel)


class Constant(LazyTensor):
    """`torch.full`."""

    __slots__ = ("value",)

    def __init__(self, dtype: DType, shape: Sequence[int], value: float = 0) -> None:
        super().__init__(dtype, shape, needs_torch=bool(value))
        self.value = value

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        return iter(())

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        if self.needs_torch:
            as_tensor(out, self.dtype).fill_(self.value)
        else:
            out[:] = 0


class Computed(LazyTensor):
    """`function(*inputs)`, for tensors small enough to hold whole."""

    __slots__ = ("function", "inputs")

    def __init__(
        self, dtype: DType, shape: Sequence[int], function: Callable[..., torch.Tensor], *inputs: LazyTensor
    ) -> None:
        super().__init__(dtype, shape)
        self.function, self.inputs = function, inputs

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        return _all_reads(self.inputs)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        result = self.function(*map(loader.whole, self.inputs)).to(self.dtype.as_torch)
        as_tensor(out, self.dtype).copy_(result.reshape(self.numel)[start : start + len(out)])


class RowWise(LazyTensor):
    """`function(rows, which, *small)` applied to a large tensor in float32, some rows at a time.

    `rows` is a matrix with one row for each index of axis 0 in the slice `which`, and may be changed
    in place. The `small` inputs arrive whole, but of the first `by_row` it may use only the rows `which`.
    A row's result must not depend on the rows beside it, and live resharding calls `function` on any device.
    """

    __slots__ = ("_width", "by_row", "function", "small", "source")

    def __init__(
        self, source: LazyTensor, function: Callable[..., torch.Tensor], *small: LazyTensor, by_row: int = 0
    ) -> None:
        super().__init__(FLOAT32, source.shape)
        self.source, self.function, self.small, self.by_row = source, function, small, by_row
        self._width = math.prod(source.shape[1:])

    def _row_ranges(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Temporaries of a whole block's size fragment the heap by 100 MB. Smaller pieces cost more calls."""
        step, end = max(1, lazy.BLOCK_ELEMENTS // 2 // self._width), -(-stop // self._width)
        return ((first, min(first + step, end)) for first in range(start // self._width, end, step))

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        yield from _all_reads(self.small)
        for first, last in self._row_ranges(start, stop):
            yield from self.source.reads(first * self._width, last * self._width)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        small = [loader.whole(tensor).float() for tensor in self.small]
        source = self.source if self.source.dtype == FLOAT32 else lazy.Cast(self.source, FLOAT32)
        stop, width = start + len(out), self._width

        def compute(first: int, last: int, bits: Bits) -> None:
            source.fill(first * width, bits, loader)
            rows = as_tensor(bits, FLOAT32).view(-1, width)
            if (result := self.function(rows, slice(first, last), *small)) is not rows:
                rows.copy_(result)

        for first, last in self._row_ranges(start, stop):
            low, high = first * width, last * width
            if start <= low and high <= stop:
                compute(first, last, out[low - start : high - start])
                continue
            with loader.borrow((high - low) * FLOAT32.itemsize) as memory:  # the span ends within a row
                compute(first, last, rows := bits_in(memory, FLOAT32))
                out[max(low - start, 0) : high - start] = rows[max(start - low, 0) : stop - low]


class ColumnNorms(LazyTensor):
    """The Euclidean norm of each column of a matrix, which takes a pass over all of it."""

    __slots__ = ("source",)

    def __init__(self, source: LazyTensor) -> None:
        super().__init__(FLOAT32, source.shape[1:])
        self.source = source

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        return _all_reads([self.source])

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        import torch

        squares = torch.zeros(self.numel, dtype=torch.float64, device="cpu")
        step = max(1, lazy.BLOCK_ELEMENTS // self.numel) * self.numel
        for first in range(0, self.source.numel, step):
            rows = self.source.load(first, min(first + step, self.source.numel), loader, torch.float64)
            squares += rows.view(-1, self.numel).square_().sum(0)
        as_tensor(out, FLOAT32).copy_(squares.sqrt().float()[start : start + len(out)])
