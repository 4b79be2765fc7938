"""Exports into a step's own folder without getting in the way of a trainer that deletes it.

`shutil.rmtree` fails when an entry comes or goes under it, and that ends a Lightning or accelerate run. So the
export is made elsewhere, and enters the step by one rename, which cannot bring a deleted step back either.
"""

from __future__ import annotations

import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from zero2hf.api.convert import Conversion, convert
from zero2hf.core import manifest
from zero2hf.core.model import json_bytes
from zero2hf.engine.writer import write_small_files
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import read_json, real_path
from zero2hf.filesystems.local import keeping_its_age, sync_folder, writing
from zero2hf.hooks.steps import Step, StepSnapshot
from zero2hf.models.peft.configs import CONFIG_NAME


def _readdress(made: Path, final: Path, tag: Path) -> None:
    """Manifests and adapter configs mention the export's own place."""
    edited = {}
    for path in made.rglob(CONFIG_NAME):
        if (content := read_json(path)).get("base_model_name_or_path") == str(made):
            edited[path] = json_bytes(content | {"base_model_name_or_path": str(final)})
    for path in made.rglob(manifest.NAME):
        content, folder = read_json(path), final / path.parent.relative_to(made)
        content["source"]["path"] = os.path.relpath(real_path(tag), real_path(folder))
        for name in filter(lambda name: path.parent / name in edited, content["files"]):
            content["crc32"][name] = zlib_ng.crc32(edited[path.parent / name])
        edited[path] = json_bytes(content)
    for path in edited:
        os.unlink(path)
    write_small_files(edited)


def _moved(folder: Path | None, made: Path, final: Path) -> Path | None:
    return final / folder.relative_to(made) if folder and folder.is_relative_to(made) else folder


def convert_into_step(
    step: Step, seen: StepSnapshot, final: Path, workplace: Path, options: dict[str, Any]
) -> Conversion:
    """`final` lies in the step's folder and does not exist. Only the result's two folders are brought up to date."""
    folder = step.location.step_folder
    shutil.rmtree(workplace, ignore_errors=True)  # from a sweep that was killed
    try:
        result = convert(step.location.tag, workplace, **options)
        with writing(final):
            _readdress(workplace, final, step.location.tag)
            with keeping_its_age(folder):
                if not seen.still_holds(step):
                    raise CheckpointError(f"{folder} changed while it was being converted. Sweep again.")
                for parent in reversed(final.relative_to(folder).parents[:-1]):
                    (folder / parent).mkdir(exist_ok=True)
                os.rename(workplace, final)
        sync_folder(final.parent)
    finally:
        shutil.rmtree(workplace, ignore_errors=True)
    model, adapter = (_moved(each, workplace, final) for each in (result.model_dir, result.adapter_dir))
    return replace(result, model_dir=model, adapter_dir=adapter)
