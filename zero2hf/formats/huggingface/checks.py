"""Every fault of a model or adapter folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.core.manifest import Manifest
from zero2hf.engine.blocks import storages_of
from zero2hf.filesystems.files import RESTORE, read_json, whole_file
from zero2hf.formats.huggingface.side_files import CONVERT_AGAIN, check_side_files
from zero2hf.formats.huggingface.source import Export, Part
from zero2hf.libraries import skeleton_of
from zero2hf.models.matching.prefix import layer_pattern
from zero2hf.models.peft.adapters import AdapterParts
from zero2hf.models.peft.checks import check_by_names
from zero2hf.models.peft.configs import CONFIG_NAME, AdapterConfig
from zero2hf.models.training_names import packed_names
from zero2hf.pipeline.findings import Findings
from zero2hf.tensors import LazyTensor, Storage, Stored
from zero2hf.text import some

if TYPE_CHECKING:
    from zero2hf.libraries.transformers.skeleton import Skeleton


def _hollow(name: str, part: Part) -> str:
    return f"{name} in {part.folder} is hollow: ZeRO-3's placeholder was saved in its place. Convert the checkpoint."


def _check_model(part: Part, skeleton: Skeleton, findings: Findings) -> None:
    hollow = {name for name, tensor in part.tensors.items() if tensor.shape == (0,) != skeleton.shapes.get(name)}
    findings.add(_hollow(name, part) for name in sorted(hollow))
    reported = {skeleton.target(name) for name in hollow}
    reported.update(name for tie in skeleton.ties if reported.intersection(tie) for name in tie)
    loaded = (skeleton).as_loaded({name: tensor for name, tensor in part.tensors.items() if name not in hollow})
    for name in skeleton.required:
        if name in reported:
            continue
        if name not in loaded:
            findings.add([f"{part.folder} lacks {name}, which {skeleton.name} needs. {CONVERT_AGAIN}"])
        elif loaded[name].shape != skeleton.shapes[name]:
            shapes = f"the shape {loaded[name].shape}, but {skeleton.shapes[name]} by its config"
            findings.add([f"{name} in {part.folder} has {shapes}. {CONVERT_AGAIN}"])
    unused, patterns = (
        [name for name in loaded if name not in skeleton.shapes],
        set(map(layer_pattern, skeleton.shapes)),
    )
    if deeper := [name for name in unused if layer_pattern(name) in patterns and not skeleton.ignores(name)]:
        findings.add(
            [f"{skeleton.origin} has fewer layers than the weights, so {some(deeper)} would not load. Restore it."]
        )
    elif unused:
        findings.notes.warn(f"{skeleton.name} has no place for {some(unused)} in {part.folder}.")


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


def check_structure(export: Export, findings: Findings) -> set[str]:
    """All that needs no weight to be read. Returns the names of the model's buffers."""
    findings.add(export.faults)
    buffers: set[str] = set()
    if (model := export.model) and model.is_whole:
        if not model.tensors:
            findings.add([f"{export.path} holds no tensors at its top level. Point at a model's weights."])
        with findings.noting():
            if skeleton := skeleton_of(export.config, findings.options):
                _check_model(model, skeleton, findings)
                buffers = {name for name in model.tensors if skeleton.target(name) in skeleton.buffers}
            else:
                findings.notes.warn(
                    f"No config.json that transformers knows describes {export.path}, so it may lack tensors."
                )
                empty = [name for name, tensor in model.tensors.items() if tensor.shape == (0,)]
                findings.add(_hollow(name, model) for name in empty if name.endswith(("weight", "bias")))
                buffers = {name for name in model.tensors if "mask" in name.rpartition(".")[2]}
    for adapter in export.adapters:
        with findings.noting():
            if adapter.is_whole:
                _check_adapter(adapter, findings)
    check_side_files(export, findings)
    return buffers


def verify_export(export: Export, findings: Findings) -> None:
    buffers = check_structure(export, findings)
    for part in export.parts:
        with findings.noting():
            tensors, storages = _under_recorded_crcs(part, findings)
            findings.read_everything(tensors, buffers | packed_names(tensors), storages)
    findings.faults = [fault.replace(RESTORE, CONVERT_AGAIN) for fault in findings.faults]
