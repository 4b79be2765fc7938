"""transformers as a `Library`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.core.model import Document, Model, json_bytes
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import read_json
from zero2hf.libraries.side_files import collect_code, collect_side_files, has_tokenizer, missing_code
from zero2hf.libraries.skeleton import Classes, Read, no_class, warn_unchecked
from zero2hf.libraries.transformers.config import with_dtype
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.text import some


class Transformers:
    file_stem = None

    def claims(self, config: Path) -> bool:
        return "model_type" in read_json(config)

    def classes(
        self, config: Path, document: Document, folders: Sequence[Path], options: ModelOptions, adapter_config: Document
    ) -> Classes | None:
        from zero2hf.libraries.transformers.classes import find_classes

        code_folders = folders if options.trust_remote_code else []
        return find_classes(document, code_folders, bool(options.imports), adapter_config)

    def package(self, model: Model, folders: Sequence[Path], options: ModelOptions, notes: Notes) -> Model:
        files = collect_side_files(folders)
        if model.weights is None:
            files.pop("generation_config.json", None)
        else:
            files |= model.files
            files |= _configs(model, files, options, notes)
            if not has_tokenizer(files):
                notes.remark("There is no tokenizer to carry over. Give --config a folder or Hub id that has one.")
        files |= collect_code(files, [*([model.config_path.parent] if model.config_path else []), *folders])
        if absent := missing_code(files):
            notes.warn(f"The configs name {some(absent)}, which is in no folder at hand. Copy it to the output.")
        return replace(model, files=files)

    def load(self, model: Model, read: Read) -> Any:
        import transformers

        from zero2hf.libraries.transformers.skeleton import Skeleton

        skeleton = model.skeleton
        if not isinstance(skeleton, Skeleton) or model.weights is None:
            raise no_class("transformers", model)
        loaded, report = skeleton.model_class.from_pretrained(
            None,
            config=skeleton.make_config(),
            state_dict=read(model.weights),
            dtype=skeleton.dtype.as_torch,
            output_loading_info=True,
        )
        if odd := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
            raise ModelError(
                f"transformers did not load {odd[0]} into {skeleton.name}. Use convert, and load its output."
            )
        if "generation_config.json" in model.files and loaded.can_generate():
            generation = json.loads(model.files["generation_config.json"])
            loaded.generation_config = transformers.GenerationConfig.from_dict(generation)
        return loaded


def _configs(model: Model, files: Mapping[str, bytes], options: ModelOptions, notes: Notes) -> dict[str, bytes]:
    """The config of a model that no class has seen, or the generation config that its class derives."""
    if model.skeleton is None:
        document = json.loads(files["config.json"])
        name = some(document.get("architectures") or ()) or f"the model type '{document.get('model_type')}'"
        warn_unchecked("transformers", name, document, options, notes)
        return {"config.json": json_bytes(with_dtype(document, model.dtype))}
    from zero2hf.libraries.transformers.skeleton import Skeleton

    if "generation_config.json" in files or not isinstance(model.skeleton, Skeleton):
        return {}
    derived = model.skeleton.generation_config()
    return {"generation_config.json": derived} if derived else {}


LIBRARY = Transformers()
