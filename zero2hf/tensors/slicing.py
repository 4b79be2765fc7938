"""Slices that reach through joins and casts, so that they read only the parts that they need."""

from __future__ import annotations

from collections.abc import Sequence

from zero2hf.tensors import view
from zero2hf.tensors.join import Join, join
from zero2hf.tensors.lazy import Cast, LazyTensor


def narrow(tensor: LazyTensor, axis: int, start: int, length: int) -> LazyTensor:
    if length > 0 and 0 <= start <= tensor.shape[axis] - length:
        if isinstance(tensor, Cast):
            return Cast(narrow(tensor.source, axis, start, length), tensor.dtype)
        if isinstance(tensor, Join) and tensor.is_uniform and axis == tensor.axis:
            return join([narrow(part, axis, *span) for part, *span in tensor.overlaps(start, start + length)], axis)
        if isinstance(tensor, Join) and tensor.is_uniform:
            return join([narrow(part, axis, start, length) for part in tensor.parts], tensor.axis)
    return view.narrow(tensor, axis, start, length)


def select(tensor: LazyTensor, index: int) -> LazyTensor:
    """`tensor[index]`."""
    one = narrow(tensor, 0, index, 1)
    if isinstance(one, Join) and one.is_uniform and one.axis:
        return join([select(part, 0) for part in one.parts], one.axis - 1)
    return view.reshape(one, tensor.shape[1:])


def take(tensor: LazyTensor, axis: int, indices: Sequence[int]) -> LazyTensor:
    """`torch.index_select`, as a join of the runs in `indices`."""
    runs: list[list[int]] = []
    for index in indices:
        if runs and sum(runs[-1]) == index:
            runs[-1][1] += 1
        else:
            runs.append([index, 1])
    return join([narrow(tensor, axis, start, length) for start, length in runs or [[0, 0]]], axis)
