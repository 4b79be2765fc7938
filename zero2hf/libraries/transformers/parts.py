"""The parts of a composite model that can be loaded and trained alone: its language model, or Omni's thinker."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import transformers

from zero2hf.core.model import Document
from zero2hf.libraries.transformers import internals

KeyPath = tuple[str, ...]  # leads to a section of a config


def _sub_configs(config: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key in config.sub_configs:
        if isinstance(section := getattr(config, key, None), transformers.PretrainedConfig):
            yield (*path, key), section
            yield from _sub_configs(section, (*path, key))


def submodels(model: Any) -> dict[str, Any]:
    """The models inside `model` that have a config of their own, by their prefix."""
    return {
        f"{name}.": module
        for name, module in model.named_modules()
        if isinstance(module, transformers.PreTrainedModel) and type(module.config) is not type(model.config)
    }


def part_classes(model: Any) -> Iterator[tuple[Any, Any, Document]]:
    """Each part's class, config class and config. The language model comes with each of its heads too."""
    text = model.config.get_text_config()
    types = (text.model_type, model.config.model_type) if text is not model.config else ()
    names = [name for each in types for names in internals.class_names(each).values() for name in names]
    with_heads = (getattr(transformers, name, None) for name in names)
    found = [(cls, text) for cls in with_heads if getattr(cls, "config_class", None) is type(text)]
    found += [(type(module), module.config) for module in submodels(model).values()]
    distinct = {(cls, type(config), config.to_json_string(use_diff=True)): None for cls, config in found}
    for model_class, config_class, text_of_config in distinct:
        yield model_class, config_class, json.loads(text_of_config)


def locate(part: Any, whole: Any) -> tuple[KeyPath, dict[str, str]] | None:
    """Where `whole` keeps the config of `part`, and the name that each tensor of `part` would have in it."""
    backbone = "" if part.base_model is part else f"{part.base_model_prefix}."
    for inner, module in (("", part), (backbone, part.base_model)):
        homes = {prefix: each for prefix, each in submodels(whole).items() if type(each) is type(module)}
        if len(homes) != 1:
            continue
        prefix, home = homes.popitem()
        alike = [(path, each) for path, each in _sub_configs(whole.config) if type(each) is type(home.config)]
        paths = [path for path, each in alike if len(alike) == 1 or each is home.config]
        if len(paths) == 1:
            names = part.state_dict()
            return paths[0], {n: prefix + n.removeprefix(inner) if n.startswith(inner) else n for n in names}
    return None
