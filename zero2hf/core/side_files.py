"""Compares the files beside a model's weights by what they mean to a loader."""

from __future__ import annotations

import codecs
import json
from typing import Any

from zero2hf.core.model import ORDERED_KEYS, Document

_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")
# Saving, or the user, may change these without changing what the model computes.
_INCIDENTAL = frozenset({"transformers_version", "_diffusers_version", "use_cache", "_name_or_path"})
_INCIDENTAL_TO_ADAPTERS = frozenset({"base_model_name_or_path", "revision", "inference_mode", "peft_version"})
# These follow from the tensors, and differ between an export and the same model saved by another tool.
_DERIVED = frozenset(
    {"dtype", "torch_dtype", "id2label", "label2id", "tie_word_embeddings", "auto_mapping", "num_nextn_predict_layers"}
)
_UNORDERED = ("target_modules", "modules_to_save", "exclude_modules", "target_parameters")


def parsed(data: bytes) -> Any:
    """The value in a JSON file, or `None` if there is none."""
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _comparable(key: str, value: Any) -> Any:
    if key in ORDERED_KEYS and isinstance(value, dict):
        return list(value.items()) or None
    if key in _UNORDERED and isinstance(value, list):
        return sorted(set(map(str, value))) or None
    return value[0] if key in _SPECIAL_TOKENS and isinstance(value, list) and len(value) == 1 else value


def _settings_that_differ(ours: Document, theirs: Document, skip: frozenset[str], strict: bool) -> list[str]:
    found = []
    keys = ours.keys() | theirs.keys() if strict else ours.keys() & theirs.keys()
    for key in sorted(keys - skip):
        left, right = ours.get(key), theirs.get(key)
        if isinstance(left, dict) and isinstance(right, dict) and key not in ORDERED_KEYS:
            found += [f"{key}.{inner}" for inner in _settings_that_differ(left, right, skip, strict)]
        elif _comparable(key, left) != _comparable(key, right):
            found.append(f"{key} is {left!r:.60} on one side and {right!r:.60} on the other")
    return found


def differences(name: str, ours: bytes, theirs: bytes, strict: bool) -> list[str]:
    """How two versions of the file `name` differ in meaning.

    Unless `strict`, only the settings that both configs state count: releases differ in which they write.
    """
    if ours == theirs.removeprefix(codecs.BOM_UTF8):
        return []
    left, right = (parsed(data) if name.endswith(".json") else None for data in (ours, theirs))
    leaf = name.rpartition("/")[2]
    if not (isinstance(left, dict) and isinstance(right, dict) and leaf.endswith("config.json")):
        return [] if left is not None and left == right else ["its content is another"]
    if leaf == "generation_config.json":  # the rest is a matter of taste
        left, right = ({key: each[key] for key in _SPECIAL_TOKENS if key in each} for each in (left, right))
    skip = _INCIDENTAL | _INCIDENTAL_TO_ADAPTERS if leaf == "adapter_config.json" else _INCIDENTAL
    return _settings_that_differ(left, right, skip if strict else skip | _DERIVED, strict)


def is_equivalent(name: str, ours: bytes, theirs: bytes, was_edited: bool) -> bool:
    """Whether a file that is there can stand for the one that would be written.

    The user's own edit may go further: it may name where the base has moved, or change how to generate.
    """
    if theirs.startswith(codecs.BOM_UTF8) or not name.endswith(".json"):
        return False
    if was_edited:
        return not differences(name, ours, theirs, strict=True)
    left, right = parsed(ours), parsed(theirs)
    if isinstance(left, dict) and isinstance(right, dict) and name.endswith("config.json"):
        return not _settings_that_differ(left, right, _INCIDENTAL, strict=True)
    return bool(left == right)
