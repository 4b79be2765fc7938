"""`zero2hf.convert`."""

from __future__ import annotations

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from zero2hf.api.together import alone_or_together
from zero2hf.containers.hf_weights import EXTRA_FILE
from zero2hf.engine.writer import WriteFiles
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.formats.huggingface.loading_line import loading_line
from zero2hf.formats.huggingface.target import destinations, lay_out, require_plain_in_own_folders
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.head_start import likely_files
from zero2hf.pipeline.load import read_checkpoint
from zero2hf.pipeline.publish import Exporter
from zero2hf.runs.locate import locate
from zero2hf.transforms import cast_model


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


def _convert(path: PathLike, output: Path | None, started: float, settings: Options, write: WriteFiles) -> Conversion:
    notes = Notes(settings.quiet)
    location = locate(path, settings.tag, notes)
    require_plain_in_own_folders(location, output, settings)
    checkpoint, assembler = read_checkpoint(location, settings, notes)
    with Exporter(checkpoint, settings, notes, write) as exporter:
        if not settings.distributed:
            dtype = settings.dtype or location.trainer.dtype or checkpoint.precision
            exporter.start_early(output or location.default_output, likely_files(checkpoint, dtype, settings))
        assembly = cast_model(assembler.build(checkpoint))
        where = destinations(assembly, location, output, settings)
        folders = lay_out(assembly, where, location, settings)
        had_work = exporter.export(folders, assembly)
    return Conversion(
        status="already converted" if not had_work else "dry run" if settings.dry_run else "converted",
        checkpoint=location.tag,
        step=checkpoint.step,
        model_dir=where.model,
        adapter_dir=where.adapter,
        model_class=assembly.skeleton.name if assembly.skeleton else None,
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


def convert(checkpoint_dir: PathLike, output_dir: PathLike | None = None, **options: Any) -> Conversion:
    """Write a checkpoint as a Hugging Face model, a PEFT adapter, or both.

    `options` are the long options of `zero2hf convert` with underscores, and `progress=True` for a bar.
    Raises a subclass of `zero2hf.Error`, and then leaves no part of a model behind.
    """
    output = None if output_dir is None else absolute(output_dir)
    work = partial(_convert, checkpoint_dir, output, time.monotonic())
    return alone_or_together(work, checkpoint_dir, Options.parse(options))
