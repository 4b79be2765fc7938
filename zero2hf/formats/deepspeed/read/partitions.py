"""ZeRO's partition arithmetic: from each rank's flat tensor back to whole parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from zero2hf.tensors import Constant, LazyTensor, Shape, Stored, Striped, join, narrow, reshape


class RankSlice(NamedTuple):
    """The run of a parameter that one rank holds."""

    rank: int
    start: int  # in the parameter
    values: LazyTensor


class WrongLength(ValueError):
    """A rank's flat tensor does not fit the parameters' shapes."""

    def __init__(self, rank: int, found: int, expected: int) -> None:
        super().__init__(f"it holds {found:,} elements where the parameters' shapes call for {expected:,}")
        self.rank = rank


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _flat(tensor: LazyTensor) -> LazyTensor:
    return reshape(tensor, (tensor.numel,))


def even_share(total: int, ranks: int) -> int:
    """The length of each rank's flat tensor at stages 1 and 2, with its padding."""
    return 2 * _ceil_div(total, 2 * ranks)


def split_end_to_end(
    flats: Sequence[LazyTensor], shapes: Mapping[str, Shape], paddings: Sequence[int] = ()
) -> Iterator[tuple[str, list[RankSlice]]]:
    """Stages 1 and 2: the parameters lie end to end, and the ranks share that run in equal, even parts."""
    sizes = [math.prod(shape) for shape in shapes.values()]
    paddings = paddings or [0] * len(sizes)
    total = sum(sizes) + sum(paddings)
    share = even_share(total, len(flats))
    for rank, flat in enumerate(flats):
        used = min(max(total - rank * share, 0), share)
        if not used <= flat.numel <= share:  # some writers leave the padding in
            raise WrongLength(rank, flat.numel, used)
    flats = [_flat(flat) for flat in flats]
    first = 0
    for name, size, padding in zip(shapes, sizes, paddings, strict=True):
        slices = []
        for rank in range(first // share, _ceil_div(first + size, share)) if size else ():
            low, high = max(first, rank * share), min(first + size, (rank + 1) * share)
            slices.append(RankSlice(rank, low - first, narrow(flats[rank], 0, low - rank * share, high - low)))
        yield name, slices
        first += size + padding


def assemble(slices: Sequence[RankSlice], shape: Shape, like: LazyTensor) -> LazyTensor:
    """A parameter from its slices. One without elements takes the dtype of `like`."""
    return reshape(join([each.values for each in slices]), shape) if slices else Constant(like.dtype, shape)


def striped_length(shapes: Mapping[str, Shape], ranks: int) -> int:
    """The length of each rank's flat tensor at stage 3."""
    return sum(_ceil_div(math.prod(shape), ranks) for shape in shapes.values())


def split_striped(flats: Sequence[LazyTensor], shapes: Mapping[str, Shape]) -> Iterator[tuple[str, LazyTensor]]:
    """Stage 3: each parameter is padded and cut on its own, and has the same offset in every rank."""
    expected = striped_length(shapes, len(flats))
    for rank, flat in enumerate(flats):
        if flat.numel != expected:
            raise WrongLength(rank, flat.numel, expected)
    stored = [flat for flat in flats if isinstance(flat, Stored)]
    aligned = len(stored) == len(flats) and len({(flat.offset, flat.dtype) for flat in stored}) == 1
    storages = tuple(flat.storage for flat in stored)
    offset = 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        stripe = _ceil_div(size, len(flats))
        if aligned:
            yield name, Striped(storages, stored[0].dtype, shape, stored[0].offset + offset)
        else:
            padded = join([narrow(_flat(flat), 0, offset, stripe) for flat in flats])
            yield name, reshape(narrow(padded, 0, 0, size), shape)
        offset += stripe
