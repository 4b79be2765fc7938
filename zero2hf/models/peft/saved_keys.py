"""From the keys of an adapter's file back to the names that its tensors had in training."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from zero2hf.core.checkpoint import without_wrappers
from zero2hf.core.model import Document
from zero2hf.models.adapter_names import COMMON_ATTRIBUTES, DEFAULT, MODULES_TO_SAVE, PROMPT_ENCODER, TUNER_PREFIX
from zero2hf.models.peft.adapters import PROMPT_KEY
from zero2hf.tensors import LazyTensor

# PEFT trains a copy of these heads without being asked.
_HEADS = {"SEQ_CLS": ("classifier", "score"), "TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}


def _copied_modules(config: Document) -> tuple[str, ...]:
    listed = config.get("modules_to_save")
    return (*map(str, listed if isinstance(listed, list) else ()), *_HEADS.get(str(config.get("task_type")), ()))


def _in_trained_copy(key: str, copied: tuple[str, ...], adapter: str) -> str:
    """The name of a key that lies in one of the modules `copied`. Any other stays."""
    if not without_wrappers(key).startswith(TUNER_PREFIX) or re.search(
        rf"\.({re.escape(adapter)}|original_module|base_layer)(\.|$)", key
    ):
        return key
    for dot in re.finditer(r"\.", key):
        if key[: dot.start()].endswith(copied):
            return f"{key[: dot.start()]}.{MODULES_TO_SAVE}.{adapter}{key[dot.start() :]}"
    return key


def under_training_names(
    tensors: Mapping[str, LazyTensor],
    config: Document | None = None,
    method_prefixes: Collection[str] = (),
    adapter: str = DEFAULT,
) -> dict[str, LazyTensor]:
    """`tensors` with the adapter's name put back where saving took it out. Names that have one stay as they are.

    Without the adapter's `config`, its trained copies of whole modules pass for the base's.
    """
    attributes = "|".join([COMMON_ATTRIBUTES, *(rf"{re.escape(prefix)}\w*" for prefix in method_prefixes)])
    unnamed = re.compile(rf"((?:_\w+\.)*{re.escape(TUNER_PREFIX)}(?:[^.]+\.)*?(?:{attributes}))(\.weight|\.bias|)")
    copied, renamed = _copied_modules(config or {}), dict[str, LazyTensor]()
    for key, tensor in tensors.items():
        if key == PROMPT_KEY:
            name = f"{PROMPT_ENCODER}.{adapter}.embedding.weight"
        elif match := unnamed.fullmatch(key):
            name = f"{match[1]}.{adapter}{'.weight' if match[1].endswith('lora_magnitude_vector') else match[2]}"
        else:
            name = _in_trained_copy(key, copied, adapter)
        renamed.setdefault(name, tensor)
    return renamed
