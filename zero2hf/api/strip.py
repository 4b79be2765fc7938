"""`zero2hf.strip`."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.core.location import Location
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.progress import Advance, progress
from zero2hf.engine.readback import file_matches
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import write_files
from zero2hf.errors import CheckpointError, OutputError, UsageError
from zero2hf.filesystems import local
from zero2hf.filesystems.files import (
    PathLike,
    absolute,
    is_dir,
    is_file,
    is_plain_name,
    lexists,
    list_folder,
    read_line,
    real_path,
    require_unchanged,
    whole_file,
)
from zero2hf.filesystems.local import sync_folder, writing
from zero2hf.formats.deepspeed.read.rank_files import FileKind, rank_file_kind
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.strip import copy_layouts, stripped_layout, swapped_moments
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.load import open_reader
from zero2hf.pipeline.replacing import all_or_none
from zero2hf.pipeline.retention import why_needed
from zero2hf.runs.locate import locate
from zero2hf.tensors import Storage
from zero2hf.text import some

_OPTIONS = ("tag", "also", "num_proc", "dry_run", "force", "quiet", "progress")


@dataclass(frozen=True)
class Stripping:
    """What `strip` did, or with `dry_run` would do."""

    status: Literal["stripped", "already stripped", "dry run"]
    checkpoint: Path
    output_dir: Path | None
    """`None` in place."""
    bytes_before: int
    """Of DeepSpeed's files; likewise `bytes_after`."""
    bytes_after: int
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def _open(location: Location, options: Options, notes: Notes) -> RankSet:
    """The moments hold the step counts, so this is the last chance to compare the ranks by them."""
    reader, _ = open_reader(location, options, notes)
    if not reader.save.has_optimizers:
        kind = "is a universal checkpoint" if reader.universal else "has no *_optim_states.pt files"
        raise CheckpointError(f"{location.tag} {kind}, and strip works on ZeRO stages 1 to 3. Convert it instead.")
    reader.read(by_value=False)
    return reader.save


def _storages(layouts: Iterable[FileLayout]) -> list[Storage]:
    return storages_of(placement.tensor for layout in layouts for placement in layout.placements)


def _points_elsewhere(path: Path, tags: list[Path]) -> bool:
    named = read_line(path) if path.name == "latest" and is_file(path) else ""
    return is_plain_name(named) and named not in (tag.name for tag in tags) and is_dir(path.parent / named)


def _copy(files: dict[Path, FileLayout], tags: list[Path], output: Path, options: Options) -> bool:
    inputs = {real_path(file.path) for file in {storage.file for storage in _storages(files.values())}}

    def survey() -> tuple[dict[Path, FileLayout], list[Path]]:
        todo = {
            name: layout for name, layout in files.items() if not file_matches(output / name, layout, options.num_proc)
        }
        # Another save's `latest` is what training resumes from.
        todo = {name: layout for name, layout in todo.items() if not _points_elsewhere(output / name, tags)}
        ranks = [tag / name for tag in tags if is_dir(output / tag) for name in list_folder(output / tag)]
        stale = [name for name in ranks if rank_file_kind(name.name) and name not in files]
        in_the_way = [*stale, *(name for name in todo if name.name != "latest" and lexists(output / name))]
        for path in (output / name for name in in_the_way):
            if real_path(path.parent) / path.name in inputs:
                raise UsageError(f"The checkpoint links to {path}. Use --in-place, or choose another folder.")
        if in_the_way and not options.force:
            raise OutputError(
                f"{output} holds other files ({some(in_the_way)}). Pass --force, or choose another folder."
            )
        return todo, in_the_way

    if options.dry_run:
        return any(survey())
    with local.staging_in(output) as staging:
        todo, in_the_way = survey()
        local.require_space({output: sum(layout.size for layout in todo.values())})
        total = sum(layout.streamed for layout in todo.values())
        with (
            Reader(options.num_proc) as reader,
            progress("Copying", total, options.shows_progress and total > 0) as advance,
        ):
            write_files({staging / name: layout for name, layout in todo.items()}, reader, FiniteCheck(), advance)
        with all_or_none() as renames:
            # All of them first, so that ranks of two saves never lie together. The masters go last:
            # without them, the rest would pass for a checkpoint that has only 16-bit weights.
            in_the_way.reverse()
            for name in sorted(in_the_way, key=lambda name: rank_file_kind(name.name) is FileKind.OPTIMIZER):
                renames.set_aside(output / name, staging)
            for name in todo:
                renames.overwrite(staging / name, output / name)
            for folder in {parent for name in todo for parent in name.parents}:
                sync_folder(output / folder)
    return bool(todo or in_the_way)


