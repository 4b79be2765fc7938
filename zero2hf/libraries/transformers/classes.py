"""Which transformers classes a config can stand for. Foreign code runs only when the user asks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import exists, importable
from zero2hf.libraries.skeleton import Classes, subclasses
from zero2hf.libraries.transformers import internals
from zero2hf.libraries.transformers.skeleton import Skeleton
from zero2hf.tensors import DType

_TASKS = {
    "CAUSAL_LM": "CAUSAL_LM",
    "SEQ_2_SEQ_LM": "SEQ_TO_SEQ_CAUSAL_LM",
    "SEQ_CLS": "SEQUENCE_CLASSIFICATION",
    "TOKEN_CLS": "TOKEN_CLASSIFICATION",
    "QUESTION_ANS": "QUESTION_ANSWERING",
}
# Names in configs for what is one of transformers' own classes: OpenRLHF's classifiers, and T5's first name.
_ALIASES = ("RewardModel", "CriticModel", "T5WithLMHeadModel")


def _classes(config_class: Any, declared: Any | None, others: Sequence[str] = ()) -> Classes:
    """`others` are the rest of the model type, by name."""

    def skeleton(model_class: Any, document: Document, dtype: DType, origin: Path) -> Skeleton:
        return Skeleton(model_class, config_class, document, dtype, origin)

    def alternatives() -> Iterator[Any]:
        for name in others:
            if (found := getattr(transformers, name, None)) and found is not declared:
                yield found

    return Classes(skeleton, declared, alternatives)


def _imported(name: str | None, model_type: str) -> Any | None:
    found = [
        cls
        for cls in subclasses(transformers.PreTrainedModel)
        if cls.__name__ == name
        and not cls.__module__.startswith(("transformers.", "transformers_modules."))
        and getattr(cls.config_class, "model_type", None) == model_type
    ]
    return found[-1] if found else None


def _remote(auto_map: dict[str, str], name: str | None, folders: Sequence[Path]) -> Classes | None:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    def load(reference: str) -> Any:
        file = f"{reference.rpartition('.')[0]}.py"
        folder = next((folder for folder in folders if exists(folder / file)), folders[0])
        try:
            return get_class_from_dynamic_module(reference, str(importable(folder)))
        except Exception as error:
            raise ModelError(
                f"The code for {reference} cannot be loaded from {folder}: {error!r}. "
                "Give --config the folder that has it."
            ) from error

    references = {reference for key, reference in auto_map.items() if key.startswith("AutoModel")}
    named = {reference for reference in references if reference.endswith(f".{name}")} or references
    if len(named) > 1:
        raise ModelError(f"config.json in {folders[0]} does not say which class was trained. Set its architectures.")
    if not named:
        return None
    model_class = load(named.pop())
    config_class = load(auto_map["AutoConfig"]) if "AutoConfig" in auto_map else model_class.config_class
    return _classes(config_class, model_class)


def _stock_class(name: str | None, of_type: Sequence[str]) -> Any | None:
    """transformers' class of that name, which FSDP or an early release may have spelled a little differently."""
    plain = (name or "_").removeprefix("FSDP")
    found = getattr(transformers, next((each for each in of_type if each.lower() == plain.lower()), plain), None)
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def find_classes(
    document: dict[str, Any], code_folders: Sequence[Path], imported: bool, adapter_config: dict[str, Any]
) -> Classes | None:
    """`None` for a model type that nothing installed knows. Code is run only from `code_folders`."""
    model_type = str(document.get("model_type"))
    name = next((str(name) for name in document.get("architectures") or ()), None)
    if code_folders and (remote := _remote(document.get("auto_map") or {}, name, code_folders)):
        return remote
    if imported and (custom := _imported(name, model_type)):
        return _classes(custom.config_class, custom)
    if model_type not in transformers.CONFIG_MAPPING:
        return None
    by_task = internals.class_names(model_type)
    others = list(dict.fromkeys(other for names in by_task.values() for other in names))
    stock = _stock_class(name, others)
    own_class = None if stock or name in _ALIASES else name
    for_task = by_task.get(_TASKS.get(str(adapter_config.get("task_type")), "?"), [])
    wrapped = (adapter_config.get("auto_mapping") or {}).get("base_model_class")  # PEFT records it for want of a task
    declared = _stock_class(wrapped, others) if wrapped in others else stock
    # An adapter that brings a head outranks the config, which is the base model's.
    brings_head = adapter_config.get("task_type") in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
    if for_task and (declared is None or (brings_head and declared.__name__ not in for_task)):
        declared = _stock_class(for_task[0], others)
    if not declared and not others:
        return None
    has_code = any(key.startswith("AutoModel") for key in document.get("auto_map") or ())
    classes = _classes(transformers.CONFIG_MAPPING[model_type], declared, others)
    return replace(classes, own_class=own_class, has_code=has_code)
