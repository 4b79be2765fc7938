"""The modules that a sentence-transformers folder lists, and their files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from zero2hf.containers.hf_weights import MODEL_FILES
from zero2hf.filesystems.files import blaming, is_dir, is_file, is_plain_name, list_folder, read_json, read_small
from zero2hf.libraries.side_files import read_side_file

MODULES_FILE = "modules.json"
_SETTINGS = ("sentence_*_config.json", "router_config.json")
_ROOT_FILES = (MODULES_FILE, "config_sentence_transformers.json", *_SETTINGS)
HUB_PATTERNS = (*_ROOT_FILES, "[0-9]_*/*.json", "*_[0-9]_*/*.json")

_ROUTERS = ("Router", "Asym")
_WEIGHTLESS = ("Pooling", "Normalize", "Dropout", "SpladePooling", "LogitScore", "MultiVectorMask", *_ROUTERS)
BUILT_FROM_CONFIG = ("Dense", "LayerNorm", "WeightedLayerPooling", "SparseAutoEncoder")
_WEIGHTED = (*BUILT_FROM_CONFIG, "StaticEmbedding", "LSTM", "CNN")


@dataclass(frozen=True)
class Module:
    reference: str  # of its class
    path: str  # of its folder, relative to the model's; empty for that folder itself
    prefixes: tuple[str, ...]  # of its tensors in the state dict; several if routes share the module

    @property
    def kind(self) -> str:
        return self.reference.rpartition(".")[2]

    @property
    def is_builtin(self) -> bool:
        return self.reference.startswith("sentence_transformers.")

    @property
    def wraps_transformers(self) -> bool:
        return self.kind.endswith("Transformer") or self.kind == "CLIPModel"

    @property
    def has_weights(self) -> bool | None:
        """`None` where only its saved files can tell."""
        return self.kind in _WEIGHTED if self.is_builtin and self.kind in (*_WEIGHTED, *_WEIGHTLESS) else None

    def file(self, name: str) -> str:
        return f"{self.path}/{name}" if self.path else name


def _inside(path: str) -> str:
    parts = PurePosixPath(path).parts
    if not all(map(is_plain_name, parts)):
        raise ValueError(f"it puts a module outside its folder, in {path}")
    return "/".join(parts)


def _with_routes(module: Module, folder: Path) -> Iterator[Module]:
    """A module, and for a router the modules on its routes too."""
    yield module
    if module.kind not in _ROUTERS:
        return
    config = folder / module.file("router_config.json")
    config = config if is_file(config) else folder / module.file("config.json")
    document = read_json(config)
    with blaming(config):
        places: dict[str, list[str]] = {}
        for route, names in document["structure"].items():
            for index, name in enumerate(names):
                places.setdefault(name, []).extend(f"{outer}sub_modules.{route}.{index}." for outer in module.prefixes)
        if not all(map(_inside, places)):
            raise ValueError("it names a module without a folder")
        inner = [Module(str(document["types"][name]), module.file(name), tuple(places[name])) for name in places]
    for each in inner:
        yield from _with_routes(each, folder)


def read_modules(folder: Path) -> list[Module]:
    path = folder / MODULES_FILE
    with blaming(path):
        entries = json.loads(read_small(path))
        listed = [Module(str(entry["type"]), _inside(entry["path"]), (f"{entry['name']}.",)) for entry in entries]
    return [module for each in listed for module in _with_routes(each, folder)]


def _names_in(folder: Path) -> list[str]:
    return [name for name in list_folder(folder) if is_file(folder / name)] if is_dir(folder) else []


def module_files(folder: Path) -> dict[str, bytes]:
    """All but weights, and but the files of a model of transformers, which that library collects."""
    paths = [name for name in _names_in(folder) if any(fnmatch(name, pattern) for pattern in _ROOT_FILES)]
    for module in read_modules(folder):
        names = _names_in(folder / module.path)
        if module.wraps_transformers or not module.path:
            names = [name for name in names if any(fnmatch(name, pattern) for pattern in _SETTINGS)]
        paths += [module.file(name) for name in names if not MODEL_FILES.fullmatch(name)]
        if not module.is_builtin and is_file(folder / f"{module.reference.partition('.')[0]}.py"):
            paths += [name for name in _names_in(folder) if name.endswith(".py")]
    return {path: read_side_file(folder / path) for path in sorted(set(paths))}
