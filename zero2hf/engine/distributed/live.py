"""Fills tensors from the memory of all processes, in the lockstep rounds that files are written in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import torch

from zero2hf.engine.blocks import Block
from zero2hf.engine.distributed.group import Group, PeerLost
from zero2hf.engine.distributed.remote_reads import Request, SharingReader
from zero2hf.tensors import LazyTensor, Storage, lazy
from zero2hf.tensors.bits import bits_of

_BLOCKS_IN_A_ROUND = 16
_BLOCKS_SERVED = 128  # a process may have to answer all the others at once


class MemoryReader(SharingReader):
    """Reads this process's tensors. It uses only the caller's thread, so copies from a GPU stay on its stream."""

    def __init__(self, holders: Mapping[Storage, int], rank: int) -> None:
        super().__init__(1, list(holders))
        self._holders, self._rank = holders, rank
        self.memory: Mapping[Storage, torch.Tensor] = {}  # flat

    def sees(self, storage: Storage) -> bool:
        return self._holders[storage] == self._rank

    def _holder_of(self, storage: Storage) -> int:
        return self._holders[storage]

    def _read_own(self, storage: Storage, offset: int, out: memoryview) -> None:
        flat = self.memory[storage]
        target = torch.frombuffer(out, dtype=flat.dtype)
        target.copy_(flat[offset // flat.itemsize :][: len(target)])


def _rounds(tensors: Sequence[LazyTensor], processes: int) -> list[list[Block]]:
    room = max(1, min(_BLOCKS_IN_A_ROUND, _BLOCKS_SERVED // processes)) * lazy.BLOCK_ELEMENTS
    rounds: list[list[Block]] = []
    left = 0
    for number, tensor in enumerate(tensors):
        for start in range(0, tensor.numel, lazy.BLOCK_ELEMENTS):
            stop = min(start + lazy.BLOCK_ELEMENTS, tensor.numel)
            if stop - start > left:
                rounds.append([])
                left = room
            rounds[-1].append(Block(number, start, stop))
            left -= stop - start
    return rounds


class Delivery:
    """The plan of who sends what. All processes make one at once, each with the tensors that it wants."""

    def __init__(self, tensors: Mapping[str, LazyTensor], group: Group, reader: MemoryReader) -> None:
        self._names, self._tensors = list(tensors), list(tensors.values())
        self._group, self._reader = group, reader
        rounds = _rounds(self._tensors, group.size)
        self._rounds = rounds + [[]] * (max(group.gather(len(rounds))) - len(rounds))
        self._requests = [self._requests_for(blocks) for blocks in self._rounds]
        by_holder = [[requests[holder] for requests in self._requests] for holder in range(group.size)]
        self._asked: list[Sequence[list[Request]]] = list(zip(*group.exchange_objects(by_holder), strict=True))

    def _requests_for(self, blocks: Sequence[Block]) -> list[list[Request]]:
        reads = (read for number, start, stop in blocks for read in self._tensors[number].reads(start, stop))
        return self._reader.requests(((read, None) for read in reads), self._group.size)

    def _exchange(self, index: int) -> None:
        answers, parts = self._reader.room_for(self._asked[index])
        for part in parts:
            self._reader.answer(*part)
        self._reader.receive(self._requests[index], self._group.exchange(answers))

    def run(self, device: torch.device) -> Iterator[tuple[str, torch.Tensor] | None]:
        """Yield each tensor, but first `None`: a generator that was never started cannot act on being closed."""
        done = 0
        try:
            yield None
            for blocks in self._rounds:
                self._exchange(done)
                done += 1
                for number, start, stop in blocks:
                    tensor = self._tensors[number]
                    if start == 0:
                        out = torch.empty(tensor.numel, dtype=tensor.dtype.as_torch, device="cpu")
                    tensor.fill(start, bits_of(out[start:stop]), self._reader)
                    if stop == tensor.numel:
                        yield self._names[number], out.view(tensor.shape).to(device)
        except GeneratorExit:  # the others still need what this process holds
            with suppress(PeerLost):
                for index in range(done, len(self._rounds)):
                    self._exchange(index)
            raise
        finally:
            self._reader.receive([], [])
            self._reader.close()
