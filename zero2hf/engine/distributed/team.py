"""One process plans and publishes. The others lend it their disks, and write their share of the files."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from zero2hf.containers.layout import FileLayout
from zero2hf.engine.distributed.group import Group, PeerLost, joined, timeout_seconds
from zero2hf.engine.distributed.rounds import Job, Share, shareable, write_share
from zero2hf.engine.progress import Advance
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import FileWriter
from zero2hf.errors import Error
from zero2hf.filesystems.base import mounted
from zero2hf.filesystems.files import children_of, is_file, source_file
from zero2hf.filesystems.peer import PeerFileSystem

Result = TypeVar("Result")
_Stamps = dict[str, tuple[int, int]]  # size and time of modification, by a file's name


def _stamps(folder: Path) -> _Stamps:
    files = (source_file(path) for path in children_of(folder) if is_file(path))
    return {file.path.name: (file.size, file.modified_ns) for file in files}


class Team:
    """The leader's handle on the other processes, which wait for its orders."""

    def __init__(self, group: Group, folders: Sequence[Path], threads: int) -> None:
        self._group, self._folders, self._threads = group, folders, threads
        self._lock = threading.Lock()
        self.remote_folders: list[Path] = []

    def _order(self, *order: Any) -> None:
        self._group.broadcast(order, self._group.rank)

    def ask(self, rank: int, function: Callable[..., Any], *arguments: Any) -> Any:
        with self._lock:
            self._order("call", rank, function, arguments)
            answer = self._group.exchange_objects([None] * self._group.size)[rank]
        if isinstance(answer, OSError):
            raise answer
        return answer

    def dismiss(self, outcome: Any) -> None:
        with self._lock, suppress(PeerLost):  # the outcome stands, whoever is left to hear of it
            self._order("end", outcome)

    @contextmanager
    def keeping_alive(self) -> Iterator[None]:
        """Planning may outlast the timeout, as when a base model is downloaded."""
        done = threading.Event()

        def reassure() -> None:
            with suppress(PeerLost):
                while not done.wait(timeout_seconds() / 4):
                    with self._lock:
                        self._order("wait")

        thread = threading.Thread(target=reassure, name="zero2hf-heartbeat")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def write_files(
        self,
        files: Mapping[Path, FileLayout],
        reader: Reader,
        finite: FiniteCheck,
        advance: Advance,
        checksum: bool = False,
    ) -> dict[Path, int]:
        """`engine.writer.write_files`, with the same bytes as a result."""
        FileWriter(files, reader, finite, advance).create()
        job = Job.of(files, finite, checksum)
        with self._lock:
            self._order("write", job)
            shares: list[Share] = write_share(self._group, job, self._group.rank, self._folders, self._threads, advance)
        for share in shares:
            finite.found |= share.nonfinite
            for number, runs in share.runs.items():
                reader.absorb(job.storages[number], runs)
        if error := next((share.error for share in shares if share.error), None):
            raise error
        # This also reads what no block needed of each storage.
        reader.check([storage for storage in job.storages if storage.crc is not None])
        return {path: crc for share in shares for path, crc in share.crcs.items()}


def _follow(group: Group, leader: int, folders: Sequence[Path], threads: int) -> Any:
    while True:
        kind, *details = group.broadcast(None, leader)
        if kind == "call":
            rank, function, arguments = details
            answers: list[Any] = [None] * group.size
            try:
                answers[leader] = function(*arguments) if rank == group.rank else None
            except OSError as error:
                answers[leader] = error
            group.exchange_objects(answers)
        elif kind == "write":
            write_share(group, details[0], leader, folders, threads, lambda nbytes: None)
        elif kind == "end":
            if isinstance(details[0], Error):
                raise details[0]
            return details[0]


def _peers(team: Team, leader: int, views: Sequence[tuple[str, dict[Path, _Stamps]]]) -> dict[str, PeerFileSystem]:
    """On a shared file system all see the same files, and there is nothing to mount."""
    seen = {item for stamps in views[leader][1].values() for item in stamps.items()}
    peers = {}
    for rank, (host, folders) in enumerate(views):
        new = {folder: [item[0] for item in stamps.items() if item not in seen] for folder, stamps in folders.items()}
        seen.update(item for stamps in folders.values() for item in stamps.items())
        if any(new.values()):
            peers[f"{host}#{rank}:"] = PeerFileSystem(partial(team.ask, rank), new)
            team.remote_folders += [Path(f"{host}#{rank}:{folder}") for folder in new if new[folder]]
    return peers


def run_together(lead: Callable[[Team], Result], survey: Callable[[], tuple[list[Path], int]], threads: int) -> Result:
    """Call this in every process. One runs `lead`, and all return its result or raise its error.

    `survey` gives the folders of source files that this process sees, and how fit it is to lead.
    """
    with joined() as group:
        try:
            folders, fitness = survey()
            view = {folder: _stamps(folder) for folder in folders}
        except (Error, OSError):  # it can still write; and if no process sees anything, the leader says why
            folders, fitness, view = [], -1, {}
        reports = group.gather((fitness, socket.gethostname(), view))
        leader = max(range(group.size), key=lambda rank: reports[rank][0])
        if group.rank != leader:
            result: Result = _follow(group, leader, folders, threads)
            return result
        team = Team(group, folders, threads)
        try:
            with team.keeping_alive(), mounted(_peers(team, leader, [report[1:] for report in reports])):
                result = lead(team)
        except Exception as error:
            team.dismiss(shareable(error))
            raise
        team.dismiss(result)
        return result
