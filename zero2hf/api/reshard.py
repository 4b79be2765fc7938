"""`zero2hf.reshard`."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from zero2hf.api.together import alone_or_together
from zero2hf.core.plan import FORMATS, Plan
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.progress import progress
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import WriteFiles
from zero2hf.errors import UsageError
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.filesystems.local import require_space, staging_in
from zero2hf.formats.huggingface.source import Export
from zero2hf.formats.megatron.folders import TRACKER
from zero2hf.formats.megatron.target import plan_resharding
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, Options, declared
from zero2hf.pipeline.load import find
from zero2hf.pipeline.resharded_folder import commit, is_in_place, require_replaceable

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
    family: str | None
    """`None` where a Megatron checkpoint was resharded without one."""
    dtype: str
    tp: int
    pp: int
    ep: int
    files: dict[Path, int]
    """Each file but Megatron's tracker, and its size."""
    mapping: dict[str, tuple[str, ...]]
    """Each tensor written, and the Hugging Face tensors that it is made of, if a family says so."""
    megatron_args: tuple[str, ...]
    """For Megatron's formats, the command-line arguments with which Megatron-LM builds this model and loads it."""
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    etp: int = 1
    vpp: int = 1
    layers_per_stage: tuple[int, ...] = ()
    """In the order of the layers: the first virtual stage of every rank, then the second."""
    iteration: int | None = None
    vllm_command: str | None = None
    """For `vllm`, a shell command that serves the result."""


def _write(plan: Plan, output: Path, options: Options, notes: Notes, write: WriteFiles) -> None:
    with staging_in(output) as staging:
        require_replaceable(plan, output, (), options.force)  # another process may have been faster
        staged = {staging / name: layout for name, layout in plan.files.items()}
        finite = FiniteCheck((), options.allow_nonfinite)
        total = sum(layout.streamed for layout in staged.values())
        with Reader(options.num_proc) as reader, progress("Writing", total, options.shows_progress) as advance:
            write(staged, reader, finite, advance, False)
        finite.report(notes)
        commit(plan, staging, output)


def _vllm_command(plan: Plan, output: Path) -> str:
    settings = (f"{name}={shlex.quote(value)}" for name, value in plan.load_env.items())
    return " ".join((*settings, shlex.join(("vllm", "serve", str(output), *plan.load_args))))


def _reshard(
    source: PathLike, output: Path, request: LayoutRequest, started: float, settings: Options, write: WriteFiles
) -> Resharding:
    notes = Notes(settings.quiet)
    found = find(source, settings, notes)
    plan = plan_resharding(found, request, settings, notes)
    is_done = not settings.force and is_in_place(plan, output, settings.num_proc)
    if not is_done:
        tensors = (placement.tensor for layout in plan.files.values() for placement in layout.placements)
        require_replaceable(plan, output, {storage.file.path for storage in storages_of(tensors)}, settings.force)
        require_space({output: sum(layout.size for layout in plan.files.values())})
        if not settings.dry_run:
            _write(plan, output, settings, notes, write)
    return Resharding(
        status="already resharded" if is_done else "dry run" if settings.dry_run else "resharded",
        source=found.path if isinstance(found, Export) else found.tag,
        output_dir=output,
        format=plan.format,
        family=plan.family,
        dtype=plan.dtype.name,
        tp=plan.layout.tp,
        pp=plan.layout.pp,
        ep=plan.layout.ep,
        files={output / name: layout.size for name, layout in plan.files.items() if name != TRACKER},
        mapping=dict(plan.mapping),
        megatron_args=(*plan.load_args, "--load", str(output)) if plan.entry == TRACKER else (),
        seconds=time.monotonic() - started,
        notes=tuple(notes.remarks),
        warnings=tuple(notes.warnings),
        etp=plan.etp,
        vpp=len(plan.layers_per_stage) // plan.layout.pp,
        layers_per_stage=plan.layers_per_stage,
        iteration=plan.iteration,
        vllm_command=_vllm_command(plan, output) if plan.format == "vllm" else None,
    )


def reshard(
    source: PathLike,
    output_dir: PathLike,
    *,
    format: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    etp: int | None = None,
    vpp: int | None = None,
    num_layers_per_pp_rank: Sequence[int] | None = None,
    layer_spec: str | None = None,
    padded_vocab_size: int | None = None,
    **options: Any,
) -> Resharding:
    """Write a Hugging Face model, or anything that `convert` reads, for Megatron, ModelScope or vLLM at any layout.

    `options` are the other long options of `zero2hf reshard` with underscores, and `progress=True` for a bar.
    """
    if format not in (None, *FORMATS):
        raise UsageError(f"--format cannot be '{format}'. Use one of: {', '.join(FORMATS)}.")
    request = LayoutRequest(format, layer_spec, tp, pp, ep, etp, vpp, num_layers_per_pp_rank, padded_vocab_size)
    for name, option in declared(LayoutRequest, "reshard"):
        if getattr(request, name) is not None:
            option.value_of(name, getattr(request, name))
    work = partial(_reshard, source, absolute(output_dir), request, time.monotonic())
    return alone_or_together(work, source, Options.parse(options, _OPTIONS))
