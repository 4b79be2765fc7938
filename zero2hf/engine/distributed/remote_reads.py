"""Bytes that another process reads and, where that is all they need, casts before they travel."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from zero2hf.engine.reader import BLOCK_BYTES, Reader
from zero2hf.tensors import DType, LazyTensor, Read, SourceFile, Storage, Stored, Striped
from zero2hf.tensors.join import Join
from zero2hf.tensors.lazy import Cast
from zero2hf.tensors.view import View

Narrowing = tuple[DType, DType] | None  # from the storage's dtype to the output's


class Request(NamedTuple):
    storage: int  # its number in the job
    offset: int
    nbytes: int
    narrowing: Narrowing

    @property
    def answer_bytes(self) -> int:
        return self.nbytes // self.narrowing[0].itemsize * self.narrowing[1].itemsize if self.narrowing else self.nbytes


def _only_rearranges(tensor: LazyTensor, dtype: DType) -> bool:
    if isinstance(tensor, View):
        return _only_rearranges(tensor.base, dtype)
    if isinstance(tensor, Join):
        return all(_only_rearranges(part, dtype) for part in tensor.parts)
    return isinstance(tensor, (Stored, Striped)) and tensor.dtype == dtype


def narrowing_of(tensor: LazyTensor) -> Narrowing:
    """Rounding commutes with moving values about, though not with arithmetic."""
    if isinstance(tensor, Cast) and tensor.dtype.itemsize < tensor.source.dtype.itemsize:
        return (tensor.source.dtype, tensor.dtype) if _only_rearranges(tensor.source, tensor.source.dtype) else None
    return None


def merge(requests: Iterable[Request]) -> Iterator[Request]:
    """The same bytes, each once, in as few requests as can be."""
    current = None
    for request in sorted(set(requests), key=lambda r: (r.storage, str(r.narrowing), r.offset)):
        same_source = current and (current.storage, current.narrowing) == (request.storage, request.narrowing)
        if current and same_source and request.offset <= current.offset + current.nbytes:
            current = current._replace(nbytes=max(current.nbytes, request.offset + request.nbytes - current.offset))
            continue
        if current:
            yield current
        current = request
    if current:
        yield current


def in_blocks(request: Request) -> Iterator[Request]:
    for start in range(0, request.nbytes, BLOCK_BYTES):
        yield request._replace(offset=request.offset + start, nbytes=min(BLOCK_BYTES, request.nbytes - start))


def _convert(source: memoryview, source_dtype: DType, target: memoryview, target_dtype: DType) -> None:
    torch.frombuffer(target, dtype=target_dtype.as_torch).copy_(torch.frombuffer(source, dtype=source_dtype.as_torch))


class SharingReader(Reader):
    """Reads the files that this process sees, and takes the rest from what its peers sent for this round."""

    def __init__(self, threads: int, twins: Mapping[SourceFile, SourceFile]) -> None:
        super().__init__(threads)
        self._twins = twins
        self._received: dict[tuple[Storage, Narrowing], tuple[list[int], list[memoryview]]] = {}
        self.block = threading.local()  # its `narrowing` is that of the block which the thread is filling

    def sees(self, storage: Storage) -> bool:
        return storage.file in self._twins

    def answer(self, storage: Storage, request: Request, out: memoryview) -> None:
        data = self.read(Read((storage,), request.offset, request.nbytes))
        if request.narrowing:
            _convert(data, request.narrowing[0], out, request.narrowing[1])
        else:
            out[:] = data

    def receive(self, answers: Iterable[tuple[Storage, Request, memoryview]]) -> None:
        """`answers` are in the order of `merge`, and replace those of the last round."""
        self._received = {}
        for storage, request, data in answers:
            offsets, buffers = self._received.setdefault((storage, request.narrowing), ([], []))
            offsets.append(request.offset)
            buffers.append(data)

    def _read_part(self, storage: Storage, offset: int, out: memoryview) -> None:
        if self.sees(storage):
            self._descriptors.read_into(self._twins[storage.file], storage.offset + offset, out)
            self._record(storage, offset, out)
            return
        narrowing: Narrowing = self.block.narrowing
        offsets, buffers = self._received[storage, narrowing]
        index = bisect_right(offsets, offset) - 1
        start = Request(0, 0, offset - offsets[index], narrowing).answer_bytes
        data = buffers[index][start : start + Request(0, 0, len(out), narrowing).answer_bytes]
        if narrowing:  # widening is exact, so rounding it again changes nothing
            _convert(data, narrowing[1], out, narrowing[0])
        else:
            out[:] = data
