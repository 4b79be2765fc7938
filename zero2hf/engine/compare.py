"""Compares the values of lazy tensors."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

from zero2hf.engine.blocks import Block, for_each_block
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import Advance
from zero2hf.engine.reader import Reader
from zero2hf.tensors import BLOCK_ELEMENTS, LazyTensor

_SAMPLE = 4096


class Difference(NamedTuple):
    elements: int  # how many differ
    largest: float  # infinite where only one side is NaN


def _difference(left: LazyTensor, right: LazyTensor, start: int, stop: int, reader: Reader) -> Difference:
    import torch

    ours, theirs = left.load(start, stop, reader), right.load(start, stop, reader)
    if ours.dtype == theirs.dtype and torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
        return Difference(0, 0.0)
    if ours.dtype != theirs.dtype or (ours.is_floating_point() and not left.dtype.castable):
        ours, theirs = ours.double(), theirs.double()
    differing = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    wide = torch.complex128 if ours.is_complex() else torch.float64
    distances = (ours.to(wide) - theirs.to(wide))[differing].abs().nan_to_num(math.inf, math.inf)
    return Difference(len(distances), float(distances.max()) if len(distances) else 0.0)


def compare(pairs: Sequence[tuple[LazyTensor, LazyTensor]], reader: Reader, advance: Advance) -> list[Difference]:
    """How the tensors of each pair differ. They have the same shape."""
    load_torch()
    differences, lock = [Difference(0, 0.0)] * len(pairs), threading.Lock()

    def work(block: Block) -> None:
        left, right = pairs[block.number]
        found = _difference(left, right, block.start, block.stop, reader)
        with lock:
            so_far = differences[block.number]
            differences[block.number] = Difference(so_far.elements + found.elements, max(so_far.largest, found.largest))
        advance((block.stop - block.start) * left.dtype.itemsize)

    for_each_block([left for left, _ in pairs], reader, work)
    return differences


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
