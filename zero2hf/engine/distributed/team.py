"""One process plans and publishes. The others lend it their disks, and write their share of the files."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from zero2hf.engine.blocks import storages_of
from zero2hf.engine.distributed.group import Group, PeerLost, joined, timeout_seconds
from zero2hf.engine.distributed.rounds import WriteOrder, shareable, write_in_rounds
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import FileWriter, WriteFiles, write_files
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
        self.write_files: WriteFiles = partial(write_files, fill=self._fill)

    def _tell(self, *message: Any) -> None:
        self._group.broadcast(message, self._group.rank)

    def ask(self, rank: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` in the process `rank`."""
        with self._lock:
            self._tell("call", rank, function, arguments)
            answer = self._group.exchange_objects([None] * self._group.size)[rank]
        if isinstance(answer, OSError):
            raise answer
        return answer

    def dismiss(self, outcome: Any) -> None:
        with self._lock, suppress(PeerLost):  # the outcome stands, whoever is left to hear of it
            self._tell("end", outcome)

    @contextmanager
    def keeping_alive(self) -> Iterator[None]:
        """Send heartbeats, since planning may outlast the timeout, as when a base model is downloaded."""
        done = threading.Event()

        def reassure() -> None:
            with suppress(PeerLost):
                while not done.wait(timeout_seconds() / 4):
                    with self._lock:
                        self._tell("wait")

        thread = threading.Thread(target=reassure, name="zero2hf-heartbeat")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _fill(self, writer: FileWriter) -> dict[Path, int]:
        """`FileWriter.fill` by all processes, with the same bytes as a result."""
        reader, finite = writer.reader, writer.finite
        rules = FiniteCheck(finite.buffers, finite.tolerate)
        order = WriteOrder(writer.files, storages_of(writer.tensors), rules, writer.checksum)
        with self._lock:
            self._tell("write", order)
            reports = write_in_rounds(
                self._group, order, self._group.rank, self._folders, self._threads, writer.advance
            )
        for report in reports:
            finite.found |= report.nonfinite
            for number, runs in report.runs.items():
                reader.absorb(order.storages[number], runs)
        if error := next((report.error for report in reports if report.error), None):
            raise error
        # This also reads what no block needed of each storage.
        reader.check([storage for storage in order.storages if storage.crc is not None])
        return {path: crc for report in reports for path, crc in report.crcs.items()}


def _follow(group: Group, leader: int, folders: Sequence[Path], threads: int) -> Any:
    """Obey the leader until it ends the run."""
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
            write_in_rounds(group, details[0], leader, folders, threads, lambda nbytes: None)
        elif kind == "end":
            if isinstance(details[0], Error):
                raise details[0]
            return details[0]


def _peers(team: Team, leader: int, views: Sequence[tuple[str, dict[Path, _Stamps]]]) -> dict[str, PeerFileSystem]:
    """The file systems to mount for files that only other processes see. On shared storage there are none."""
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
    """Run `lead` in one of the processes that call this. All return its result or raise its error.

    `survey` gives the folders of source files that this process sees, and how fit it is to lead.
    """
    with joined() as group:
        try:
            folders, fitness = survey()
            view = {folder: _stamps(folder) for folder in folders}
        except (Error, OSError):  # it can still write; and if no process sees anything, the leader says why
            folders, fitness, view = [], -1, {}
        surveys = group.gather((fitness, socket.gethostname(), view))
        leader = max(range(group.size), key=lambda rank: surveys[rank][0])
        if group.rank != leader:
            result: Result = _follow(group, leader, folders, threads)
            return result
        team = Team(group, folders, threads)
        try:
            with team.keeping_alive(), mounted(_peers(team, leader, [each[1:] for each in surveys])):
                result = lead(team)
        except Exception as error:
            team.dismiss(shareable(error))
            raise
        team.dismiss(result)
        return result
