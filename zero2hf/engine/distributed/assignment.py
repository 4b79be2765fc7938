"""Who writes each file and who reads each source. Every process works out the same answer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from zero2hf.filesystems.files import stat_of
from zero2hf.filesystems.peer import local_part
from zero2hf.tensors import SourceFile


def local_twin(file: SourceFile, folders: Sequence[Path]) -> SourceFile | None:
    """The same file as this process sees it. A namesake on another node's disk is not the same."""
    for path in (local_part(file.path), *(folder / file.path.name for folder in folders)):
        status = stat_of(path)
        if status and (status.st_size, status.st_mtime_ns) == (file.size, file.modified_ns):
            return SourceFile(path, file.size, file.modified_ns, status.st_ino)
    return None


def assign_files(sizes: Mapping[Path, int], writers: Collection[int]) -> dict[Path, int]:
    """Largest first, each to the process with the least so far. A file has one writer: on NFS, two nodes
    that write into one page overwrite each other."""
    loads = dict.fromkeys(sorted(writers), 0)
    owners = {}
    for path in sorted(sizes, key=lambda path: (-sizes[path], path)):
        owners[path] = min(loads, key=loads.__getitem__)
        loads[owners[path]] += sizes[path]
    return owners


def assign_sources(visible: Sequence[Collection[int]], count: int) -> list[int | None]:
    """For each source file, one of the processes that see it, spread evenly."""
    holders = ([rank for rank, numbers in enumerate(visible) if number in numbers] for number in range(count))
    return [ranks[number % len(ranks)] if ranks else None for number, ranks in enumerate(holders)]
