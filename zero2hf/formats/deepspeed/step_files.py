"""The files of a step, and the folder that holds a changed copy of them. `strip` and `reshard` both write one."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from zero2hf.containers.layout import FileLayout, Placement
from zero2hf.containers.torch_file import TorchFile
from zero2hf.core import manifest
from zero2hf.core.location import DEFAULT_OUTPUT, Location
from zero2hf.core.plan import Folder
from zero2hf.filesystems.base import file_system_of
from zero2hf.filesystems.files import blaming, children_of, files_in, is_file, real_path, whole_file
from zero2hf.formats.deepspeed.read.rank_files import FileKind, is_tag_folder, rank_file_kind
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.tensors import Storage, Stored

POINTER = "latest"
_LITTER = (".zero2hf", ".nfs", "._", ".DS_Store")
TRAINER_STATE = "trainer_state.json"
# What the Trainer and accelerate save for each process. The Trainer leaves out the number if there is only one.
RANDOM_STATE = re.compile(r"(?P<stem>rng_state|random_states)(?:_(?P<rank>\d{1,9}))?(?P<suffix>\.pth|\.pkl)")


def root_of(location: Location) -> Path:
    """The folder that a copy of the step stands for."""
    return location.step_folder if location.trainer.levels_up else location.tag.parent


def other_saves(location: Location) -> list[Path]:
    """The tags inside a step that are none of its models."""
    own = {location.tag.name, *location.siblings}
    beside = children_of(location.tag.parent) if location.trainer.levels_up else []
    return [path for path in beside if path.name not in own and is_tag_folder(path)]


def step_files(location: Location, skip: Iterable[Path] = ()) -> dict[str, Path]:
    """Everything of the step, by its path below `root_of`. An export inside it is no part of it."""
    if location.trainer.levels_up:
        skipped = list(map(real_path, (*skip, location.step_folder / DEFAULT_OUTPUT)))
        paths = list(files_in(location.step_folder, skipped))
    else:
        beside = [path for path in children_of(location.tag.parent) if path.suffix not in (".pth", ".ckpt")]  # steps
        paths = [*filter(is_file, beside), *files_in(location.tag, list(map(real_path, skip)))]
    return {str(path.relative_to(root_of(location))): path for path in paths}


def _hidden_files(folder: Path) -> Iterator[Path]:
    with blaming(folder):
        names = sorted(file_system_of(folder).listing(folder))
    for path in (folder / name for name in names if name.startswith(".") and not name.startswith(_LITTER)):
        yield from files_in(path)


def every_file(location: Location) -> dict[str, Path]:
    """All that deleting the step would lose: hidden files too, and an `hf/` that is not our export."""
    step, files = location.step_folder, step_files(location)
    more = [] if is_file(step / DEFAULT_OUTPUT / manifest.NAME) else list(files_in(step / DEFAULT_OUTPUT))
    folders = {step, *(path.parent for path in (*files.values(), *more) if path.is_relative_to(step))}
    more += [path for folder in sorted(folders) for path in _hidden_files(folder)]
    return files | {str(path.relative_to(root_of(location))): path for path in more}


def pointer_of(location: Location) -> str:
    return str(location.tag.parent.relative_to(root_of(location)) / POINTER)


def checked_copy(file: TorchFile) -> FileLayout:
    """The file as it is, cut at its storages so that their CRCs are checked on the way."""
    storages, end = [], 0
    for storage in sorted(file.storages.values(), key=lambda storage: storage.offset):
        if storage.nbytes and storage.offset >= end:
            storages += [Storage(file.file, "a header", end, storage.offset - end), storage]
            end = storage.offset + storage.nbytes
    storages.append(Storage(file.file, "its directory", end, file.file.size - end))
    return FileLayout(file.file.size, (), [Placement(s.name, Stored.of_bytes(s), s.offset) for s in storages])


def whole_copy(path: Path) -> FileLayout:
    content = whole_file(path)
    return FileLayout(content.nbytes, (), [Placement(path.name, Stored.of_bytes(content), 0)])


def is_the_source(output: Path, location: Location, saves: Mapping[Path, RankSet]) -> bool:
    """Whether a copy of the step in `output` would put files among the ranks of `saves`."""
    inputs = {real_path(file.path).parent for save in saves.values() for file in save.files.values()}
    inputs |= {real_path(folder) for save in saves.values() for folder in save.listing.folders}
    tags = [output / tag.relative_to(root_of(location)) for tag in saves]
    return bool(inputs.intersection(map(real_path, (*tags, output))))


def with_pointer(location: Location, files: Mapping[str, FileLayout]) -> dict[str, FileLayout]:
    """`files` and a `latest` that names the save. In a step of several models it stays as it is."""
    pointer = {pointer_of(location): FileLayout.of_bytes(os.fsencode(location.tag.name))}
    return {**files, **({} if location.siblings else pointer)}


def copy_of_step(
    location: Location,
    output: Path,
    ranks: Mapping[str, FileLayout],
    others: Mapping[str, FileLayout],
    expendable: Collection[str] = (),
) -> Folder:
    """The folder of the rank files and the `others`, in an order in which no loader meets half of it."""

    def holds_masters(name: str) -> bool:
        return rank_file_kind(Path(name).name) is FileKind.OPTIMIZER

    def stale() -> list[str]:
        tags = {(output / name).parent for name in ranks}
        found = [path for tag in sorted(tags) for path in children_of(tag) if rank_file_kind(path.name)]
        return sorted((str(path.relative_to(output)) for path in found), key=holds_masters)

    # Without the masters, the model files would pass for a save that has only 16-bit weights.
    entries = [name for name in ranks if not holds_masters(name)]
    entries += [name for name in (pointer_of(location), location.trainer.finished) if name and name in others]
    files, last = {**others, **ranks}, set(entries)
    order = [*(name for name in files if name not in last), *entries]
    return Folder(output, {name: files[name] for name in order}, entries, stale, is_expendable=expendable.__contains__)
