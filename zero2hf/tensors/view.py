"""Slicing, reshaping and transposing, all as one strided view."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from zero2hf.tensors import lazy
from zero2hf.tensors.bits import Bits, as_strided
from zero2hf.tensors.lazy import LazyTensor, Loader, Read, Shape
from zero2hf.tensors.stored import Stored


def contiguous_strides(shape: Sequence[int]) -> Shape:
    return _strides_of(tuple(shape))


@lru_cache(maxsize=1024)  # tens of thousands of experts have a few shapes
def _strides_of(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a view's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=1024)
def _coalesce(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """The same walk through memory with the fewest axes."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if axes and axes[-1][1] == size * stride:
            axes[-1] = (axes[-1][0] * size, stride)
        elif size != 1:
            axes.append((size, stride))
    sizes, steps = zip(*(axes or [(1, 1)]), strict=True)
    return sizes, steps


class _Box(NamedTuple):
    """A rectangular part of a view."""

    source: int  # its first element in the base
    target: int  # and in the view
    shape: Shape


class View(LazyTensor):
    """`torch.as_strided` over the row-major elements of any lazy tensor."""

    __slots__ = ("_sizes", "_steps", "base", "offset", "strides")

    def __init__(self, base: LazyTensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> None:
        super().__init__(base.dtype, shape, base.needs_torch)
        self.base, self.strides, self.offset = base, tuple(strides), offset
        self._sizes, self._steps = _coalesce(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        return self._steps == (1,)

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        if self.is_contiguous:
            yield from self.base.reads(self.offset + start, self.offset + stop)
            return
        for box in self._boxes(start, stop):
            yield from self.base.reads(box.source, box.source + extent_of(box.shape, self._steps))

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        if self.is_contiguous:
            self.base.fill(self.offset + start, out, loader)
            return
        dense = contiguous_strides(self._sizes)
        for box in self._boxes(start, start + len(out)):
            stop = box.source + extent_of(box.shape, self._steps)
            target = as_strided(out[box.target - start :], box.shape, dense)
            with self.base.borrowed(box.source, stop, loader) as window:
                target[:] = as_strided(window, box.shape, self._steps)

    def source_of(self, start: int, length: int) -> tuple[LazyTensor, int] | None:
        if self._steps[-1] != 1 or start % self._sizes[-1] + length > self._sizes[-1]:
            return None
        source = self.offset
        for size, step in zip(reversed(self._sizes), reversed(self._steps), strict=True):
            start, index = divmod(start, size)
            source += index * step
        return self.base, source

    def _boxes(self, start: int, stop: int) -> Iterator[_Box]:
        """Cover a span with boxes, each drawn from at most a block of the base."""
        dense = contiguous_strides(self._sizes)
        while start < stop:
            index = [start // step % size for step, size in zip(dense, self._sizes, strict=True)]
            axis = next(a for a, step in enumerate(dense) if start % step == 0 and step <= stop - start)
            length = min(self._sizes[axis] - index[axis], (stop - start) // dense[axis])
            source = self.offset + sum(i * step for i, step in zip(index, self._steps, strict=True))
            yield from self._halve(_Box(source, start, (*[1] * axis, length, *self._sizes[axis + 1 :])), dense)
            start += length * dense[axis]

    def _halve(self, box: _Box, dense: Shape) -> Iterator[_Box]:
        if extent_of(box.shape, self._steps) <= lazy.BLOCK_ELEMENTS:
            yield box
            return
        axis = max((a for a, size in enumerate(box.shape) if size > 1), key=self._steps.__getitem__)
        half = box.shape[axis] // 2
        for skip, length in ((0, half), (half, box.shape[axis] - half)):
            shape = (*box.shape[:axis], length, *box.shape[axis + 1 :])
            part = _Box(box.source + skip * self._steps[axis], box.target + skip * dense[axis], shape)
            yield from self._halve(part, dense)


def strided(base: LazyTensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> LazyTensor:
    """`torch.as_strided`. A contiguous view of a stored tensor is again a stored tensor."""
    if len(shape) != len(strides) or min((offset, *shape, *strides)) < 0:
        raise ValueError("a tensor's shape, strides and offset do not agree")
    if 0 in shape:
        return View(base, shape, contiguous_strides(shape), 0)
    if offset + extent_of(shape, strides) > base.numel:
        raise ValueError("a tensor reaches beyond its storage")
    if isinstance(base, View) and base.is_contiguous:
        return strided(base.base, shape, strides, base.offset + offset)
    view = View(base, shape, strides, offset)
    if view.is_contiguous and isinstance(base, Stored):
        return Stored(base.storage, base.dtype, shape, base.offset + offset)
    return view


def _layout(tensor: LazyTensor) -> tuple[LazyTensor, Shape, int]:
    if isinstance(tensor, View):
        return tensor.base, tensor.strides, tensor.offset
    return tensor, contiguous_strides(tensor.shape), 0


def reshape(tensor: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    if math.prod(shape) != tensor.numel:
        raise ValueError(f"{tensor.numel} elements do not make the shape {tuple(shape)}")
    return tensor if tuple(shape) == tensor.shape else strided(tensor, shape, contiguous_strides(shape))


def narrow_view(tensor: LazyTensor, axis: int, start: int, length: int) -> LazyTensor:
    if start < 0 or start + length > tensor.shape[axis]:
        raise ValueError(f"[{start}, {start + length}) lies outside axis {axis} of {tensor.shape}")
    base, strides, offset = _layout(tensor)
    shape = (*tensor.shape[:axis], length, *tensor.shape[axis + 1 :])
    return strided(base, shape, strides, offset + start * strides[axis])


def permute(tensor: LazyTensor, *axes: int) -> LazyTensor:
    if sorted(axes) != list(range(len(tensor.shape))):
        raise ValueError(f"{axes} is no order of the axes of {tensor.shape}")
    base, strides, offset = _layout(tensor)
    return strided(base, [tensor.shape[axis] for axis in axes], [strides[axis] for axis in axes], offset)
