"""transformers as a `Library`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zero2hf.core.model import Document, Model, json_bytes
from zero2hf.filesystems.files import read_json
from zero2hf.libraries.side_files import collect_code, collect_side_files, has_tokenizer
from zero2hf.libraries.skeleton import Classes
from zero2hf.libraries.transformers.config import with_dtype
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions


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
            return replace(model, files=files)
        files |= model.files
        if not has_tokenizer(files):
            notes.remark("There is no tokenizer to carry over. --config takes one from a folder or the Hub.")
        if model.skeleton is None:
            document = json.loads(files["config.json"])
            files["config.json"] = json_bytes(with_dtype(document, model.dtype))
            _warn_unchecked(document, options, notes)
        elif "generation_config.json" not in files:
            from zero2hf.libraries.transformers.skeleton import Skeleton

            if isinstance(model.skeleton, Skeleton) and (derived := model.skeleton.generation_config()):
                files["generation_config.json"] = derived
        if options.trust_remote_code and model.config_path:
            files |= collect_code(files, [model.config_path.parent, *folders])
        return replace(model, files=files)


def _warn_unchecked(document: Document, options: ModelOptions, notes: Notes) -> None:
    why = f"transformers does not know the model type '{document.get('model_type')}'"
    remote = "--trust-remote-code checks them, and copies the code that loading needs"
    remedy = remote if document.get("auto_map") else "--import MODULE brings in your own class"
    notes.warn(
        "The tensors keep their training names and were not checked against a model"
        + ("." if options.no_model_check else f", since {why}. {remedy}.")
    )


LIBRARY = Transformers()
