"""sentence-transformers as a `Library`. It is asked about the modules that have weights of their own."""

from __future__ import annotations

import inspect
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.core.model import Document, Model
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import is_file, read_json
from zero2hf.libraries.sentence_transformers.modules import (
    BUILT_FROM_CONFIG,
    MODULES_FILE,
    Module,
    module_files,
    read_modules,
)
from zero2hf.libraries.skeleton import Classes, Read, Skeleton, needing_extra
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions

_MODEL_TYPES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")


class ModuleSkeleton(Skeleton):
    """A module that its config alone describes, such as a dense layer."""

    def build(self) -> Any:
        import torch

        accepted = inspect.signature(self.model_class).parameters
        arguments = {key: value for key, value in self.document.items() if key in accepted}
        try:
            with torch.device("meta"):
                if "activation_function" in arguments:
                    name = str(arguments["activation_function"]).rpartition(".")[2]
                    arguments["activation_function"] = torch.nn.PReLU() if name == "PReLU" else None  # has a weight
                return self.model_class(**arguments)
        except Exception as error:
            raise ModelError(
                f"sentence-transformers cannot build {self.name} from {self.origin}: {error!r:.300}. Check that file."
            ) from error


def _module_of(config: Path) -> Module | None:
    folder = next((folder for folder in config.parents[1:3] if is_file(folder / MODULES_FILE)), None)
    modules = read_modules(folder) if folder else []
    return next((module for module in modules if folder and folder / module.path == config.parent), None)


class SentenceTransformers:
    file_stem = None

    def claims(self, config: Path) -> bool:
        return _module_of(config) is not None

    def classes(
        self, config: Path, document: Document, folders: Sequence[Path], options: ModelOptions, adapter_config: Document
    ) -> Classes | None:
        module = _module_of(config)
        if module is None or not module.is_builtin or module.kind not in BUILT_FROM_CONFIG:
            return None
        with needing_extra("sentence-transformers", config):
            from sentence_transformers.util import import_from_string

            found = import_from_string(module.reference)
        return Classes(ModuleSkeleton, found)

    def package(self, model: Model, folders: Sequence[Path], options: ModelOptions, notes: Notes) -> Model:
        folder = next((folder for folder in folders if is_file(folder / MODULES_FILE)), None)
        if folder is None:
            raise ModelError(f"{model.config_path} is one module's. Give --config the folder that has {MODULES_FILE}.")
        files = {**model.files, **module_files(folder)}
        settings = folder / "config_sentence_transformers.json"
        kind = read_json(settings).get("model_type") if is_file(settings) else None
        config = json.loads(files.get("config.json", "{}"))
        is_remote = "auto_map" in config or any(name.endswith(".py") for name in files)
        arguments = "{folder}, trust_remote_code=True" if is_remote else "{folder}"
        loader = f"model = sentence_transformers.{kind if kind in _MODEL_TYPES else _MODEL_TYPES[0]}({arguments})"
        return replace(model, files=files, loader=loader)

    def load(self, model: Model, read: Read) -> Any:
        raise ModelError("sentence-transformers loads a model only from a folder. Use convert, and load its output.")


LIBRARY = SentenceTransformers()
