"""`zero2hf.inspect`. It reads metadata only, and must not import torch."""

from __future__ import annotations

import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from zero2hf.api.inspect_megatron import with_megatron
from zero2hf.containers import hf_weights
from zero2hf.containers.hf_weights import is_hollow
from zero2hf.core.checkpoint import Role
from zero2hf.core.location import Location
from zero2hf.core.manifest import Manifest
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.filesystems.files import PathLike, absolute, exists, read_json
from zero2hf.formats.deepspeed.read.moments import bytes_by_use
from zero2hf.formats.deepspeed.read.rank_files import RankFiles
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.read.reader import DeepSpeedCheckpoint, DeepSpeedReader
from zero2hf.formats.huggingface.source import Export
from zero2hf.formats.megatron.folders import TRACKER
from zero2hf.formats.megatron.read.reader import read_megatron
from zero2hf.models.hints import Hints, read_hints
from zero2hf.models.matching.prefix import guess_prefix
from zero2hf.models.model_folders import ModelFolders
from zero2hf.models.peft.configs import find_adapter_configs
from zero2hf.models.training_names import TrainingNames, clean_names
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.load import find
from zero2hf.runs.locate import is_finished, is_run, locate_also, steps_of_run, tags_in
from zero2hf.tensors import FLOAT32


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...] | None
    """`None` where the checkpoint names a tensor but left it out."""
    dtype: str
    role: str | None = None
    """trained, frozen or buffer"""
    tied_to: str | None = None


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. What does not apply, or cannot be told, is `None` or empty."""

    kind: Literal["checkpoint", "export", "run"]
    path: Path
    ok: bool = True
    """Whether it is whole, as far as metadata shows; `problems` says why not."""
    trainer: str | None = None
    format: str | None = None
    release: str | None = None
    stage: int | None = None
    ranks: int | None = None
    parallelism: dict[str, int] = field(default_factory=dict)
    """Of Megatron: the sizes tp, pp and ep."""
    step: int | None = None
    tags: tuple[str, ...] = ()
    finished: bool | None = None
    """By the trainer's marker files."""
    precision: str | None = None
    model_class: str | None = None
    trained_parameters: int | None = None
    frozen_parameters: int | None = None
    base_left_out: bool | None = None
    adapters: tuple[str, ...] = ()
    sizes: dict[str, int] = field(default_factory=dict)
    """Bytes by use: masters, moments and copies; of an export, weights."""
    output_bytes: int | None = None
    export: Path | None = None
    """The default output folder, if a finished export is in it."""
    problems: tuple[str, ...] = ()
    hollow: tuple[Path, ...] = ()
    next_command: str | None = None
    tensors: tuple[TensorInfo, ...] = ()
    steps: tuple[Inspection, ...] = ()


def _command(*words: object) -> str:
    return shlex.join(["zero2hf", *map(str, words)])


def _model_class(config: Path | None) -> str | None:
    document = read_json(config) if config else {}
    names = document.get("architectures")
    name = names[0] if isinstance(names, list) and names else document.get("model_type")
    return None if name is None else str(name)


def _hollow_files(location: Location) -> tuple[Path, ...]:
    folders = location.folders((location.trainer.config[0], location.trainer.adapter[0]))
    entries = (
        hf_weights.find_entry(f, n) for f in folders for n in (hf_weights.MODEL_ENTRIES, hf_weights.ADAPTER_ENTRIES)
    )
    return tuple(entry for entry in entries if entry and is_hollow(entry))


def _with_weights(report: Inspection, checkpoint: DeepSpeedCheckpoint, hints: Hints, options: Options) -> Inspection:
    location = checkpoint.location
    names = TrainingNames(clean_names(checkpoint.weights))
    parts = names.sort("", lambda name: False)
    with suppress(ModelError):
        parts = names.sort(names.peft_root() or guess_prefix(names.weights, None, location.trainer), lambda name: False)
    left_out = parts.looks_incomplete(checkpoint.frozen_excluded)

    numel: Counter[Role] = Counter()
    output_bytes = 0
    for name, weight in names.weights.items():
        if weight.tensor and not weight.tied_to:
            numel[weight.role] += weight.tensor.numel
            dtype = FLOAT32 if name in names.parsed else location.trainer.dtype or weight.dtype
            if weight.role is Role.TRAINED or not (parts.adapters and left_out):
                output_bytes += weight.tensor.numel * (dtype if weight.dtype.castable else weight.dtype).itemsize

    sources = ModelFolders(location, options, hints.base, None, Notes(silent=True))
    config, adapter_configs = sources.find_config(), find_adapter_configs(location, None)
    needs = ["--tag", location.tag.name] if location.siblings else []
    needs += [word for folder in options.also for word in ("--also", folder)]
    if parts.adapters and not adapter_configs and not hints.lora:
        needs += ["--adapter-config", "ADAPTER_CONFIG_JSON"]
    if left_out and not parts.adapters:
        needs += [] if hints.base else ["--base", "BASE_MODEL"]
    elif config is None and not (parts.adapters and left_out) and not hints.base:
        needs += ["--config", "MODEL_FOLDER_OR_ID"]
    command = (
        _command("verify", location.tag, report.export) if report.export else _command(location.step_folder, *needs)
    )
    return replace(
        report,
        format=checkpoint.format,
        stage=checkpoint.stage,
        ranks=checkpoint.ranks,
        precision=checkpoint.precision.name,
        model_class=_model_class(config),
        trained_parameters=numel[Role.TRAINED],
        frozen_parameters=numel[Role.FROZEN],
        base_left_out=left_out,
        adapters=tuple(parts.adapters),
        output_bytes=output_bytes,
        next_command=command,
        tensors=tuple(
            TensorInfo(name, w.tensor.shape if w.tensor else None, (w.tensor or w).dtype.name, w.role.value, w.tied_to)
            for name, w in checkpoint.weights.items()
        ),
    )


