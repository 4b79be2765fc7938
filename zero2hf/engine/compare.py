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


class Gap(NamedTuple):
    elements: int  # how many differ
    largest: float  # infinite where only one side is NaN


def _gap(left: LazyTensor, right: LazyTensor, start: int, stop: int, reader: Reader) -> Gap:
    import torch

    ours, theirs = left.load(start, stop, reader), right.load(start, stop, reader)
    if ours.dtype == theirs.dtype and torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
        return Gap(0, 0.0)
    if ours.dtype != theirs.dtype or (ours.is_floating_point() and not left.dtype.castable):
        ours, theirs = ours.double(), theirs.double()
    differing = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
    wide = torch.complex128 if ours.is_complex() else torch.float64
    distances = (ours.to(wide) - theirs.to(wide))[differing].abs().nan_to_num(math.inf, math.inf)
    return Gap(len(distances), float(distances.max()) if len(distances) else 0.0)


def compare(pairs: Sequence[tuple[LazyTensor, LazyTensor]], reader: Reader, advance: Advance) -> list[Gap]:
    """The tensors of each pair have the same shape."""
    load_torch()
    gaps, lock = [Gap(0, 0.0)] * len(pairs), threading.Lock()

    def work(block: Block) -> None:
        left, right = pairs[block.number]
        gap = _gap(left, right, block.start, block.stop, reader)
        with lock:
            so_far = gaps[block.number]
            gaps[block.number] = Gap(so_far.elements + gap.elements, max(so_far.largest, gap.largest))
        advance((block.stop - block.start) * left.dtype.itemsize)

    for_each_block([left for left, _ in pairs], reader, work)
    return gaps


def same_values(left: LazyTensor, right: LazyTensor) -> bool:
    if left is right or left.shape != right.shape:
        return left is right
    with Reader(checksums=False) as reader:
        starts = range(0, left.numel, BLOCK_ELEMENTS)
        return not any(_gap(left, right, s, min(s + BLOCK_ELEMENTS, left.numel), reader).elements for s in starts)


def same_bits(left: LazyTensor, right: LazyTensor, start: int, stop: int, reader: Reader) -> bool:
    """Of a span that is not empty. It needs torch only if a tensor does."""
    with left.borrowed(start, stop, reader) as ours, right.borrowed(start, stop, reader) as theirs:
        return left.dtype == right.dtype and bool((ours == theirs).all())


def share_differing(left: LazyTensor, right: LazyTensor) -> float:
    """Of a sample from the middle, allowing for either side having been rounded to 16 bits."""
    import torch

    length = min(_SAMPLE, left.numel)
    start = (left.numel - length) // 2
    with Reader(checksums=False) as reader:
        ours, theirs = (tensor.load(start, start + length, reader, torch.float32) for tensor in (left, right))
    return float((~torch.isclose(ours, theirs, rtol=2**-7, atol=1e-7)).sum()) / max(length, 1)
