"""Writes files in lockstep. In each round every process asks for what it cannot see, answers, and writes.

Lockstep bounds memory, and lets everyone learn of a failure within one round.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.engine.blocks import Block, run_task, tasks_of
from zero2hf.engine.checksums import CrcRun
from zero2hf.engine.distributed.group import Group
from zero2hf.engine.distributed.remote_reads import NodeReader, Request, narrowing_of
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import Advance
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import FileWriter
from zero2hf.errors import Error
from zero2hf.filesystems.files import exists, stat_of
from zero2hf.filesystems.peer import local_part
from zero2hf.tensors import SourceFile, Storage

TASKS_IN_A_ROUND = 16


@dataclass(frozen=True)
class WriteOrder:
    """What the leader asks all processes to write."""

    files: Mapping[Path, FileLayout]
    storages: Sequence[Storage]
    finite: FiniteCheck
    checksum: bool


@dataclass
class WriteReport:
    """What one process reports to the leader."""

    error: Error | None = None
    crcs: dict[Path, int] = field(default_factory=dict)  # of the files that it wrote
    runs: dict[int, list[CrcRun]] = field(default_factory=dict)  # of the storages that it read
    nonfinite: dict[str, str] = field(default_factory=dict)


def shareable(error: Exception) -> Error:
    """`error` in a form that other processes can raise."""
    return error if isinstance(error, Error) else Error(f"Another process failed with {error!r:.300}. See its log.")


def _local_copy(file: SourceFile, folders: Sequence[Path]) -> SourceFile | None:
    """The same file as this process sees it. A namesake on another node's disk is not the same."""
    for path in (local_part(file.path), *(folder / file.path.name for folder in folders)):
        status = stat_of(path)
        if status and (status.st_size, status.st_mtime_ns) == (file.size, file.modified_ns):
            return SourceFile(path, file.size, file.modified_ns, status.st_ino)
    return None


def _assign_files(sizes: Mapping[Path, int], writers: Collection[int]) -> dict[Path, int]:
    """Each file's writer: the largest first, each to the process with the least so far.

    A file has only one, because on NFS two nodes that write into one page overwrite each other.
    """
    loads = dict.fromkeys(sorted(writers), 0)
    owners = {}
    for path in sorted(sizes, key=lambda path: (-sizes[path], path)):
        owners[path] = min(loads, key=loads.__getitem__)
        loads[owners[path]] += sizes[path]
    return owners


def _assign_sources(visible: Sequence[Collection[int]], count: int) -> list[int | None]:
    """For each source file, one of the processes that see it, spread evenly."""
    holders = ([rank for rank, numbers in enumerate(visible) if number in numbers] for number in range(count))
    return [ranks[number % len(ranks)] if ranks else None for number, ranks in enumerate(holders)]


class _RoundWriter:
    """One process's part. Every process works out the same answer to who writes and reads what."""

    def __init__(self, group: Group, order: WriteOrder, folders: Sequence[Path], threads: int) -> None:
        self.group, self.order, self.report, self.stopped_early = group, order, WriteReport(), False
        self.written: list[int] = []
        sources = list(dict.fromkeys(storage.file for storage in order.storages))
        local = {file: copy for file in sources if (copy := _local_copy(file, folders))}
        visible = {number for number, file in enumerate(sources) if file in local}
        seen_by, sees_output = zip(*group.gather((visible, all(map(exists, order.files)))), strict=True)
        holders = dict(zip(sources, _assign_sources(seen_by, len(sources)), strict=True))
        writers = [rank for rank in range(group.size) if sees_output[rank]]
        owners = _assign_files({path: layout.streamed for path, layout in order.files.items()}, writers)

        self.reader = NodeReader(threads, order.storages, local, holders)
        mine = {path: layout for path, layout in order.files.items() if owners[path] == group.rank}
        self.files = FileWriter(mine, self.reader, order.finite, self.written.append, order.checksum)
        self.sees_all = len(local) == len(sources)
        self.reader.fans_out = self.sees_all  # a narrowing is known only to the thread of its block
        self.narrowings = [
            None if placement.name in order.finite.buffers else narrowing_of(placement.tensor)
            for _, placement in self.files.placed
        ]
        order.finite.may_be_narrowed = not self.sees_all
        self.tasks = tasks_of(self.files.tensors)

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Keep a failure for the report. The process stays in the collectives, so that the others hear why."""
        try:
            yield
        except Exception as error:
            self.report.error = self.report.error or shareable(error)

    def requests(self, tasks: Sequence[list[Block]]) -> list[list[Request]]:
        blocks = (block for task in tasks for block in task if not self.sees_all)
        reads = (
            (read, self.narrowings[number])
            for number, start, stop in blocks
            for read in self.files.tensors[number].reads(start, stop)
        )
        return self.reader.requests(reads, self.group.size)

    def answers(self, asked: Sequence[list[Request]]) -> list[memoryview]:
        answers, parts = self.reader.room_for(asked)
        with self.catching():
            self.reader.run(lambda part: self.reader.answer(*part), parts)
        return answers

    def write(
        self, tasks: Sequence[list[Block]], requests: Sequence[list[Request]], answers: Sequence[memoryview]
    ) -> None:
        self.reader.receive(requests, answers)

        def write_block(block: Block) -> None:
            self.reader.block.narrowing = self.narrowings[block.number]
            self.files.write_block(block)

        def run(task: list[Block]) -> None:
            run_task(task, self.files.tensors, self.reader, write_block, merge_reads=self.sees_all)

        self.reader.run(run, tasks)

    def round(self, advance: Advance) -> bool:
        """Run one round. Returns false once all processes are done, or one has failed."""
        tasks = list(islice(self.tasks, TASKS_IN_A_ROUND))
        requests: list[list[Request]] = [[] for _ in range(self.group.size)]
        with self.catching():
            requests = self.requests(tasks)
        state = bool(tasks), any(requests), self.report.error is not None, sum(self.written)
        self.written.clear()
        messages = self.group.exchange_objects([(state, wanted) for wanted in requests])
        busy, asking, failed, written = zip(*(state for state, _ in messages), strict=True)
        advance(sum(written))
        if any(failed) or not any(busy):
            self.stopped_early = any(failed)
            return False
        answers = self.answers([asked for _, asked in messages])
        answers = self.group.exchange(answers) if any(asking) else answers
        with self.catching():
            self.write(tasks, requests, answers)
        return True


def write_in_rounds(
    group: Group, order: WriteOrder, leader: int, folders: Sequence[Path], threads: int, advance: Advance
) -> list[WriteReport]:
    """Write this process's files. The leader gets everyone's report, and by then no process is writing."""
    load_torch()
    writer = _RoundWriter(group, order, folders, threads)
    report = writer.report
    with writer.reader:
        while writer.round(advance):
            pass
        with writer.catching():
            writer.reader.check(())  # only that no file has changed: the leader has the whole of each CRC
            if not writer.stopped_early:
                report.crcs = writer.files.finish()
    report.runs = {writer.reader.numbers[storage]: runs for storage, runs in writer.reader.runs().items()}
    report.nonfinite = order.finite.found
    reports: list[WriteReport] = group.exchange_objects(
        [report if rank == leader else None for rank in range(group.size)]
    )
    return reports
