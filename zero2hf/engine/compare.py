"""Compares the values of lazy tensors."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from zero2hf.engine.blocks import Block, for_each_block
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import Advance
from zero2hf.engine.reader import Reader
from zero2hf.tensors import BLOCK_ELEMENTS, LazyTensor
from zero2hf.tensors.bits import as_tensor
from zero2hf.tensors.lazy import Cast

if TYPE_CHECKING:
    import torch

_SAMPLE = 4096
_SUM_ERROR = 2**-20  # of a block's largest value: eight of float32's last places


@dataclass
class Difference:
    """Of the second tensor from the first."""

    elements: int = 0  # how many differ
    largest: float = 0.0  # infinite where only one side is NaN
    squared_distance: float = 0.0
    squared_norm: float = 0.0  # of the first, outside `equal_spans`
    equal_spans: list[tuple[int, int]] = field(default_factory=list)

    def add(self, other: Difference) -> None:
        self.elements += other.elements
        self.largest = max(self.largest, other.largest)
        self.squared_distance += other.squared_distance
        self.squared_norm += other.squared_norm
        self.equal_spans += other.equal_spans


def _widened(values: torch.Tensor) -> torch.Tensor:
    import torch

    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _squared_norm(values: torch.Tensor) -> float:
    """Of the finite ones: a mask may hold infinity."""
    return float(_widened(values).abs().nan_to_num_(0, 0).square_().sum())


def _is_same_sum(merged: LazyTensor, values: torch.Tensor, start: int, stop: int, reader: Reader) -> bool:
    """Whether `values` are `merged` as another CPU or BLAS might give it, by summing in another order."""
    while isinstance(merged, Cast):
        merged = merged.source
    if not merged.needs_torch:
        return False
    exact = merged.load(start, stop, reader).float()
    error = _SUM_ERROR * exact.abs().max()
    return bool((((exact - error).to(values.dtype) <= values) & (values <= (exact + error).to(values.dtype))).all())


def _difference(
    left: LazyTensor, right: LazyTensor, start: int, stop: int, reader: Reader, has_merged: bool = False
) -> Difference:
    with left.borrowed(start, stop, reader) as one, right.borrowed(start, stop, reader) as other:
        if left.dtype == right.dtype and (one == other).all():
            return Difference(equal_spans=[(start, stop)])
        ours, theirs = as_tensor(one, left.dtype).clone(), as_tensor(other, right.dtype).clone()
    sides = ((left, theirs), (right, ours)) if has_merged and left.dtype.castable else ()
    if any(_is_same_sum(tensor, values, start, stop, reader) for tensor, values in sides):
        return Difference(equal_spans=[(start, stop)])
    if ours.dtype != theirs.dtype or (ours.is_floating_point() and not left.dtype.castable):
        ours, theirs = ours.double(), theirs.double()
    differing = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    distances = (_widened(ours) - _widened(theirs))[differing].abs().nan_to_num(math.inf, math.inf)
    largest = float(distances.max()) if len(distances) else 0.0
    return Difference(len(distances), largest, float(distances.square_().sum()), _squared_norm(ours))


def compare(
    pairs: Sequence[tuple[LazyTensor, LazyTensor]], reader: Reader, advance: Advance, has_merged: bool = False
) -> list[Difference]:
    """How the tensors of each pair differ. They have the same shape. Equal ones need no torch."""
    if any(tensor.needs_torch for pair in pairs for tensor in pair):
        load_torch()
    differences, lock = [Difference() for _ in pairs], threading.Lock()

    def work(block: Block) -> None:
        left, right = pairs[block.number]
        found = _difference(left, right, block.start, block.stop, reader, has_merged)
        with lock:
            differences[block.number].add(found)
        advance((block.stop - block.start) * left.dtype.itemsize)

    for_each_block([left for left, _ in pairs], reader, work)
    return differences


def sums_of_squares(spans: Mapping[LazyTensor, Sequence[tuple[int, int]]], reader: Reader) -> dict[LazyTensor, float]:
    """The squared norm of some spans of each tensor."""
    if spans:
        load_torch()
    parts: dict[LazyTensor, list[float]] = {tensor: [] for tensor in spans}

    def work(task: tuple[LazyTensor, int, int]) -> None:
        tensor, start, stop = task
        parts[tensor].append(_squared_norm(tensor.load(start, stop, reader)))

    reader.run(work, ((tensor, *span) for tensor in spans for span in spans[tensor]), computes=True)
    return {tensor: sum(each) for tensor, each in parts.items()}


def same_values(left: LazyTensor, right: LazyTensor) -> bool:
    if left is right or left.shape != right.shape:
        return left is right
    with Reader(checksums=False) as reader:
        for start in range(0, left.numel, BLOCK_ELEMENTS):
            if _difference(left, right, start, min(start + BLOCK_ELEMENTS, left.numel), reader).elements:
                return False
    return True


def same_bits(left: LazyTensor, right: LazyTensor, start: int, stop: int, reader: Reader) -> bool:
    """Whether a span, which is not empty, is equal in both. It needs torch only if a tensor does."""
    with left.borrowed(start, stop, reader) as ours, right.borrowed(start, stop, reader) as theirs:
        return left.dtype == right.dtype and bool((ours == theirs).all())


def share_differing(left: LazyTensor, right: LazyTensor) -> float:
    """The fraction of a sample from the middle that differs by more than rounding to 16 bits."""
    import torch

    length = min(_SAMPLE, left.numel)
    start = (left.numel - length) // 2
    with Reader(checksums=False) as reader:
        ours, theirs = (tensor.load(start, start + length, reader, torch.float32) for tensor in (left, right))
    return float((~torch.isclose(ours, theirs, rtol=2**-7, atol=1e-7)).sum()) / max(length, 1)
