"""Performs the reads that lazy tensors describe, and checks their CRCs."""

from __future__ import annotations

import mmap
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from typing import TYPE_CHECKING

from zero2hf.containers.bundle import read_storage
from zero2hf.engine.checksums import CrcRun, RunningCrc
from zero2hf.engine.fetching import Fetcher
from zero2hf.engine.pool import THREADS, Task, map_in_order, run_all, stacks_are_limited
from zero2hf.engine.progress import Advance
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.descriptors import Descriptors
from zero2hf.filesystems.files import damaged, require_unchanged
from zero2hf.tensors import BLOCK_ELEMENTS, LazyTensor, Read, SourceFile, Storage

if TYPE_CHECKING:
    import torch

BLOCK_BYTES = 4 * BLOCK_ELEMENTS
_READS_IN_FLIGHT = 8  # for each thread, on slow storage
_LEAST_RANKS_FOR_HELPERS = 4  # ranks in one read
_MOST_HELPERS = 112
_WHOLE_TENSORS_BYTES = 64 * 2**20
_WHOLE_TENSORS_MOST = 64
_WHOLE_TENSORS_KEPT = 8  # however large: one block of a merge needs several at once


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.by_use: dict[str, memoryview] = {}
        self.prefetched: dict[Read, tuple[memoryview, int, int]] = {}  # data, row length, start in a row


