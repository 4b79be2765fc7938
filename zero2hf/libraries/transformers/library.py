"""transformers as a `Library`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from zero2hf.core.model import Document, Model, json_bytes
from zero2hf.filesystems.files import read_json
from zero2hf.libraries.side_files import collect_code, collect_side_files, has_tokenizer, missing_code
from zero2hf.libraries.skeleton import Classes
from zero2hf.libraries.transformers.config import with_dtype
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.text import some


class Transformers:
    def claims(self, config: Path) -> bool:
        return "model_type" in read_json(config)

    def classes(
        self, config: Path, folders: Sequence[Path], options: ModelOptions, adapter_config: Document
    ) -> Classes | None:
        from zero2hf.libraries.transformers.classes import find_classes

        code_folders = folders if options.trust_remote_code else []
        return find_classes(read_json(config), code_folders, bool(options.imports), adapter_config)

    def package(self, model: Model, folders: Sequence[Path], options: ModelOptions, notes: Notes) -> Model:
        files = collect_side_files(folders)
        if model.weights is None:
            files.pop("generation_config.json", None)
        else:
            files |= model.files
            files |= _configs(model, files, options, notes)
            if not has_tokenizer(files):
                notes.remark("There is no tokenizer to carry over. --config takes one from a folder or the Hub.")
        files |= collect_code(files, [*([model.config_path.parent] if model.config_path else []), *folders])
        if absent := missing_code(files):
            notes.warn(f"The configs name {some(absent)}, which is in no folder at hand. Copy it to the output.")
        return replace(model, files=files)


def _configs(model: Model, files: Mapping[str, bytes], options: ModelOptions, notes: Notes) -> dict[str, bytes]:
    """The config of a model that no class has seen, or the generation config that its class derives."""
    if model.skeleton is None:
        document = json.loads(files["config.json"])
        _warn_unchecked(document, options, notes)
        return {"config.json": json_bytes(with_dtype(document, model.dtype))}
    from zero2hf.libraries.transformers.skeleton import Skeleton

    if "generation_config.json" in files or not isinstance(model.skeleton, Skeleton):
        return {}
    derived = model.skeleton.generation_config()
    return {"generation_config.json": derived} if derived else {}


def _warn_unchecked(document: Document, options: ModelOptions, notes: Notes) -> None:
    message = "The tensors keep their training names and were not checked against a model"
    if options.no_model_check:
        notes.warn(f"{message}.")
        return
    name = some(document.get("architectures") or ()) or f"the model type '{document.get('model_type')}'"
    if document.get("auto_map") and not options.trust_remote_code:
        remedy = " --trust-remote-code runs its code to check them."
    else:
        remedy = "" if options.imports else " --import MODULE brings in your own class."
    notes.warn(f"{message}, since transformers has no class for {name}.{remedy}")


LIBRARY = Transformers()
