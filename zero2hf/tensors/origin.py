"""Sees through joins and views that undo each other, as when experts are fused and then saved apart."""

from __future__ import annotations

from zero2hf.tensors.join import Join
from zero2hf.tensors.lazy import LazyTensor
from zero2hf.tensors.stored import Stored, Striped
from zero2hf.tensors.view import View


def _one_step_down(tensor: LazyTensor, start: int, length: int) -> tuple[LazyTensor, int] | None:
    """The tensor below that holds a span in one run, and where."""
    if isinstance(tensor, Join):
        piece = next(tensor._pieces(start, start + length))
        return (piece.part, piece.source) if (piece.rows, piece.width) == (1, length) else None
    if isinstance(tensor, View) and tensor._steps[-1] == 1 and start % tensor._sizes[-1] + length <= tensor._sizes[-1]:
        source = tensor.offset
        for size, step in zip(reversed(tensor._sizes), reversed(tensor._steps), strict=True):
            start, index = divmod(start, size)
            source += index * step
        return tensor.base, source
    return None


def origin_of(tensor: LazyTensor) -> LazyTensor:
    """The stored tensor that `tensor` is element for element, if there is one; otherwise `tensor`."""
    below, start = tensor, 0
    while tensor.numel and (step := _one_step_down(below, start, tensor.numel)):
        below, start = step
    is_same = isinstance(below, (Stored, Striped)) and (below.shape, below.dtype) == (tensor.shape, tensor.dtype)
    return below if is_same else tensor
