"""`zero2hf.reshard`."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from zero2hf.api.opening import PathLike, find, read_checkpoint
from zero2hf.api.together import alone_or_together
from zero2hf.checkpoints.export import Export
from zero2hf.checkpoints.megatron.folders import RELEASE, Layout
from zero2hf.checkpoints.megatron.reader import MegatronCheckpoint
from zero2hf.checkpoints.megatron.state import State
from zero2hf.checkpoints.trainers import MEGATRON, Location
from zero2hf.containers.files import absolute, read_json
from zero2hf.containers.layout import FileLayout
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import progress
from zero2hf.engine.publishing import require_space, staging_in
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import WriteFiles
from zero2hf.errors import ModelError, UsageError
from zero2hf.exports.megatron.distributed import distributed_files
from zero2hf.exports.megatron.flags import flags_of
from zero2hf.exports.megatron.per_rank import per_rank_files
from zero2hf.exports.megatron.publishing import commit, is_in_place, require_replaceable
from zero2hf.exports.megatron.target import plan_target
from zero2hf.models import hub
from zero2hf.models.megatron.from_hf import MegatronModel, to_megatron
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.text import some

_OPTIONS = (
    *("tag", "also", "weights", "config", "base", "family", "vocab_size", "prefix", "extra", "merge_lora", "imports"),
    *("dtype", "max_shard_size", "allow_nonfinite", "num_proc", "dry_run", "force", "quiet", "progress"),
    "distributed",
)


@dataclass(frozen=True)
class Resharding:
    """What `reshard` did, or with `dry_run` would do."""

    status: Literal["resharded", "already resharded", "dry run"]
    source: Path
    output_dir: Path
    format: str
    family: str
    dtype: str
    tp: int
    pp: int
    ep: int
    files: dict[Path, int]
    """Each file but the tracker, and its size."""
    mapping: dict[str, tuple[str, ...]]
    """Each Megatron tensor, and the Hugging Face tensors that it is made of."""
    megatron_args: tuple[str, ...]
    """The command-line arguments with which Megatron-LM builds this model and loads it."""
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _Wish:
    """What the user asked of the output. `None` leaves it to the source."""

    format: str | None
    layer_spec: str | None
    tp: int | None
    pp: int | None
    ep: int | None
    padded_vocab_size: int | None

    def __post_init__(self) -> None:
        if self.format in ("modelscope", "vllm"):
            raise UsageError(f"--format {self.format} is not supported. Use torch_dist or torch.")
        if self.format not in (None, "torch_dist", "torch"):
            raise UsageError(f"--format cannot be '{self.format}'. Use torch_dist or torch.")
        if self.layer_spec not in (None, "te", "local"):
            raise UsageError(f"--layer-spec cannot be '{self.layer_spec}'. Use te or local.")
        for name in ("tp", "pp", "ep", "padded_vocab_size"):
            if (size := getattr(self, name)) is not None and (not isinstance(size, int) or size < 1):
                raise UsageError(f"--{name.replace('_', '-')} cannot be {size}. Give a whole number, 1 or more.")


def _model_of_export(export: Export, options: Options, notes: Notes) -> MegatronModel:
    if export.faults:
        raise export.faults[0]
    if export.model is None or export.adapters:
        raise ModelError(f"{export.path} holds an adapter, for which Megatron has no place. Merge it into its base.")
    if options.merge_lora or options.prefix or options.vocab_size:
        raise UsageError("--merge-lora, --prefix and --vocab-size are for training checkpoints. Leave them out.")
    origin = export.config
    if given := options.config or options.base:
        origin = absolute(given)
        origin = origin if os.path.isfile(origin) else hub.fetch_folder(given, ["config.json"], False) / "config.json"
    if origin is None:
        raise ModelError(f"{export.path} has no config.json. Pass --config with the model's folder or Hub id.")
    if export.extras:
        notes.warn(f"Left out, as no part of the model: {some(export.extras.tensors)}.")
    return to_megatron(export.model.tensors, read_json(origin), origin, export.path, options, notes)


def _model_of_checkpoint(location: Location, options: Options, notes: Notes) -> tuple[MegatronModel, State | None]:
    reading = options if location.trainer is MEGATRON else replace(options, family=None)
    checkpoint, assembler = read_checkpoint(location, reading, notes)
    assembly = assembler.assemble(checkpoint, need_model=True)
    if assembly.adapters:
        raise ModelError(f"{location.tag} holds an adapter, for which Megatron has no place. Pass --merge-lora.")
    if not (blueprint := assembly.blueprint) or not assembly.model:
        raise ModelError(f"transformers has no class for the model in {location.tag}. Pass --import.")
    if assembly.extras.values:
        notes.warn(f"Left out, as no part of the model: {some(assembly.extras.values)}.")
    model = to_megatron(assembly.model.values, blueprint.document, blueprint.origin, location.tag, options, notes)
    notes.remark("The result is a release: training from it starts at iteration 0, with a new optimizer.")
    return model, checkpoint.state if isinstance(checkpoint, MegatronCheckpoint) else None


def _write(files: Mapping[str, FileLayout], output: Path, options: Options, notes: Notes, write: WriteFiles) -> None:
    with staging_in(output) as staging:
        require_replaceable(output, (), options.force)  # another process may have been faster
        staged = {staging / RELEASE / name: layout for name, layout in files.items()}
        finite = FiniteCheck((), options.allow_nonfinite)
        total = sum(layout.streamed for layout in files.values())
        load_torch()
        with Reader(options.num_proc) as reader, progress("Writing", total, options.shows_progress) as advance:
            write(staged, reader, finite, advance, False)
        finite.report(notes)
        commit(staging, output)


def _reshard(
    source: PathLike, output: Path, wish: _Wish, started: float, settings: Options, write: WriteFiles
) -> Resharding:
    notes = Notes(settings.quiet)
    found = find(source, settings, notes)
    if isinstance(found, Export):
        model, state = _model_of_export(found, settings, notes), None
    else:
        model, state = _model_of_checkpoint(found, settings, notes)

    had = state.layout if state else Layout()
    target = plan_target(
        model,
        wish.format or (state.format if state else "torch_dist"),
        Layout(wish.tp or had.tp, wish.pp or had.pp, wish.ep or had.ep),
        wish.layer_spec or (state.layer_spec if state else "te"),
        wish.padded_vocab_size,
    )
    files = per_rank_files(target) if target.format == "torch" else distributed_files(target, settings.max_shard_size)
    is_done = not settings.force and is_in_place(files, output, settings.num_proc)
    if not is_done:
        inputs = {storage.file.path for storage in storages_of(model.tensors.values())}
        require_replaceable(output, inputs, settings.force)
        require_space({output: sum(layout.size for layout in files.values())})
        if not settings.dry_run:
            _write(files, output, settings, notes, write)
    return Resharding(
        status="already resharded" if is_done else "dry run" if settings.dry_run else "resharded",
        source=found.path if isinstance(found, Export) else found.tag,
        output_dir=output,
        format=target.format,
        family=model.family.model_type,
        dtype=model.dtype.name,
        tp=target.layout.tp,
        pp=target.layout.pp,
        ep=target.layout.ep,
        files={output / RELEASE / name: layout.size for name, layout in files.items()},
        mapping={name: tuple(model.family.parts_of(name)) for name in model.tensors},
        megatron_args=(*flags_of(target.args), "--load", str(output)),
        seconds=time.monotonic() - started,
        notes=tuple(notes.remarks),
        warnings=tuple(notes.warnings),
    )


def reshard(
    source: PathLike,
    output_dir: PathLike,
    *,
    format: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    layer_spec: str | None = None,
    padded_vocab_size: int | None = None,
    **options: Any,
) -> Resharding:
    """Write a Hugging Face model, or anything that `convert` reads, as a checkpoint that Megatron loads.

    `options` are the other long options of `zero2hf reshard` with underscores, and `progress=True` for a bar.
    """
    wish = _Wish(format, layer_spec, tp, pp, ep, padded_vocab_size)
    work = partial(_reshard, source, absolute(output_dir), wish, time.monotonic())
    return alone_or_together(work, source, Options.parse(options, _OPTIONS))
