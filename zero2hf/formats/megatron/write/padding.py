"""The rows that fill an embedding up. Megatron's softmax runs over them too, so they must take no probability.

Zeros would: their logit is 0, and GPT-2's real ones are about -60. The logit of a mean row is the mean of the rows'
logits, so it gets less probability than those rows do on average. The last rows are a vocabulary's rarest tokens.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from zero2hf.core.parallel import with_rows
from zero2hf.tensors import BFLOAT16, BLOCK_ELEMENTS, FLOAT32, LazyTensor, Loader, Read, cast, join
from zero2hf.tensors.bits import Bits
from zero2hf.tensors.lazy import Cast

_AVERAGED_ROWS = 1024


class _MeanRows(LazyTensor):
    """`count` copies of the mean of a tensor's last rows."""

    __slots__ = ("_source", "_spans", "_width")

    def __init__(self, source: LazyTensor, count: int) -> None:
        dtype = FLOAT32 if source.dtype == BFLOAT16 else source.dtype  # NumPy has the others, and torch is slow to load
        self._source, self._width = cast(source, dtype), math.prod(source.shape[1:])
        super().__init__(dtype, (count, *source.shape[1:]), self._source.needs_torch)
        first = max(0, source.shape[0] - _AVERAGED_ROWS) * self._width
        step = max(1, BLOCK_ELEMENTS // self._width) * self._width
        self._spans = [(start, min(start + step, source.numel)) for start in range(first, source.numel, step)]

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        for span in self._spans:
            yield from self._source.reads(*span)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        import numpy

        total, floats = numpy.zeros(self._width, numpy.float64), f"f{self.dtype.itemsize}"
        for span in self._spans:
            with self._source.borrowed(*span, loader) as bits, numpy.errstate(invalid="ignore"):
                total += bits.view(floats).reshape(-1, self._width).sum(0, numpy.float64)
        mean = (total / min(self._source.shape[0], _AVERAGED_ROWS)).astype(floats)
        out.view(floats)[:] = numpy.resize(numpy.roll(mean, -start), len(out))


def padded(tensor: LazyTensor, rows: int) -> LazyTensor:
    """Cut off, or filled up."""
    missing = rows - tensor.shape[0]
    if missing <= 0 or not tensor.dtype.castable:  # quantised codes have no mean
        return with_rows(tensor, rows)
    if isinstance(tensor, Cast):  # rounding comes last, or `verify` would arrive at another mean
        return cast(padded(tensor.source, rows), tensor.dtype)
    return join([tensor, cast(_MeanRows(tensor, missing), tensor.dtype)])
