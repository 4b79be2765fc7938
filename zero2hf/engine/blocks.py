"""Cuts tensors into blocks, and groups the blocks into tasks in the order of their sources."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from zero2hf.engine.reader import Reader, merge_factor
from zero2hf.tensors import LazyTensor, Read, Storage, Stored, lazy

_BLOCKS_IN_A_TASK = 4096
_MANY_RANKS = 128
_MERGED_BYTES_PER_ELEMENT = 8  # what `Reader.prefetch` has room for, for each element of a full block
_SHORT_READ_BYTES = 2**15  # Python takes longer over one than the kernel does


class Block(NamedTuple):
    """A span of one tensor: the unit that is read, checked and written at once."""

    number: int  # of its tensor
    start: int
    stop: int


def reads_of(tensors: Iterable[LazyTensor]) -> Iterator[Read]:
    return (read for tensor in tensors if tensor.numel for read in tensor.reads(0, tensor.numel))


def storages_of(tensors: Iterable[LazyTensor]) -> list[Storage]:
    """Every storage that `tensors` draw on, in a fixed order."""
    groups = {id(read.storages): read.storages for read in reads_of(tensors)}  # hashing one visits every rank
    return list(dict.fromkeys(chain.from_iterable(groups.values())))


def known_crc(tensor: LazyTensor) -> int | None:
    """The CRC of a tensor that is a whole storage. The reader checks it, so it need not be computed again."""
    return tensor.storage.crc if isinstance(tensor, Stored) and tensor.nbytes == tensor.storage.nbytes else None


def _source_position(tensor: LazyTensor) -> tuple[str, int]:
    read = next(tensor.reads(0, 1), None)
    return (str(read.storages[0].file.path), read.storages[0].offset + read.offset) if read else ("", 0)


def _block_length(tensor: LazyTensor) -> int:
    """Whole rows where they fit, so that arithmetic on rows is not repeated at the seams."""
    if isinstance(tensor, Stored) and tensor.dtype.itemsize == 1:
        return 4 * lazy.BLOCK_ELEMENTS
    row = math.prod(tensor.shape[1:])
    return lazy.BLOCK_ELEMENTS // row * row or lazy.BLOCK_ELEMENTS


def _cost_of(tensor: LazyTensor, start: int, stop: int) -> int:
    """A block's share of a task, in elements. On many ranks calls cost more than bytes, so more make a task."""
    if stop - start == tensor.numel and (read := next(tensor.reads(start, stop), None)):
        nbytes = read.nbytes * len(read.storages)  # with the padding, which may be most of it
        if len(read.storages) >= _MANY_RANKS:
            return max(-(-nbytes // _MERGED_BYTES_PER_ELEMENT), tensor.numel // 4) // merge_factor(len(read.storages))
    return stop - start


def tasks_of(tensors: Sequence[LazyTensor]) -> Iterator[list[Block]]:
    """The blocks of `tensors`, grouped so that each task is about one full block of work."""
    filled = [number for number, tensor in enumerate(tensors) if tensor.numel]
    task: list[Block] = []
    total = 0
    for number in sorted(filled, key=lambda number: _source_position(tensors[number])):
        numel, length = tensors[number].numel, _block_length(tensors[number])
        for start in range(0, numel, length):
            stop = min(start + length, numel)
            cost = _cost_of(tensors[number], start, stop)
            if task and (total + cost > lazy.BLOCK_ELEMENTS or len(task) == _BLOCKS_IN_A_TASK):
                yield task
                task, total = [], 0
            task.append(Block(number, start, stop))
            total += cost
    if task:
        yield task


def _reads_of_task(tensors: Sequence[LazyTensor], task: list[Block]) -> Iterator[Read]:
    return (read for number, start, stop in task for read in tensors[number].reads(start, stop))


def run_task(
    task: list[Block],
    tensors: Sequence[LazyTensor],
    reader: Reader,
    work: Callable[[Block], None],
    merge_reads: bool = True,
) -> None:
    """Call `work` for each block of a task, after fetching their neighbouring reads as one."""
    reader.prefetch(_reads_of_task(tensors, task) if merge_reads and len(task) > 1 else ())
    for block in task:
        work(block)


def _thinly_spread_over(tensors: Sequence[LazyTensor]) -> int:
    """The number of ranks, if they are many and most of the work is short reads from each. Otherwise 0."""
    reads = [read for tensor in tensors if tensor.numel and (read := next(tensor.reads(0, tensor.numel), None))]
    calls = [len(read.storages) for read in reads]
    is_thin = sum(tensor.nbytes for tensor in tensors) < _SHORT_READ_BYTES * sum(calls)
    return max(calls) if is_thin and max(calls) >= _MANY_RANKS else 0


def for_each_block(tensors: Sequence[LazyTensor], reader: Reader, work: Callable[[Block], None]) -> None:
    """Call `work` on the reader's threads. The blocks do not depend on how many there are."""
    computes = any(tensor.needs_torch for tensor in tensors)
    reads = partial(_reads_of_task, tensors)
    reader.run(
        lambda task: run_task(task, tensors, reader, work),
        tasks_of(tensors),
        computes,
        reads,
        _thinly_spread_over(tensors),
    )
