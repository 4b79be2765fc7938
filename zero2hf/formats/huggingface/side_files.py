"""An export's files besides its weights, and its ties to other folders."""

from __future__ import annotations

import codecs
import os
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from zero2hf.core.location import Location
from zero2hf.core.manifest import Manifest
from zero2hf.filesystems.files import exists, is_dir, list_folder, parse_json, read_small, real_path
from zero2hf.formats.huggingface.source import Export
from zero2hf.formats.huggingface.target import ADAPTER_FOLDER
from zero2hf.models.peft.configs import CONFIG_NAME
from zero2hf.pipeline.findings import Findings
from zero2hf.text import some

CONVERT_AGAIN = "Convert the checkpoint again, with --force."
# Saving, or the Trainer, changes these without changing what the weights mean.
_VOLATILE = frozenset(
    {"dtype", "torch_dtype", "transformers_version", "use_cache", "_name_or_path", "architectures"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "tie_word_embeddings"}
)


def _check_recorded(folder: Path, manifest: Manifest, findings: Findings) -> None:
    changed = []
    for name in manifest.names:
        if not exists(folder / name):
            if not any(name in fault for fault in findings.faults):
                findings.add([f"{folder / name} was written with this export and is gone. {CONVERT_AGAIN}"])
        elif name not in manifest.content["weights"]:
            with findings.noting():
                changed += [name] * (manifest.crc(name) not in (None, zlib_ng.crc32(read_small(folder / name))))
    if manifest.content.get("holds_adapter") and not Manifest.read(folder / ADAPTER_FOLDER):
        findings.add([f"{folder / ADAPTER_FOLDER} was written with this model and is gone. {CONVERT_AGAIN}"])
    if changed:
        findings.notes.warn(f"Changed since the export was written: {some(changed)} in {folder}.")


def check_side_files(export: Export, findings: Findings) -> None:
    if not is_dir(export.path):
        return
    for folder in sorted({export.path, *(part.folder for part in export.parts)}):
        if manifest := Manifest.read(folder):
            _check_recorded(folder, manifest, findings)
        for path in (folder / name for name in list_folder(folder) if name.endswith("config.json")):
            with findings.noting():
                content = parse_json(path, data := read_small(path))
                base = content.get("base_model_name_or_path") if path.name == CONFIG_NAME else None
                if content and data.startswith(codecs.BOM_UTF8):
                    findings.notes.warn(f"{path} starts with a byte order mark, which transformers cannot read.")
                if isinstance(base, str) and os.path.isabs(base) and not exists(Path(base)):
                    findings.notes.warn(f"{path} names the base {base}, which does not exist. Edit that path.")


def warn_if_inside(export: Export, location: Location, findings: Findings) -> None:
    """People verify in order to delete."""
    step = real_path(location.step_folder)
    if any(real_path(path).is_relative_to(step) for part in export.parts for path in part.files):
        whole = "" if step == real_path(location.tag) else f", or delete only {location.tag}"
        findings.notes.remark(f"The export's weights lie inside {step}. Move them out before deleting that{whole}.")


def config_differences(ours: dict[str, Any], theirs: dict[str, Any], path: str = "") -> list[str]:
    """Of the settings that both state: releases of transformers differ in which they write."""
    found = []
    for key in sorted(ours.keys() & theirs.keys() - _VOLATILE):
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            found += config_differences(ours[key], theirs[key], f"{path}{key}.")
        elif ours[key] != theirs[key]:
            found.append(f"{path}{key} is {ours[key]!r:.40} on one side and {theirs[key]!r:.40} on the other")
    return found
