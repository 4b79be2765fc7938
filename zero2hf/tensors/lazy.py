"""`LazyTensor`, the records that say where its bytes lie, and the cast."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from zero2hf.tensors.bits import Bits, as_tensor, bits_in, bits_of
from zero2hf.tensors.casts import convert, converts_with_torch
from zero2hf.tensors.dtypes import DType

if TYPE_CHECKING:
    import torch

Shape = tuple[int, ...]

# The unit of work: small enough to stay in cache between the read, the checks and the write.
BLOCK_ELEMENTS = 2**20


@dataclass(frozen=True, eq=False, slots=True)
class SourceFile:
    """A file as it was when its metadata was read."""

    path: Path
    size: int
    modified_ns: int
    inode: int


@dataclass(frozen=True, eq=False, slots=True)
class Storage:
    """A run of bytes in a file, and their CRC-32 if the file records one."""

    file: SourceFile
    name: str
    offset: int
    nbytes: int
    crc: int | None = None


class Read(NamedTuple):
    """The same range of each storage. The results lie end to end, in the order of `storages`."""

    storages: tuple[Storage, ...]
    offset: int
    nbytes: int


class Loader(Protocol):
    """What the engine offers a tensor that is being filled."""

    def read(self, read: Read, out: memoryview) -> object:
        """Put the bytes into `out`, which has just their length."""

    def borrow(self, nbytes: int) -> AbstractContextManager[memoryview]:
        """Memory for the length of a `with`."""

    def whole(self, tensor: LazyTensor) -> torch.Tensor:
        """All of a small tensor that many blocks need. It is shared: do not change it."""


class LazyTensor(ABC):
    """An immutable tensor that is addressed by spans of its elements in row-major order.

    Two names are tied exactly when they map to the same object.
    """

    __slots__ = ("dtype", "needs_torch", "numel", "shape")

    def __init__(self, dtype: DType, shape: Sequence[int], needs_torch: bool = True) -> None:
        self.dtype, self.needs_torch = dtype, needs_torch
        self.shape: Shape = tuple(shape)
        self.numel = math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @abstractmethod
    def reads(self, start: int, stop: int) -> Iterator[Read]:
        """The reads that filling the span [start, stop) makes. The span is not empty."""

    @abstractmethod
    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        """Put the span that begins at `start` into `out`, which is not empty."""

    def source_of(self, start: int, length: int) -> tuple[LazyTensor, int] | None:
        """The tensor that a span is copied from in one run, and where it starts there."""
        return None

    @contextmanager
    def borrowed(self, start: int, stop: int, loader: Loader) -> Iterator[Bits]:
        """A span that is not empty, in memory that the caller may change."""
        with loader.borrow((stop - start) * self.dtype.itemsize) as data:
            bits = bits_in(data, self.dtype)
            self.fill(start, bits, loader)
            yield bits

    def load(self, start: int, stop: int, loader: Loader, dtype: torch.dtype | None = None) -> torch.Tensor:
        import torch

        out = torch.empty(stop - start, dtype=dtype or self.dtype.as_torch, device="cpu")
        if stop > start and out.dtype == self.dtype.as_torch:
            self.fill(start, bits_of(out), loader)
        elif stop > start:
            with self.borrowed(start, stop, loader) as bits:
                out.copy_(as_tensor(bits, self.dtype))
        return out


class Cast(LazyTensor):
    """`source.to(dtype)`."""

    __slots__ = ("source",)

    def __init__(self, source: LazyTensor, dtype: DType) -> None:
        super().__init__(dtype, source.shape, source.needs_torch or converts_with_torch(source.dtype, dtype))
        self.source = source

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        return self.source.reads(start, stop)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        self.fill_and_check(start, out, loader)

    def fill_and_check(self, start: int, out: Bits, loader: Loader) -> bool:
        """`fill`, which learns on the way whether all values are finite."""
        source = self.source
        with loader.borrow(len(out) * source.dtype.itemsize) as data:
            source.fill(start, bits := bits_in(data, source.dtype), loader)
            return convert(bits, source.dtype, out, self.dtype)


def cast(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    """`tensor` as `dtype`. Integers, booleans and quantised codes stay as they are."""
    if tensor.dtype == dtype or not (tensor.dtype.castable and dtype.castable):
        return tensor
    return Cast(tensor, dtype)
