"""The weighted mean of tensors, rounded once."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from zero2hf.tensors import lazy
from zero2hf.tensors.bits import Bits
from zero2hf.tensors.dtypes import FLOAT32, FLOAT64, DType
from zero2hf.tensors.lazy import LazyTensor, Loader, Read, cast

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray


class Mean(LazyTensor):
    """`sum(c * x) / sum(c)`, computed in float64 in the order given, and ready to be cast to `final`.

    Rounding to float32 and then to 16 bits would round twice, which is wrong wherever the first lands on a tie.
    So for a 16-bit `final` it rounds to odd, which never does.
    """

    __slots__ = ("_terms", "_to_odd", "_total")

    def __init__(self, tensors: Sequence[LazyTensor], coefficients: Sequence[float], final: DType) -> None:
        wide = [tensor if tensor.dtype == FLOAT64 else cast(tensor, FLOAT32) for tensor in tensors]
        super().__init__(FLOAT64 if final == FLOAT64 else FLOAT32, wide[0].shape, any(t.needs_torch for t in wide))
        self._terms, self._total = list(zip(wide, coefficients, strict=True)), math.fsum(coefficients)
        self._to_odd = final.itemsize < FLOAT32.itemsize

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The sums of a whole block would not stay in cache."""
        step = max(1, lazy.BLOCK_ELEMENTS // 4)
        return ((first, min(first + step, stop)) for first in range(start, stop, step))

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        for first, last in self._pieces(start, stop):
            for tensor, _ in self._terms:
                yield from tensor.reads(first, last)

    def _sum(self, start: int, out: NDArray[numpy.float64], loader: Loader) -> None:
        import numpy

        out[:] = -0.0  # adding to it changes nothing, not even the sign of a zero
        for tensor, coefficient in self._terms:
            with tensor.borrowed(start, start + len(out), loader) as bits:
                values = bits.view(f"f{bits.itemsize}")
                out += values if coefficient == 1 else numpy.multiply(values, coefficient, dtype=numpy.float64)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        import numpy

        for first, last in self._pieces(start, start + len(out)):
            bits = out[first - start : last - start]
            values = bits.view(f"f{bits.itemsize}")
            with loader.borrow(len(bits) * FLOAT64.itemsize) as memory, numpy.errstate(all="ignore"):
                exact = numpy.frombuffer(memory, numpy.float64)
                self._sum(first, exact, loader)
                exact /= self._total
                numpy.copyto(values, exact, casting="same_kind")
                if self._to_odd:
                    above, below = values > exact, values < exact
                    is_inexact = above | below
                    bits -= is_inexact & (above != numpy.signbit(values))  # where it was rounded away from zero
                    bits |= is_inexact
