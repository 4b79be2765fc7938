"""Bytes that another process reads and, where that is all they need, casts before they travel."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from zero2hf.containers.bundle import read_storage
from zero2hf.engine.reader import BLOCK_BYTES, Reader
from zero2hf.errors import CheckpointError
from zero2hf.tensors import DType, LazyTensor, Read, SourceFile, Storage, Stored, Striped
from zero2hf.tensors.bits import bits_in
from zero2hf.tensors.casts import convert
from zero2hf.tensors.join import Join
from zero2hf.tensors.lazy import Cast
from zero2hf.tensors.view import View

Narrowing = tuple[DType, DType] | None  # from the storage's dtype to the output's


def _narrowed(nbytes: int, narrowing: Narrowing) -> int:
    return nbytes // narrowing[0].itemsize * narrowing[1].itemsize if narrowing else nbytes


class Request(NamedTuple):
    """A range of a storage that one process asks of another."""

    storage: int  # its number in the list that all processes share
    offset: int
    nbytes: int
    narrowing: Narrowing

    @property
    def answer_bytes(self) -> int:
        return _narrowed(self.nbytes, self.narrowing)


def _only_rearranges(tensor: LazyTensor, dtype: DType) -> bool:
    if isinstance(tensor, View):
        return _only_rearranges(tensor.base, dtype)
    if isinstance(tensor, Join):
        return all(_only_rearranges(part, dtype) for part in tensor.parts)
    return isinstance(tensor, (Stored, Striped)) and tensor.dtype == dtype


def narrowing_of(tensor: LazyTensor) -> Narrowing:
    """The cast that may be done before the bytes travel: it commutes with moving values, not with arithmetic."""
    if isinstance(tensor, Cast) and tensor.dtype.itemsize < tensor.source.dtype.itemsize:
        return (tensor.source.dtype, tensor.dtype) if _only_rearranges(tensor.source, tensor.source.dtype) else None
    return None


def _merge(requests: Iterable[Request]) -> Iterator[Request]:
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


def _in_blocks(request: Request) -> Iterator[Request]:
    for start in range(0, request.nbytes, BLOCK_BYTES):
        yield request._replace(offset=request.offset + start, nbytes=min(BLOCK_BYTES, request.nbytes - start))


def _end_to_end(requests: Sequence[Request], data: memoryview) -> Iterator[tuple[Request, memoryview]]:
    edges = [0, *accumulate(request.answer_bytes for request in requests)]
    return ((request, data[edges[index] : edges[index + 1]]) for index, request in enumerate(requests))


class _CurrentBlock(threading.local):
    narrowing: Narrowing = None


class NodeReader(Reader):
    """Reads the files on this node's disks, and takes the rest from what its peers sent for this round.

    Lists by process go through `Group.exchange`: a process's `requests` are what the others are `asked`.
    """

    looks_ahead = False  # what follows may be another process's

    def __init__(
        self,
        threads: int,
        storages: Sequence[Storage],
        local: Mapping[SourceFile, SourceFile],
        holders: Mapping[SourceFile, int | None],
    ) -> None:
        """All processes list the same `storages` in the same order. `local` gives each source as this node sees it."""
        super().__init__(threads)
        self._own_files, self._holders = local, holders
        self._storages = storages
        self.numbers = {storage: number for number, storage in enumerate(storages)}
        self._received: dict[tuple[Storage, Narrowing], tuple[list[int], list[memoryview]]] = {}
        self.block = _CurrentBlock()  # the one that this thread is filling

    def sees(self, storage: Storage) -> bool:
        return storage.file in self._own_files

    def _holder_of(self, storage: Storage) -> int:
        if (holder := self._holders[storage.file]) is None:
            raise CheckpointError(f"{storage.file.path} changed or vanished. Run again once nothing writes to it.")
        return holder

    def requests(self, reads: Iterable[tuple[Read, Narrowing]], processes: int) -> list[list[Request]]:
        """What to ask of each process for `reads`."""
        wanted: list[list[Request]] = [[] for _ in range(processes)]
        for read, narrowing in reads:
            for storage in (storage for storage in read.storages if not self.sees(storage)):
                request = Request(self.numbers[storage], read.offset, read.nbytes, narrowing)
                wanted[self._holder_of(storage)].append(request)
        return [list(_merge(requests)) for requests in wanted]

    @staticmethod
    def room_for(asked: Sequence[list[Request]]) -> tuple[list[memoryview], list[tuple[Request, memoryview]]]:
        """An empty answer for each process, and its parts for `answer` to fill."""
        answers = [memoryview(bytearray(sum(request.answer_bytes for request in requests))) for requests in asked]
        blocks = ([block for request in requests for block in _in_blocks(request)] for requests in asked)
        return answers, [part for pair in zip(blocks, answers, strict=True) for part in _end_to_end(*pair)]

    def answer(self, request: Request, out: memoryview) -> None:
        read = Read((self._storages[request.storage],), request.offset, request.nbytes)
        if request.narrowing:
            wide, narrow = request.narrowing
            convert(bits_in(self.read(read), wide), wide, bits_in(out, narrow), narrow)
        else:
            self.read(read, out)

    def receive(self, requests: Sequence[list[Request]], answers: Sequence[memoryview]) -> None:
        """Keep this round's answers in place of the last."""
        self._received = {}
        for request, data in (part for pair in zip(requests, answers, strict=True) for part in _end_to_end(*pair)):
            offsets, buffers = self._received.setdefault((self._storages[request.storage], request.narrowing), ([], []))
            offsets.append(request.offset)
            buffers.append(data)

    def _read_part(self, storage: Storage, offset: int, out: memoryview) -> None:
        if self.sees(storage):
            read_storage(self._own_files[storage.file], storage, offset, out, self._descriptors.read_into)
            self._record(storage, offset, out)
            return
        narrowing = self.block.narrowing
        offsets, buffers = self._received[storage, narrowing]
        index = bisect_right(offsets, offset) - 1
        start = _narrowed(offset - offsets[index], narrowing)
        data = buffers[index][start : start + _narrowed(len(out), narrowing)]
        if narrowing:  # widening is exact, so rounding it again changes nothing
            wide, narrow = narrowing
            convert(bits_in(data, narrow), narrow, bits_in(out, wide), wide)
        else:
            out[:] = data