def merge_factor(ranks: int) -> int:
    """How many times larger merged reads may be, with as many times fewer threads. Each visits every rank."""
    return min(max(ranks // 2048, 1), 8)


def _allocate(nbytes: int) -> memoryview:
    """Fresh pages. Unlike a bytearray's, they are first touched without the GIL, and go back to the system at once."""
    return memoryview(mmap.mmap(-1, max(nbytes, BLOCK_BYTES // 4), mmap.MAP_PRIVATE))


class _Loan:
    """A class, since every block takes one and `contextmanager` costs five times as much."""

    __slots__ = ("_memory", "_nbytes", "_spare")

    def __init__(self, spare: list[memoryview], nbytes: int) -> None:
        self._spare, self._nbytes = spare, nbytes

    def __enter__(self) -> memoryview:
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = memoryview(b"")
        self._memory = memory if len(memory) >= self._nbytes else _allocate(self._nbytes)
        return self._memory[: self._nbytes]

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._spare.append(self._memory)


def _change_in(file: SourceFile) -> CheckpointError | None:
    try:
        require_unchanged(file)
    except CheckpointError as error:
        return error
    return None


class Reader:
    """One pass over source files. Nothing that was read is vouched for until `check` returns."""

    looks_ahead = True  # whether the bytes after a read are likely to be read too

    def __init__(self, threads: int | None = None, checksums: bool = True, every_byte: Advance | None = None) -> None:
        """`every_byte` is told of each read, and makes the reader keep track of storages without a CRC too."""
        self._every_byte = every_byte
        self.threads = threads or THREADS
        self.fans_out = True  # whether helper threads may call `_read_part` for some ranks of a read
        self._checksums = checksums
        self._descriptors = Descriptors(self.looks_ahead)
        self._fetcher = Fetcher(self._descriptors.read_into)
        self._crcs: dict[Storage, RunningCrc] = {}
        self._sound: set[Storage] = set()
        self._local = _Buffers()
        self._spare: list[memoryview] = []
        self._helpers = self._new_helpers()
        self._whole: OrderedDict[LazyTensor, torch.Tensor] = OrderedDict()
        self._whole_lock = threading.RLock()

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Let go of files and memory. The reader stays usable, and remembers what it has checked."""
        self._helpers.shutdown()
        self._helpers = self._new_helpers()
        self._descriptors.close()
        self._whole.clear()
        self._spare.clear()
        self._local = _Buffers()

    def _new_helpers(self) -> ThreadPoolExecutor:
        """The pool for reading many ranks at once. Its threads start when they are first needed."""
        most = _READS_IN_FLIGHT if stacks_are_limited() else _MOST_HELPERS
        return ThreadPoolExecutor(max(1, min(most, self._descriptors.capacity)), "zero2hf-read")

    def run(
        self,
        work: Callable[[Task], None],
        tasks: Iterable[Task],
        computes: bool = False,
        reads_of: Callable[[Task], Iterable[Read]] = lambda task: (),
        thin_ranks: int = 0,
    ) -> None:
        """Run tasks that read through this reader, on as many of its threads as the storage calls for.

        If they compute with torch, no thread is added just to wait, since each keeps some 20 MB of temporaries.
        What `reads_of` foretells is fetched ahead from buckets. With `thin_ranks`, the work is short reads from
        that many files.
        """

        def is_waiting() -> bool:
            return not computes and self._descriptors.are_slow()

        threads = -(-self.threads // merge_factor(thin_ranks))
        with closing(self._fetcher.ahead_of(tasks, reads_of)) as ahead:
            run_all(lambda held: work(held[0]), ahead, threads, is_waiting, needs_gil=bool(thin_ranks))

    def borrow(self, nbytes: int) -> _Loan:
        """Lend the memory that was given back last, which is the likeliest to be in cache."""
        return _Loan(self._spare, nbytes)

    def buffer(self, use: str, nbytes: int) -> memoryview:
        """This thread's memory for one purpose, reused because fresh pages cost more than a read."""
        buffers = self._local.by_use
        if use not in buffers or len(buffers[use]) < nbytes:
            buffers[use] = _allocate(nbytes)
        return buffers[use][:nbytes]

    def read(self, read: Read, out: memoryview | None = None) -> memoryview:
        """The bytes of `read`. Without `out`, they are valid until this thread's next read."""
        count, nbytes = len(read.storages), read.nbytes
        out = self.buffer("read", count * nbytes) if out is None else out
        if self._local.prefetched and (ahead := self._local.prefetched.get(read)):
            import numpy

            data, row_length, start = ahead
            rows = numpy.frombuffer(data, numpy.uint8).reshape(count, row_length)
            numpy.frombuffer(out, numpy.uint8).reshape(count, nbytes)[:] = rows[:, start : start + nbytes]
        else:
            self._perform(read, out)
        return out

    def _perform(self, read: Read, out: memoryview) -> None:
        count = len(read.storages)
        if count < _LEAST_RANKS_FOR_HELPERS or not (self.fans_out and self._descriptors.are_slow()):
            self._read_parts(read, range(count), out)
            return
        lanes = [range(first, count, _READS_IN_FLIGHT) for first in range(min(count, _READS_IN_FLIGHT))]
        helped = [self._helpers.submit(self._read_parts, read, lane, out) for lane in lanes[1:]]
        try:
            self._read_parts(read, lanes[0], out)
        finally:
            wait(helped)  # they write into `out`
        for future in helped:
            future.result()

    def _read_parts(self, read: Read, indices: range, out: memoryview) -> None:
        storages, offset, nbytes = read
        for index in indices:
            if offset + nbytes > (storage := storages[index]).nbytes:
                raise damaged(storage.file.path, f"{storage.name} is shorter than the other ranks'")
            self._read_part(storage, offset, out[index * nbytes : (index + 1) * nbytes])

    def _read_part(self, storage: Storage, offset: int, out: memoryview) -> None:
        read_storage(storage.file, storage, offset, out, self._fetcher.read_into)
        self._record(storage, offset, out)

    def _record(self, storage: Storage, offset: int, data: memoryview) -> None:
        if self._every_byte:
            self._every_byte(len(data))
        is_tracked = self._every_byte or (self._checksums and storage.crc is not None)
        if is_tracked and storage not in self._sound:
            self._crc_of(storage).add(offset, data)

    def _crc_of(self, storage: Storage) -> RunningCrc:
        return self._crcs.get(storage) or self._crcs.setdefault(storage, RunningCrc())

    def runs(self) -> dict[Storage, list[CrcRun]]:
        """What has been checksummed so far, for another process to `absorb`."""
        return {storage: crc.runs for storage, crc in self._crcs.items()}

    def absorb(self, storage: Storage, runs: Iterable[CrcRun]) -> None:
        for run in runs:
            self._crc_of(storage).add_run(*run)

    def prefetch(self, reads: Iterable[Read]) -> None:
        """Do those of this thread's next reads that touch each other as one, and forget earlier ones.

        On many ranks a small tensor is a few bytes in each file; its neighbours make the read worth a call.
        """
        self._local.prefetched = {}
        runs: list[list[Read]] = []
        for read in reads:
            last = runs[-1][-1] if runs else None
            if last and last.offset + last.nbytes == read.offset and last.storages == read.storages:
                runs[-1].append(read)
            else:
                runs.append([read])
        if not (runs := [run for run in runs if len(run) > 1]):
            return
        wanted = sum(read.nbytes * len(read.storages) for run in runs for read in run)
        ranks = max(len(run[0].storages) for run in runs)
        room = self.buffer("prefetch", min(wanted, 2 * BLOCK_BYTES * merge_factor(ranks)))
        for run in runs:
            merged = Read(run[0].storages, run[0].offset, sum(read.nbytes for read in run))
            total = merged.nbytes * len(merged.storages)
            if total <= len(room):
                data, room = room[:total], room[total:]
                self._perform(merged, data)
                self._local.prefetched |= {r: (data, merged.nbytes, r.offset - merged.offset) for r in run}

    def _holds_too_much(self) -> bool:
        if len(self._whole) <= _WHOLE_TENSORS_KEPT:
            return False
        return len(self._whole) > _WHOLE_TENSORS_MOST or sum(kept.nbytes for kept in self._whole) > _WHOLE_TENSORS_BYTES

    def whole(self, tensor: LazyTensor) -> torch.Tensor:
        """All of a small tensor, from a cache of those that were used last."""
        with self._whole_lock:
            if tensor not in self._whole:
                value = tensor.load(0, tensor.numel, self).view(tensor.shape)
                while self._holds_too_much():
                    self._whole.popitem(last=False)
                self._whole[tensor] = value
            self._whole.move_to_end(tensor)
            return self._whole[tensor]

    def faults(self, storages: Iterable[Storage] | None = None) -> Iterator[CheckpointError]:
        """Read what is left of `storages` (default: all that were touched), and yield all that is wrong."""
        chosen = [s for s in (self._crcs if storages is None else storages) if s not in self._sound]
        failed: dict[Storage, CheckpointError] = {}

        def gaps() -> Iterator[Read]:
            for storage in chosen:
                for start, stop in self._crcs.get(storage, RunningCrc()).gaps(0, storage.nbytes):
                    for offset in range(start, stop, BLOCK_BYTES):
                        yield Read((storage,), offset, min(BLOCK_BYTES, stop - offset))

        def fill_gap(read: Read) -> None:
            try:
                self._perform(read, self.buffer("read", read.nbytes))
            except CheckpointError as error:
                failed[read.storages[0]] = error

        self.run(fill_gap, gaps(), reads_of=lambda read: [read])
        threads = self.threads if self._descriptors.are_slow() else 1
        # First, since a file being rewritten fails its CRC too.
        yield from filter(None, map_in_order(_change_in, list(self._descriptors.seen), threads))
        for storage in chosen:
            if storage in failed:
                yield failed[storage]
            elif storage in self._crcs and storage.crc not in (None, self._crcs[storage].value(storage.nbytes)):
                yield damaged(storage.file.path, f"{storage.name} does not match its CRC-32")
            else:
                self._crcs.pop(storage, None)
                self._sound.add(storage)

    def check(self, storages: Iterable[Storage] | None = None) -> None:
        """Raise the first of `faults`."""
        for fault in self.faults(storages):
            raise fault
