"""Tensors that lie in files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from zero2hf.tensors.bits import Bits
from zero2hf.tensors.dtypes import UINT8, DType
from zero2hf.tensors.lazy import LazyTensor, Loader, Read, Storage


class _InFiles(LazyTensor):
    """A tensor whose values are the bytes of its reads, end to end."""

    __slots__ = ()

    def __init__(self, dtype: DType, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape, needs_torch=False)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        rest = out.data.cast("B")
        for read in self.reads(start, start + len(out)):
            nbytes = read.nbytes * len(read.storages)
            if nbytes <= len(rest):
                loader.read(read, rest[:nbytes])
            else:  # what it brings beyond the span is padding
                with loader.borrow(nbytes) as padded:
                    loader.read(read, padded)
                    rest[:] = padded[: len(rest)]
            rest = rest[nbytes:]


class Stored(_InFiles):
    """A contiguous tensor that starts `offset` elements into one storage."""

    __slots__ = ("offset", "storage")

    def __init__(self, storage: Storage, dtype: DType, shape: Sequence[int], offset: int = 0) -> None:
        super().__init__(dtype, shape)
        if offset < 0 or (offset + self.numel) * dtype.itemsize > storage.nbytes:
            raise ValueError(f"a tensor reaches beyond its storage {storage.name}")
        self.storage, self.offset = storage, offset

    @staticmethod
    def of_bytes(storage: Storage) -> Stored:
        return Stored(storage, UINT8, (storage.nbytes,))

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        itemsize = self.dtype.itemsize
        yield Read((self.storage,), (self.offset + start) * itemsize, (stop - start) * itemsize)


class Striped(_InFiles):
    """A tensor cut into equal stripes, one at `offset` in each storage: how ZeRO-3 keeps a parameter."""

    __slots__ = ("offset", "storages", "stripe")

    def __init__(self, storages: tuple[Storage, ...], dtype: DType, shape: Sequence[int], offset: int) -> None:
        super().__init__(dtype, shape)
        self.storages, self.offset = storages, offset
        self.stripe = -(-self.numel // len(storages))

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        if stop == self.numel:
            # With the padding, neighbours' reads touch: they can be merged and leave no gap in the CRC.
            stop = self.stripe * len(self.storages)
        itemsize = self.dtype.itemsize
        while start < stop:
            rank, inside = divmod(start, self.stripe)
            length = min(self.stripe - inside, stop - start)
            ranks = (stop - start) // self.stripe if length == self.stripe else 1
            yield Read(self.storages[rank : rank + ranks], (self.offset + inside) * itemsize, length * itemsize)
            start += ranks * length