def _inspect_megatron(report: Inspection, location: Location, options: Options) -> Inspection:
    try:
        checkpoint = read_megatron(location, options)
        report, needs = with_megatron(report, checkpoint, options)
    except CheckpointError as fault:
        return replace(report, ok=False, format="Megatron", problems=(str(fault),))
    roles = {name: weight.role.value for name, weight in checkpoint.weights.items()}
    return replace(
        report,
        next_command=_command("verify", location.tag, report.export)
        if report.export
        else _command(location.tag, *needs),
        tensors=tuple(TensorInfo(name, t.shape, t.dtype.name, roles[name]) for name, t in checkpoint.tensors.items()),
    )


def _inspect_checkpoint(location: Location, options: Options) -> Inspection:
    exported = Manifest.read(location.default_output)
    report = Inspection(
        "checkpoint",
        location.tag,
        trainer=location.trainer.name,
        format="DeepSpeed",
        tags=tuple(tag.name for tag in tags_in(location.tag.parent)),
        finished=is_finished(location),
        export=location.default_output if exported and exported.content.get("complete") else None,
        hollow=_hollow_files(location),
        next_command=_command("verify", location.tag),
    )
    if location.trainer.megatron:
        return _inspect_megatron(report, location, options)
    faults: list[CheckpointError | ModelError] = []
    try:
        found: list[CheckpointError] = []
        also = [locate_also(path, location) for path in options.also]
        save = RankSet(RankFiles.find([location.tag, *also]), options.num_proc, found)
        faults += sorted(found, key=str)
        report = replace(report, sizes=bytes_by_use(save.files.items(), location.tag), stage=save.optimizer_stage)
        if save.has_first_model:
            report = replace(report, release=save.model(0).release, step=save.model(0).step, ranks=save.count_ranks(0))
        if not faults:
            reader = DeepSpeedReader(location, save, options.num_proc, Notes(silent=True))
            checkpoint = reader.read(by_value=False)
            report = _with_weights(report, checkpoint, read_hints(location, reader.first.root), options)
            if checkpoint.masters_lost:
                faults.append(save.listing.missing("all *_optim_states.pt files, and with them the master weights"))
    except (CheckpointError, ModelError) as fault:
        faults.append(fault)
    return replace(report, ok=not faults, problems=tuple(dict.fromkeys(map(str, faults))))


def _inspect_export(export: Export) -> Inspection:
    tensors = [(name, tensor) for part in export.parts for name, tensor in part.tensors.items()]
    dtypes: Counter[str] = Counter()
    for _, tensor in tensors:
        dtypes[tensor.dtype.name] += tensor.numel
    hollow = tuple(path for part in export.parts for path in part.files if is_hollow(path))
    problems = (*map(str, export.faults), *(f"{path} is hollow. Convert the checkpoint." for path in hollow))
    return Inspection(
        "export",
        export.path,
        ok=not problems,
        format="Hugging Face model" if export.config else "state dict" if export.model else "PEFT adapter",
        precision=next((name for name, _ in dtypes.most_common(1)), None),
        model_class=_model_class(export.config),
        adapters=tuple(part.folder.name for part in export.adapters),
        sizes={"weights": sum(tensor.nbytes for _, tensor in tensors)},
        problems=problems,
        hollow=hollow,
        next_command=_command("verify", export.path),
        tensors=tuple(TensorInfo(name, tensor.shape, tensor.dtype.name) for name, tensor in tensors),
    )


def inspect(path: PathLike, **options: Any) -> Inspection:
    """Describe a checkpoint, an export, or each step of a run. Takes `tag`, `also` and `num_proc`."""
    settings = Options.parse(options, ("tag", "also", "num_proc", "quiet", "progress"))
    folder = absolute(path)
    if settings.tag is None and is_run(folder):
        steps = tuple(replace(_inspect_checkpoint(step, settings), tensors=()) for step in steps_of_run(folder))
        if not any(exists(folder / name) for name in ("latest", TRACKER)):
            usable = [step for step in steps if step.ok and step.finished]
            return Inspection("run", folder, next_command=usable[-1].next_command if usable else None, steps=steps)
        with suppress(CheckpointError):  # the folder stands for one tag too, as it does for `convert`
            if isinstance(latest := find(folder, settings, Notes(silent=True)), Location):
                return replace(_inspect_checkpoint(latest, settings), steps=steps)
        return Inspection("run", folder, steps=steps)
    found = find(path, settings, Notes(settings.quiet))
    return _inspect_checkpoint(found, settings) if isinstance(found, Location) else _inspect_export(found)
