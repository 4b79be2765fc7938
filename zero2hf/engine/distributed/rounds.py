"""Writes a job in lockstep. In each round every process asks for what it cannot see, answers, and writes.

Lockstep bounds memory, and lets everyone learn of a failure within one round.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.engine.blocks import Block, run_task, storages_of, tasks_of
from zero2hf.engine.checksums import Run
from zero2hf.engine.distributed.assignment import assign_files, assign_sources, local_twin
from zero2hf.engine.distributed.group import Group
from zero2hf.engine.distributed.remote_reads import NodeReader, Request, narrowing_of
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import Advance
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import FileWriter
from zero2hf.errors import Error
from zero2hf.filesystems.files import exists
from zero2hf.tensors import Storage

TASKS_IN_A_ROUND = 16


@dataclass(frozen=True)
class Job:
    files: Mapping[Path, FileLayout]
    storages: Sequence[Storage]
    finite: FiniteCheck
    checksum: bool

    @staticmethod
    def of(files: Mapping[Path, FileLayout], finite: FiniteCheck, checksum: bool) -> Job:
        tensors = (placement.tensor for layout in files.values() for placement in layout.placements)
        return Job(files, storages_of(tensors), FiniteCheck(finite.buffers, finite.tolerate), checksum)


@dataclass
class Share:
    """What one process reports to the leader."""

    error: Error | None = None
    crcs: dict[Path, int] = field(default_factory=dict)  # of the files that it wrote
    runs: dict[int, list[Run]] = field(default_factory=dict)  # of the storages that it read
    nonfinite: dict[str, str] = field(default_factory=dict)


def shareable(error: Exception) -> Error:
    return error if isinstance(error, Error) else Error(f"Another process failed with {error!r:.300}. See its log.")


class _Worker:
    def __init__(self, group: Group, job: Job, folders: Sequence[Path], threads: int) -> None:
        self.group, self.job, self.share, self.stopped_early = group, job, Share(), False
        self.written: list[int] = []
        sources = list(dict.fromkeys(storage.file for storage in job.storages))
        twins = {file: twin for file in sources if (twin := local_twin(file, folders))}
        views = group.gather(({n for n, file in enumerate(sources) if file in twins}, all(map(exists, job.files))))
        holders = dict(zip(sources, assign_sources([seen for seen, _ in views], len(sources)), strict=True))
        writers = [rank for rank, (_, sees_output) in enumerate(views) if sees_output]
        owners = assign_files({path: layout.streamed for path, layout in job.files.items()}, writers)

        self.reader = NodeReader(threads, job.storages, twins, holders)
        mine = {path: layout for path, layout in job.files.items() if owners[path] == group.rank}
        self.writer = FileWriter(mine, self.reader, job.finite, self.written.append, job.checksum)
        self.sees_all = len(twins) == len(sources)
        self.reader.fans_out = self.sees_all  # a narrowing is known only to the thread of its block
        self.narrowings = [
            None if placement.name in job.finite.buffers else narrowing_of(placement.tensor)
            for _, placement in self.writer.placed
        ]
        job.finite.may_be_narrowed = not self.sees_all
        self.tasks = tasks_of(self.writer.tensors)

    @contextmanager
    def unless_failed(self) -> Iterator[None]:
        """A process that has failed still takes part in the collectives, so that the others hear why."""
        try:
            yield
        except Exception as error:
            self.share.error = self.share.error or shareable(error)

    def requests(self, tasks: Sequence[list[Block]]) -> list[list[Request]]:
        blocks = (block for task in tasks for block in task if not self.sees_all)
        reads = (
            (read, self.narrowings[number])
            for number, start, stop in blocks
            for read in self.writer.tensors[number].reads(start, stop)
        )
        return self.reader.requests(reads, self.group.size)

    def answers(self, asked: Sequence[list[Request]]) -> list[memoryview]:
        answers, parts = self.reader.room_for(asked)
        with self.unless_failed():
            self.reader.run(lambda part: self.reader.answer(*part), parts)
        return answers

    def write(
        self, tasks: Sequence[list[Block]], requests: Sequence[list[Request]], answers: Sequence[memoryview]
    ) -> None:
        self.reader.receive(requests, answers)

        def write_block(block: Block) -> None:
            self.reader.block.narrowing = self.narrowings[block.number]
            self.writer.write_block(block)

        def run(task: list[Block]) -> None:
            run_task(task, self.writer.tensors, self.reader, write_block, merge_reads=self.sees_all)

        self.reader.run(run, tasks)

    def round(self, advance: Advance) -> bool:
        """False once all are done, or one has failed."""
        tasks = list(islice(self.tasks, TASKS_IN_A_ROUND))
        requests: list[list[Request]] = [[] for _ in range(self.group.size)]
        with self.unless_failed():
            requests = self.requests(tasks)
        state = bool(tasks), any(requests), self.share.error is not None, sum(self.written)
        self.written.clear()
        messages = self.group.exchange_objects([(state, wanted) for wanted in requests])
        busy, asking, failed, written = zip(*(state for state, _ in messages), strict=True)
        advance(sum(written))
        if any(failed) or not any(busy):
            self.stopped_early = any(failed)
            return False
        answers = self.answers([asked for _, asked in messages])
        answers = self.group.exchange(answers) if any(asking) else answers
        with self.unless_failed():
            self.write(tasks, requests, answers)
        return True


def write_share(
    group: Group, job: Job, leader: int, folders: Sequence[Path], threads: int, advance: Advance
) -> list[Share]:
    """Returns everyone's share to the leader. No process writes any more once it has."""
    load_torch()
    worker = _Worker(group, job, folders, threads)
    share = worker.share
    with worker.reader:
        while worker.round(advance):
            pass
        with worker.unless_failed():
            worker.reader.check(())  # only that no file has changed: the leader has the whole of each CRC
            if not worker.stopped_early:
                share.crcs = worker.writer.finish()
    share.runs = {worker.reader.numbers[storage]: runs for storage, runs in worker.reader.runs().items()}
    share.nonfinite = job.finite.found
    shares: list[Share] = group.exchange_objects([share if rank == leader else None for rank in range(group.size)])
    return shares
