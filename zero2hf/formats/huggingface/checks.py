"""The faults of a model or adapter folder that show without reading its weights."""

from __future__ import annotations

import codecs
import os
from pathlib import Path
from typing import TYPE_CHECKING

from zlib_ng import zlib_ng

from zero2hf.containers.hf_weights import ADAPTER_FOLDER
from zero2hf.core.manifest import Manifest, is_newer_than_manifest
from zero2hf.core.side_files import parsed
from zero2hf.errors import Faults
from zero2hf.filesystems.files import damaged, exists, is_dir, matching, parse_json, read_json, read_small
from zero2hf.formats.huggingface.export import CONVERT_AGAIN, Export, SavedWeights
from zero2hf.models.matching.prefix import layer_pattern
from zero2hf.models.peft.adapters import AdapterParts
from zero2hf.models.peft.checks import check_by_names
from zero2hf.models.peft.configs import CONFIG_NAME, AdapterConfig
from zero2hf.notes import Notes
from zero2hf.text import some

if TYPE_CHECKING:
    from zero2hf.libraries.skeleton import Skeleton

_EDITABLE = ("config.json", "generation_config.json", CONFIG_NAME)


def _hollow(name: str, part: SavedWeights) -> str:
    return f"{name} in {part.folder} is hollow: ZeRO-3's placeholder was saved in its place. Convert the checkpoint."


def check_model(part: SavedWeights, skeleton: Skeleton | None, faults: Faults, notes: Notes) -> None:
    if not part.tensors:
        faults.add([f"{part.folder} holds no tensors at its top level. Point at a model's weights."])
    empty = {name for name, tensor in part.tensors.items() if tensor.shape == (0,)}
    if skeleton is None:
        notes.remark(f"No known config.json describes {part.folder}, so only its checkpoint can show what it lacks.")
        faults.add(_hollow(name, part) for name in sorted(empty) if name.endswith(("weight", "bias")))
        return

    hollow = {name for name in empty if skeleton.shapes.get(name) != (0,) and not name.endswith("_extra_state")}
    faults.add(_hollow(name, part) for name in sorted(hollow))
    reported = {skeleton.target(name) for name in hollow}
    reported.update(name for tie in skeleton.ties if reported.intersection(tie) for name in tie)
    loaded = skeleton.as_loaded({name: tensor for name, tensor in part.tensors.items() if name not in hollow})
    for name in (name for name in skeleton.required if name not in reported):
        if name not in loaded:
            faults.add([f"{part.folder} lacks {name}, which {skeleton.name} needs. {CONVERT_AGAIN}"])
        elif loaded[name].shape != skeleton.shapes[name]:
            shapes = f"the shape {loaded[name].shape}, but {skeleton.shapes[name]} by its config"
            faults.add([f"{name} in {part.folder} has {shapes}. {CONVERT_AGAIN}"])

    unused = [name for name in loaded if name not in skeleton.shapes]
    patterns = set(map(layer_pattern, skeleton.shapes))
    # Multi-token prediction layers follow the model's own, and each has this projection.
    mtp_layers = tuple(name.removesuffix("eh_proj.weight") for name in unused if name.endswith(".eh_proj.weight"))
    unexpected = (name for name in unused if not name.startswith(mtp_layers) and not skeleton.ignores(name))
    if deeper := [name for name in unexpected if layer_pattern(name) in patterns]:
        faults.add(
            [f"{skeleton.origin} has fewer layers than the weights, so {some(deeper)} would not load. Restore it."]
        )
    elif unused:
        notes.remark(f"{skeleton.name} does not load {some(unused)}, which {part.folder} also holds.")


def check_adapter(part: SavedWeights, faults: Faults) -> None:
    if not part.is_whole:
        return
    hollow = [name for name, tensor in part.tensors.items() if tensor.shape == (0,)]
    faults.add(_hollow(name, part) for name in hollow)
    if not part.tensors:
        faults.add([f"The adapter in {part.folder} is hollow: it has no tensors. Convert the checkpoint."])
    config = AdapterConfig(read_json(part.folder / CONFIG_NAME), part.folder / CONFIG_NAME, in_checkpoint=False)
    if part.tensors and not hollow:
        check_by_names(AdapterParts(part.folder.name, config, part.tensors))


def _check_recorded(folder: Path, manifest: Manifest, faults: Faults, notes: Notes) -> None:
    """Every file that `zero2hf.json` lists. The CRCs of the weights are checked as they are read."""
    if not manifest.is_complete:
        faults.add([f"The export in {folder} was never finished. Run its conversion again."])
    for name in manifest.names:
        path = folder / name
        if not exists(path):
            if not any(str(path) in fault for fault in faults.found):
                faults.add([f"{path} was written with this export and is gone. {CONVERT_AGAIN}"])
        elif not manifest.is_weights(name) or name.endswith(".json"):
            with faults.noting():
                data = read_small(path)
                if manifest.crc(name) in (None, zlib_ng.crc32(data)):
                    continue
                if path.name in _EDITABLE and is_newer_than_manifest(folder, name) and parsed(data):
                    notes.warn(f"{path} was edited after the export. Only its checkpoint can show what that changed.")
                else:
                    faults.add([f"{path} is not as it was written: it does not match its CRC-32. {CONVERT_AGAIN}"])
    if manifest.content.get("holds_adapter") and not Manifest.read(folder / ADAPTER_FOLDER):
        faults.add([f"{folder / ADAPTER_FOLDER} was written with this model and is gone. {CONVERT_AGAIN}"])


def _check_json(path: Path, faults: Faults, notes: Notes) -> None:
    data = read_small(path)
    if parsed(data) is None:
        raise damaged(path, "it holds no JSON")
    if path.name.endswith("config.json") and data.startswith(codecs.BOM_UTF8):
        faults.add([f"{path} starts with a byte order mark, which transformers cannot read. Save it without one."])
    base = parse_json(path, data).get("base_model_name_or_path") if path.name == CONFIG_NAME else None
    if isinstance(base, str) and os.path.isabs(base) and not exists(Path(base)):
        notes.warn(f"{path} names the base {base}, which this machine lacks. Edit that path if the base has moved.")


def check_side_files(export: Export, faults: Faults, notes: Notes) -> None:
    if not is_dir(export.location.tag):
        return
    for folder in sorted({export.location.tag, *(part.folder for part in export.parts)}):
        if manifest := Manifest.read(folder):
            _check_recorded(folder, manifest, faults, notes)
        for name in matching(folder, ("*config.json", "tokenizer*.json", "*vocab*.json", "*token*_map.json")):
            if not any(str(folder / name) in fault for fault in faults.found):
                with faults.noting():
                    _check_json(folder / name, faults, notes)
