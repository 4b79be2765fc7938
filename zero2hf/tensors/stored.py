"""Tensors that lie in files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from zero2hf.tensors.dtypes import UINT8, DType
from zero2hf.tensors.lazy import LazyTensor, Loader
from zero2hf.tensors.storage import Read, Storage

if TYPE_CHECKING:
    import torch


class _InFiles(LazyTensor):
    __slots__ = ()

    def fill(self, start: int, out: torch.Tensor, loader: Loader) -> None:
        import torch

        done, wanted = 0, len(out)
        for read in self.reads(start, start + wanted):
            data = loader.read(read)
            # What a read brings beyond the span is padding.
            if count := min(len(data) // self.dtype.itemsize, wanted - done):
                target = out if count == wanted else out[done : done + count]
                target.copy_(torch.frombuffer(data, dtype=self.dtype.as_torch, count=count))
                done += count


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
