"""One rank's flat tensor as a lazy tensor.

A thousand parameters on a thousand ranks are a million slices, so none is an object. They are worked out as arrays
for each block, and those that are neighbours in a source file are read as one.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from zero2hf.tensors import LazyTensor, Loader, Read, Storage, Stored, Striped
from zero2hf.tensors.bits import Bits

_WIDEST_GAP = 1024  # elements that are cheaper to read than to skip
_LONGEST_MERGED = 2**14  # a longer slice is worth a read of its own, straight into its place


class _Window(NamedTuple):
    """A span of one source, and the slices that are taken from it."""

    source: LazyTensor
    start: int
    stop: int
    slices: list[list[int]]  # the start in the source, the start in the block, and the length


class Slots:
    """Tensors of one dtype, each at the start of a slot. The slots lie end to end, and their rest is zero."""

    def __init__(self, tensors: Sequence[LazyTensor], lengths: Sequence[int]) -> None:
        import numpy

        self.dtype, self.needs_torch = tensors[0].dtype, any(tensor.needs_torch for tensor in tensors)
        self._sources: list[LazyTensor] = []
        firsts: dict[tuple[Storage, ...], int] = {}
        rows = []  # each tensor is cut into equal stripes, which lie at one offset in consecutive sources
        for tensor in tensors:
            if isinstance(tensor, Striped) and tensor.numel:
                if (first := firsts.setdefault(tensor.storages, len(self._sources))) == len(self._sources):
                    self._sources += [
                        Stored(s, self.dtype, (s.nbytes // self.dtype.itemsize,)) for s in tensor.storages
                    ]
                rows.append((tensor.numel, tensor.stripe, tensor.offset, first))
            else:
                rows.append((tensor.numel, tensor.numel, 0, len(self._sources)))
                self._sources.append(tensor)
        self._rows = numpy.array(rows, numpy.int64)
        self._edges = numpy.array([0, *accumulate(lengths)], numpy.int64)
        self.length = int(self._edges[-1])

    def windows(self, start: int, stop: int, stripe: int) -> Iterator[_Window]:
        """What fills [start, stop) when each slot begins `stripe` times its own length into its tensor."""
        import numpy

        edges = self._edges
        slots = numpy.arange(bisect_right(edges, start) - 1, min(bisect_left(edges, stop), len(self._rows)))
        left, right = edges[slots], edges[slots + 1]
        shift = stripe * (right - left) - left  # from a place in the slots to one in the slot's tensor
        low = numpy.maximum(left, start) + shift
        high = numpy.minimum(numpy.minimum(right, stop) + shift, self._rows[slots, 0])
        filled = low < high
        if not filled.any():
            return
        spans = numpy.column_stack([low, high, shift, self._rows[slots, 1:]])[filled]

        low, high, _, width, _, _ = spans.T
        counts = (high - 1) // width - low // width + 1
        low, high, shift, width, offset, first = spans.repeat(counts, 0).T
        number = low // width + numpy.arange(len(low)) - (counts.cumsum() - counts).repeat(counts)
        low, high = numpy.maximum(low, number * width), numpy.minimum(high, (number + 1) * width)
        pieces = numpy.column_stack([first + number, offset + low - number * width, low - shift - start, high - low])
        pieces = pieces[numpy.lexsort((pieces[:, 1], pieces[:, 0]))]

        source, at, _, length = pieces.T
        gaps, is_long = at[1:] - (at + length)[:-1], length > _LONGEST_MERGED
        apart = (source[1:] != source[:-1]) | (gaps < 0) | (gaps > _WIDEST_GAP) | is_long[1:] | is_long[:-1]
        slices = pieces[:, 1:].tolist()
        for begin, end in pairwise([0, *(apart.nonzero()[0] + 1).tolist(), len(slices)]):
            last, _, extent = slices[end - 1]
            yield _Window(self._sources[source[begin]], slices[begin][0], last + extent, slices[begin:end])


class Flat(LazyTensor):
    """`length` elements of `slots` from `offset` on, with each tensor's `stripe` in its slot."""

    __slots__ = ("offset", "slots", "stripe")

    def __init__(self, slots: Slots, length: int, offset: int = 0, stripe: int = 0) -> None:
        super().__init__(slots.dtype, (length,), slots.needs_torch)
        self.slots, self.offset, self.stripe = slots, offset, stripe

    def _windows(self, start: int, stop: int) -> Iterator[_Window]:
        return self.slots.windows(self.offset + start, self.offset + stop, self.stripe)

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        for window in self._windows(start, stop):
            yield from window.source.reads(window.start, window.stop)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        windows = list(self._windows(start, start + len(out)))
        if sum(length for window in windows for _, _, length in window.slices) < len(out):
            out[:] = 0
        for source, first, stop, slices in windows:
            if len(slices) == 1:
                _, target, length = slices[0]
                source.fill(first, out[target : target + length], loader)
                continue
            with source.borrowed(first, stop, loader) as values:
                for at, target, length in slices:
                    out[target : target + length] = values[at - first : at - first + length]
