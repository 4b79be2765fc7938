"""The libraries that load an export, and so say what it must hold."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from zero2hf.errors import ModelError
from zero2hf.filesystems.files import is_file, read_json
from zero2hf.tensors import FLOAT32, DType

if TYPE_CHECKING:
    from zero2hf.core.model import Document, Model
    from zero2hf.libraries.skeleton import Classes, Read, Skeleton
    from zero2hf.notes import Notes
    from zero2hf.options import ModelOptions

# Each has a module `library` with a `LIBRARY`. The first to claim a config has it.
_PACKAGES = ("diffusers", "transformers", "sentence_transformers")
_DEFAULT = "transformers"


class Library(Protocol):
    """Only `classes` and `load` may import the library itself, which costs seconds and may not be installed."""

    file_stem: str | None  # of its weights files, if they are not named as those of transformers

    def claims(self, config: Path) -> bool:
        """Whether this file is the config of one of its models."""

    def classes(
        self, config: Path, document: Document, folders: Sequence[Path], options: ModelOptions, adapter_config: Document
    ) -> Classes | None:
        """`None` if it does not know the model. `document` is the content of `config`; `folders` may hold code."""

    def package(self, model: Model, folders: Sequence[Path], options: ModelOptions, notes: Notes) -> Model:
        """Complete `model` with what its loader expects: side files from `folders`, file names, forms of adapters.

        A model with weights comes with its config.json; one that is only adapters comes with no files.
        """

    def load(self, model: Model, read: Read) -> Any:
        """The real model without its adapters, as the library would load it from the export."""


def _library(package: str) -> Library:
    library: Library = importlib.import_module(f"{__name__}.{package}.library").LIBRARY
    return library


def find_library(config: Path) -> Library | None:
    """`None` for a file that is no model's config."""
    if not is_file(config):  # a config made from Megatron's arguments is known by their folder
        return None
    return next((library for library in map(_library, _PACKAGES) if library.claims(config)), None)


def library_of(config: Path | None) -> Library:
    """transformers, unless another library claims `config`."""
    return (config and find_library(config)) or _library(_DEFAULT)


def library_for(model: Model) -> Library:
    """The library that loads `model`. The config of a model of sentence-transformers is one of transformers."""
    return _library("sentence_transformers") if "modules.json" in model.files else library_of(model.config_path)


def import_modules(names: Sequence[str]) -> None:
    """Import the user's own model classes. Like `python -m`, this looks in the working folder too."""
    for name in names:
        folder, module = os.path.split(os.path.abspath(name[:-3])) if name.endswith(".py") else (os.getcwd(), name)
        sys.path.insert(0, folder)
        try:
            importlib.invalidate_caches()
            importlib.import_module(module)
        except Exception as error:
            raise ModelError(f"--import {name} failed: {error!r}. Check the name and PYTHONPATH.") from error
        finally:
            sys.path.remove(folder)


def classes_of(
    config: Path, options: ModelOptions, folders: Sequence[Path] = (), adapter_config: Document | None = None
) -> Classes | None:
    """The classes that `config` can stand for. `None` if no library knows the model, or none is to be asked."""
    if options.no_model_check:
        return None
    import_modules(options.imports)
    return library_of(config).classes(
        config, read_json(config), [config.parent, *folders], options, adapter_config or {}
    )


def skeleton_of(
    config: Path | None, options: ModelOptions, document: Document | None = None, dtype: DType = FLOAT32
) -> Skeleton | None:
    """The model that a saved folder's config declares, if a library knows it.

    A `document` is a config of transformers that stands in for the file, which then need not exist.
    """
    if config is None or (document is None and options.no_model_check):
        return None
    if document is None:
        document = read_json(config)
        classes = None if document.get("quantization_config") else classes_of(config, options)
    else:
        import_modules(options.imports)
        classes = _library(_DEFAULT).classes(config, document, [config.parent], options, {})
    return classes.skeleton(classes.declared, document, dtype, config) if classes and classes.declared else None