def _replace(file: TorchFile, layout: FileLayout, options: Options, advance: Advance) -> None:
    """One file at a time, so that little free space is needed and a crash leaves only whole files."""
    original = real_path(file.path)
    with local.staging_in(original.parent) as staging:
        copy = staging / original.name
        local.require_space({staging: layout.size})
        with Reader(options.num_proc) as reader:
            write_files({copy: layout}, reader, FiniteCheck(), advance)
        if not file_matches(copy, layout, options.num_proc):
            raise OutputError(f"The stripped copy of {original} did not read back as written. Check that disk.")
        read_torch_file(copy)
        with writing(original):
            status, ours = os.stat(original), os.stat(copy)
            if status.st_gid != ours.st_gid or (status.st_uid != ours.st_uid and os.geteuid() == 0):
                os.chown(copy, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
            shutil.copystat(original, copy)
        require_unchanged(file.file)
        local.move_into_place(copy, original)
        sync_folder(original.parent)


def _require_sound(layouts: dict[TorchFile, FileLayout], saves: list[RankSet], options: Options) -> None:
    """Before any rank loses its moments: restoring a damaged file could still make the step resumable."""
    whole = (file for save in saves for file in save.files.values() if file not in layouts)
    kept = [*_storages(layouts.values()), *(storage for file in whole for storage in file.storages.values())]
    checked = [storage for storage in kept if storage.crc is not None]
    total = sum(storage.nbytes for storage in checked)
    with (
        progress("Checking", total, options.shows_progress and total > 0) as advance,
        Reader(options.num_proc, every_byte=advance) as reader,
    ):
        reader.check(checked)


def _in_place(location: Location, layouts: dict[TorchFile, FileLayout], saves: list[RankSet], options: Options) -> bool:
    swapped = [path for save in saves for path in swapped_moments(save)]
    if (layouts or swapped) and not options.force and (reason := why_needed(location)):
        raise OutputError(
            f"Training may resume from {location.step_folder}, since {reason}, and needs the moments for that. "
            "Strip it into another folder, or pass --force."
        )
    if not options.dry_run:
        for folder in {real_path(file.path).parent for save in saves for file in save.files.values()}:
            local.clear_leftovers(folder)
        if layouts or swapped:
            _require_sound(layouts, saves, options)
        total = sum(layout.streamed for layout in layouts.values())
        with progress("Stripping", total, options.shows_progress and total > 0) as advance:
            for file, layout in layouts.items():
                _replace(file, layout, options, advance)
        for path in swapped:
            local.remove(path)
    return bool(layouts or swapped)


def strip(
    checkpoint_dir: PathLike, output_dir: PathLike | None = None, *, in_place: bool = False, **options: Any
) -> Stripping:
    """Write a checkpoint without its optimizer moments to `output_dir`, or drop them `in_place`.

    Takes `tag`, `also`, `num_proc`, `dry_run`, `force`, `quiet` and `progress`.
    """
    started = time.monotonic()
    settings = Options.parse(options, _OPTIONS)
    if in_place == (output_dir is not None):
        raise UsageError("Give strip either an OUTPUT_DIR or --in-place.")
    notes = Notes(settings.quiet)
    location = locate(checkpoint_dir, settings.tag, notes, whole_step=True)
    if location.trainer.megatron:
        raise UsageError(
            f"{location.tag} is a {location.trainer.name} checkpoint, and strip is for DeepSpeed. Use reshard."
        )
    names = () if in_place and settings.tag else location.siblings
    models = [location, *(Location(location.tag.with_name(name), location.trainer) for name in names)]
    saves = {model: _open(model, settings, notes) for model in models}
    files = [(slot, file) for save in saves.values() for slot, file in save.files.items()]
    optimizers = (file for slot, file in files if slot.kind is FileKind.OPTIMIZER)
    layouts = {file: layout for file in optimizers if (layout := stripped_layout(file))}
    swapped = sum(whole_file(path).nbytes for save in saves.values() for path in swapped_moments(save))

    output = None if output_dir is None else absolute(output_dir)
    if output is None:
        with local.keeping_its_age(location.step_folder):
            had_work = _in_place(location, layouts, list(saves.values()), settings)
    else:
        root = location.step_folder if location.trainer.levels_up else location.tag.parent
        tags = [model.tag.relative_to(root) for model in models]
        sources = {real_path(folder) for save in saves.values() for folder in save.listing.folders}
        if sources & {real_path(output / tag) for tag in (*tags, Path())}:
            raise UsageError(f"{output} is the checkpoint itself. Use --in-place, or choose another folder.")
        had_work = _copy(copy_layouts(location, saves, layouts, output), tags, output, settings)
    return Stripping(
        status="already stripped" if not had_work else "dry run" if settings.dry_run else "stripped",
        checkpoint=location.tag,
        output_dir=output,
        bytes_before=swapped + sum(file.file.size for _, file in files),
        bytes_after=sum(layouts[file].size if file in layouts else file.file.size for _, file in files),
        seconds=time.monotonic() - started,
        notes=tuple(notes.remarks),
        warnings=tuple(notes.warnings),
    )
