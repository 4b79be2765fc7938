"""`zero2hf.convert`."""

from __future__ import annotations

import os
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from zero2hf.api.opening import PathLike, read_checkpoint
from zero2hf.checkpoints.checkpoint import Checkpoint, storages_of
from zero2hf.checkpoints.hf_folder import EXTRA_FILE
from zero2hf.checkpoints.locate import locate
from zero2hf.engine.descriptors import require_unchanged
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import progress
from zero2hf.engine.publishing import clear_leftovers, require_space, staging_in
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import write_files, write_small_files
from zero2hf.exports.folders import Folder, absolute, destinations, lay_out, require_plain_in_own_folders
from zero2hf.exports.loading_line import loading_line
from zero2hf.exports.manifest import Manifest
from zero2hf.exports.replacing import Replacement, commit, plan_replacement
from zero2hf.models.assembly import Assembly
from zero2hf.notes import Notes
from zero2hf.options import Options


@dataclass(frozen=True)
class Conversion:
    """What `convert` did, or with `dry_run` would do."""

    status: Literal["converted", "already converted", "dry run"]
    checkpoint: Path
    step: int | None
    model_dir: Path | None
    adapter_dir: Path | None
    model_class: str | None
    """`None` where no class of transformers vouches for the names."""
    adapters: tuple[str, ...]
    dtype: str
    tensors: int
    files: dict[Path, int]
    """Each file of weights, and its size."""
    mapping: dict[str, str]
    """For Megatron, each tensor written and the one that it comes from."""
    extra_file: Path | None
    extra_tensors: tuple[str, ...]
    load_with: str
    """A line of Python that loads the result."""
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def _stage(staged: list[tuple[Replacement, Path]], assembly: Assembly, options: Options, notes: Notes) -> None:
    files = {staging / name: layout for each, staging in staged for name, layout in each.folder.weights.items()}
    finite = FiniteCheck(assembly.buffers, options.allow_nonfinite)
    total = sum(layout.streamed for layout in files.values())
    load_torch()
    with Reader(options.num_proc) as reader, progress("Writing", total, options.shows_progress) as advance:
        crcs = write_files(files, reader, finite, advance, checksum=True)
    finite.report(notes)
    for replacement, staging in staged:
        small = replacement.small_files({name: crcs[staging / name] for name in replacement.folder.weights})
        write_small_files({staging / name: data for name, data in small.items()})


def _export(folders: list[Folder], checkpoint: Checkpoint, assembly: Assembly, options: Options, notes: Notes) -> bool:
    """False if there was nothing to do."""
    manifests = [Manifest.describe(folder, checkpoint, assembly.dtype, options, assembly.recipe) for folder in folders]
    read = {storage.file for storage in storages_of(t for part in assembly.parts for t in part.values.values())}
    inputs = {Path(os.path.realpath(file.path.parent), file.path.name) for file in read}
    inputs |= {Path(os.path.realpath(file.path)) for file in read}

    def plan() -> list[Replacement]:
        paths, step = [folder.path for folder in folders], checkpoint.location.step_folder
        planned = (
            plan_replacement(f, m, paths, inputs, step, options.force) for f, m in zip(folders, manifests, strict=True)
        )
        return [replacement for replacement in planned if not replacement.is_done]

    if not plan():
        for folder in [] if options.dry_run else folders:
            clear_leftovers(folder.path)
        return False
    with ExitStack() as stack:
        # The model's folder first, since the adapter's may lie inside it.
        stagings = (
            {} if options.dry_run else {f.path: stack.enter_context(staging_in(f.path)) for f in reversed(folders)}
        )
        if not (replacements := plan()):  # another process was faster
            return False
        require_space({replacement.folder.path: replacement.folder.nbytes for replacement in replacements})
        if not options.dry_run:
            used = [stagings[replacement.folder.path] for replacement in replacements]
            _stage(list(zip(replacements, used, strict=True)), assembly, options, notes)
            for file in checkpoint.files:  # also those that gave only names and shapes
                require_unchanged(file.file)
            commit(replacements, used)
    return True


def convert(checkpoint_dir: PathLike, output_dir: PathLike | None = None, **options: Any) -> Conversion:
    """Write a checkpoint as a Hugging Face model, a PEFT adapter, or both.

    `options` are the long options of `zero2hf convert` with underscores, and `progress=True` for a bar.
    Raises a subclass of `zero2hf.Error`, and then leaves no part of a model behind.
    """
    started = time.monotonic()
    settings = Options.parse(options)
    notes = Notes(settings.quiet)
    output = None if output_dir is None else absolute(output_dir)
    location = locate(checkpoint_dir, settings.tag, notes)
    require_plain_in_own_folders(location, output, settings)
    checkpoint, assembler = read_checkpoint(location, settings, notes)
    assembly = assembler.assemble(checkpoint)
    where = destinations(assembly, location, output, settings)
    folders = lay_out(assembly, where, location, settings)
    had_work = _export(folders, checkpoint, assembly, settings, notes)
    return Conversion(
        status="already converted" if not had_work else "dry run" if settings.dry_run else "converted",
        checkpoint=location.tag,
        step=checkpoint.step,
        model_dir=where.model,
        adapter_dir=where.adapter,
        model_class=assembly.blueprint.name if assembly.blueprint else None,
        adapters=tuple(adapter.name for adapter in assembly.adapters),
        dtype=assembly.dtype.name,
        tensors=sum(len(part.values) for part in assembly.parts),
        files={folder.path / name: layout.size for folder in folders for name, layout in folder.weights.items()},
        mapping=dict(assembly.origins),
        extra_file=folders[-1].path / EXTRA_FILE if assembly.extras.values else None,
        extra_tensors=tuple(assembly.extras.values),
        load_with=loading_line(assembly, where, folders[-1]),
        seconds=time.monotonic() - started,
        notes=tuple(notes.remarks),
        warnings=tuple(notes.warnings),
    )
