"""Every private API of transformers and torch that zero2hf uses, for transformers 4.57 and 5.

tests/libraries/test_architectures.py compares the outcome with real `save_pretrained` under both.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode

from zero2hf.imports import import_less

__all__ = ["DispatchMode"]

import_less()

CONVERTS_ON_LOAD = int(transformers.__version__.partition(".")[0]) >= 5
StateDict = dict[str, torch.Tensor]


def storage_identity(tensor: torch.Tensor) -> Hashable:
    identity: int = tensor.untyped_storage()._cdata
    return identity


def build_on_meta(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    with torch.device("meta"):
        return model_class._from_config(config, dtype=dtype, attn_implementation="eager")


def class_names(model_type: str) -> dict[str, list[str]]:
    """The classes of a model type, by the task in the name of their `MODEL_FOR_*` table."""
    from transformers.models.auto import modeling_auto

    found = {}
    for table, entries in vars(modeling_auto).items():
        if table.startswith("MODEL_") and table.endswith("MAPPING_NAMES") and model_type in entries:
            names = entries[model_type]
            task = table.removeprefix("MODEL_").removeprefix("FOR_").removesuffix("MAPPING_NAMES").strip("_")
            found[task] = [names] if isinstance(names, str) else list(names)
    return found


def tied_patterns(model: Any) -> list[str]:
    """Of names that share a tensor, `save_pretrained` drops those that match."""
    patterns: list[str] = transformers.modeling_utils._get_tied_weight_keys(model)
    return patterns


def never_saved(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def ignored_on_load(model: Any, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())


def kept_in_fp32(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    if CONVERTS_ON_LOAD:
        patterns = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    else:
        modules = list(model._keep_in_fp32_modules or ()) if dtype == torch.float16 else []
        modules += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        patterns = [rf"(^|\.){module}($|\.)" for module in modules]
    return lambda name: any(re.search(pattern, name) for pattern in patterns)


def _put(loaded: StateDict, name: str, tensor: torch.Tensor) -> None:
    if loaded.setdefault(name, tensor) is not tensor:
        raise ValueError(f"two tensors claim the place of {name}")


class Renamer:
    """The regex renames with which transformers 4 loads and saves some multimodal models."""

    def __init__(self, model: Any) -> None:
        self.model, self.names = model, model.state_dict()
        self._mapping: dict[str, str] = {}
        if not CONVERTS_ON_LOAD:
            lineage = [cls.__name__.lower() for cls in type(model).__mro__[:-1]]
            if any(family in name for family in transformers.modeling_utils.VLMS for name in lineage):
                self._mapping = model._checkpoint_conversion_mapping

    @staticmethod
    def _first_match(name: str, rules: Iterable[tuple[str, str]]) -> str:
        for pattern, replacement in rules:
            renamed, changes = re.subn(pattern, replacement, name)
            if changes:
                return renamed
        return name

    def renamed(self, name: str) -> str:
        """A saved name after the renames of loading, before any fusing or splitting."""
        name = self._first_match(name, self._mapping.items())
        name = self._first_match(
            name, (("LayerNorm.gamma$", "LayerNorm.weight"), ("LayerNorm.beta$", "LayerNorm.bias"))
        )
        prefix = f"{self.model.base_model_prefix}."
        return next((n for n in (name, prefix + name, name.removeprefix(prefix)) if n in self.names), name)

    def target(self, name: str) -> str | None:
        """The first tensor of the model that a saved name goes into."""
        renamed = self.renamed(name)
        return next((candidate for candidate in (renamed, name) if candidate in self.names), None)

    def load(self, saved: StateDict) -> StateDict:
        loaded: StateDict = {}
        for name, tensor in saved.items():
            if target := self.target(name):
                _put(loaded, target, tensor)
        return loaded

    def save(self, tensors: StateDict, like: Iterable[str], only: bool) -> StateDict:
        """Undo the conversions that loading the names `like` takes; unless `only`, also the usual ones."""
        rules = [(new, re.sub(r"\(.*\)", "", old.lstrip("^"))) for old, new in self._mapping.items()]
        return {self._first_match(name, rules): tensor for name, tensor in tensors.items()}


class Converter(Renamer):
    """Transformers 5 also fuses, splits and transposes."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        from transformers import core_model_loading

        self._core = core_model_loading
        self._lookup = self._transforms()
        self._destination = cache(partial(self._route, transforms=self._lookup))

    def _transforms(self, legacy: bool = True) -> list[Any]:
        """Fresh ones, since each remembers whether it was used."""
        from transformers.conversion_mapping import get_model_conversion_mapping

        return copy.deepcopy(list(get_model_conversion_mapping(self.model, add_legacy=legacy)))

    def _route(self, name: str, transforms: list[Any], convert: bool = True) -> tuple[str, str | None]:
        renamings = [entry for entry in transforms if isinstance(entry, self._core.WeightRenaming)]
        converters = [entry for entry in transforms if convert and isinstance(entry, self._core.WeightConverter)]
        prefix = self.model.base_model_prefix
        target, pattern = self._core.rename_source_key(name, renamings, converters, prefix, self.names)
        return (name, None) if target not in self.names and name in self.names else (target, pattern)

    def renamed(self, name: str) -> str:
        return self._route(name, self._lookup, convert=False)[0]

    def target(self, name: str) -> str | None:
        target = self._destination(name)[0]
        return target if target in self.names else None

    def load(self, saved: StateDict) -> StateDict:
        converters = [entry for entry in self._transforms() if isinstance(entry, self._core.WeightConverter)]
        by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
        loaded: StateDict = {}
        gathered: dict[str, Any] = {}
        for name in sorted(saved, key=self._core.dot_natural_key):
            target, pattern = self._destination(name)
            if target in self.names and pattern is None:
                _put(loaded, target, saved[name])
            elif target in self.names:
                if target not in gathered:
                    gathered[target] = copy.deepcopy(by_pattern[pattern])
                gathered[target].add_tensor(target, name, pattern, saved[name])
        for first, converter in gathered.items():
            results: Mapping[str, Any] = converter.convert(first, model=self.model, config=self.model.config)
            for name, value in results.items():
                _put(loaded, name, value[0] if isinstance(value, list) else value)
        return loaded

    def save(self, tensors: StateDict, like: Iterable[str], only: bool) -> StateDict:
        transforms = self._transforms(legacy=only)
        for name in sorted(like, key=self._core.dot_natural_key):
            self._route(name, transforms)
        # The usual ones are what a model built from a config undoes: all but changes of prefix.
        self.model._weight_conversions = [
            entry
            for entry in transforms
            if entry.was_used() or not (only or isinstance(entry, self._core.PrefixChange))
        ]
        if not self.model._weight_conversions:
            return tensors
        reverted: StateDict = self._core.revert_weight_conversion(self.model, tensors)
        return reverted


def conversions(model: Any) -> Renamer:
    return Converter(model) if CONVERTS_ON_LOAD else Renamer(model)
