"""Every fault of a model or adapter folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.checkpoints.export import Export, Part
from zero2hf.containers.files import read_json, whole_file
from zero2hf.engine.blocks import storages_of
from zero2hf.exports.manifest import Manifest
from zero2hf.models.adapter_checks import check_by_names
from zero2hf.models.adapter_configs import CONFIG_NAME, AdapterConfig
from zero2hf.models.adapters import AdapterParts
from zero2hf.models.training_names import packed_names
from zero2hf.options import Options
from zero2hf.tensors import FLOAT32, LazyTensor, Storage, Stored
from zero2hf.text import some
from zero2hf.verification.findings import Findings

if TYPE_CHECKING:
    from zero2hf.models.blueprint import Blueprint

_CONVERT_AGAIN = "Convert the checkpoint again."


def blueprint_of(config: Path | None, options: Options) -> Blueprint | None:
    if config is None or options.no_model_check:
        return None
    from zero2hf.models.blueprint import Blueprint
    from zero2hf.models.classes import find_classes, import_modules

    import_modules(options.imports)
    document = read_json(config)
    classes = find_classes(document, [config.parent] if options.trust_remote_code else [], bool(options.imports), None)
    if not classes or not classes.declared or document.get("quantization_config"):
        return None
    return Blueprint(classes.declared, classes.config_class, document, FLOAT32, config)


def as_loaded(tensors: dict[str, LazyTensor], blueprint: Blueprint) -> dict[str, LazyTensor]:
    """What the model holds after loading, ties included, and then the tensors that it has no place for."""
    loaded = blueprint.load(tensors)
    for tie in blueprint.ties:
        if present := next(filter(loaded.__contains__, tie), None):
            loaded = dict.fromkeys(tie, loaded[present]) | loaded
    return loaded | {name: tensor for name, tensor in tensors.items() if blueprint.conversions.target(name) is None}


def _hollow(name: str, part: Part) -> str:
    return f"{name} in {part.folder} is hollow: ZeRO-3's placeholder was saved in its place. Convert the checkpoint."


def _check_model(part: Part, blueprint: Blueprint, findings: Findings) -> None:
    hollow = {name for name, tensor in part.tensors.items() if tensor.shape == (0,) != blueprint.shapes.get(name)}
    findings.add(_hollow(name, part) for name in sorted(hollow))
    reported = {blueprint.conversions.target(name) for name in hollow}
    reported.update(name for tie in blueprint.ties if reported.intersection(tie) for name in tie)
    loaded = as_loaded({name: tensor for name, tensor in part.tensors.items() if name not in hollow}, blueprint)
    for name in blueprint.required:
        if name in reported:
            continue
        if name not in loaded:
            findings.add([f"{part.folder} lacks {name}, which {blueprint.name} needs. {_CONVERT_AGAIN}"])
        elif loaded[name].shape != blueprint.shapes[name]:
            shapes = f"the shape {loaded[name].shape}, but {blueprint.shapes[name]} by its config"
            findings.add([f"{name} in {part.folder} has {shapes}. {_CONVERT_AGAIN}"])
    if unused := [name for name in loaded if name not in blueprint.shapes]:
        findings.notes.warn(f"{blueprint.name} has no place for {some(unused)} in {part.folder}.")


def _check_adapter(part: Part, findings: Findings) -> None:
    findings.add(_hollow(name, part) for name, tensor in part.tensors.items() if tensor.shape == (0,))
    if not part.tensors:
        findings.add([f"The adapter in {part.folder} is hollow: it has no tensors. Convert the checkpoint."])
    config = AdapterConfig(read_json(part.folder / CONFIG_NAME), part.folder / CONFIG_NAME, in_checkpoint=False)
    if part.tensors and all(tensor.shape != (0,) for tensor in part.tensors.values()):
        check_by_names(AdapterParts(part.folder.name, config, part.tensors))


def _under_recorded_crcs(part: Part, findings: Findings) -> tuple[dict[str, LazyTensor], list[Storage]]:
    """safetensors has no checksums, but zero2hf records each file's. They can add a fault, never excuse one."""
    wholes: dict[Path, Storage] = {}
    for path in part.files:
        for folder in (part.folder, part.folder.parent):
            manifest = Manifest.read(folder)
            if manifest and (crc := manifest.crc(os.path.relpath(path, folder))) is not None:
                wholes[path] = whole_file(path, crc)
    if unguarded := [path.name for path in part.files if path not in wholes and path.suffix == ".safetensors"]:
        findings.notes.warn(f"No checksum is recorded for {some(unguarded)}. Compare it with its checkpoint too.")
    tensors = dict(part.tensors)
    for name, tensor in part.tensors.items():
        if isinstance(tensor, Stored) and (whole := wholes.get(tensor.storage.file.path)):
            offset, misaligned = divmod(tensor.storage.offset, tensor.dtype.itemsize)
            if not misaligned:  # as part of the whole file, so that one read serves both checks
                tensors[name] = Stored(whole, tensor.dtype, tensor.shape, offset + tensor.offset)
    return tensors, list(dict.fromkeys((*storages_of(tensors.values()), *wholes.values())))


def verify_export(export: Export, findings: Findings) -> None:
    findings.add(export.faults)
    buffers: set[str] = set()
    if (model := export.model) and model.is_whole:
        with findings.noting():
            if blueprint := blueprint_of(export.config, findings.options):
                _check_model(model, blueprint, findings)
                buffers = {name for name in model.tensors if blueprint.conversions.target(name) in blueprint.buffers}
            else:
                findings.notes.warn(f"No class of transformers describes {model.folder}, so it may lack tensors.")
                empty = [name for name, tensor in model.tensors.items() if tensor.shape == (0,)]
                parameters = [name for name in empty if name.endswith(("weight", "bias"))]
                findings.add(_hollow(name, model) for name in parameters)
                buffers = {name for name in model.tensors if "mask" in name.rpartition(".")[2]}
    for adapter in export.adapters:
        with findings.noting():
            if adapter.is_whole:
                _check_adapter(adapter, findings)
    for part in export.parts:
        with findings.noting():
            tensors, storages = _under_recorded_crcs(part, findings)
            findings.read_everything(tensors, buffers | packed_names(tensors), storages)
    for folder in {part.folder for part in export.parts}:
        if os.path.isdir(export.path) and (manifest := Manifest.read(folder)):
            gone = [
                name
                for name in manifest.content["weights"]
                if name in manifest.names and not os.path.exists(folder / name)
            ]
            findings.add(
                f"{folder / name} was written with this export and is gone. {_CONVERT_AGAIN}"
                for name in gone
                if not export.faults
            )
