"""A tokenizer's special tokens, read from its files, and what the Trainer makes of them in a model's configs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from zero2hf.core.model import Document, json_bytes
from zero2hf.libraries.transformers.config import text_sections

_END = "eos_token_id"


def _document(files: Mapping[str, bytes], name: str) -> Document:
    with suppress(KeyError, ValueError):
        if isinstance(document := json.loads(files[name]), dict):
            return document
    return {}


def token_ids(files: Mapping[str, bytes]) -> dict[str, int]:
    """The id of each token that the tokenizer among `files` lists in JSON."""
    tokenizer = _document(files, "tokenizer.json")
    ids: dict[str, Any] = {}
    with suppress(ValueError, TypeError, LookupError, AttributeError):
        words = tokenizer.get("model", {}).get("vocab") or _document(files, "vocab.json")
        ids |= words if isinstance(words, dict) else {word: index for index, (word, _) in enumerate(words)}
        ids |= _document(files, "added_tokens.json")
        for number, token in _document(files, "tokenizer_config.json").get("added_tokens_decoder", {}).items():
            ids[token.get("content", number)] = int(number)
        for token in tokenizer.get("added_tokens", ()):
            ids[token.get("content", str(token["id"]))] = token["id"]
    return {token: number for token, number in ids.items() if isinstance(number, int)}


def count_tokens(files: Mapping[str, bytes]) -> int:
    """One more than the highest id in the tokenizer among `files`; 0 if there is none."""
    return 1 + max(token_ids(files).values(), default=-1)


def special_ids(files: Mapping[str, bytes]) -> dict[str, int]:
    """The ids of the end, start and padding tokens, under their keys in a config."""
    settings = _document(files, "special_tokens_map.json") | _document(files, "tokenizer_config.json")
    ids, special = token_ids(files), {}
    for role in ("eos_token", "bos_token", "pad_token"):
        token = settings.get(role)
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and token in ids:
            special[f"{role}_id"] = ids[token]
    return special


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]


def _put_first(number: int, ids: Any) -> list[int]:
    return [number, *(other for other in _listed(ids) if other not in (None, number))]


def aligned_configs(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The configs among `files` that transformers' `align_special_tokens` changes, as it leaves them."""
    config, generation = _document(files, "config.json"), _document(files, "generation_config.json")
    *outer, text = text_sections(config)
    rows = text.get("vocab_size")
    for key, number in special_ids(files).items():
        if isinstance(rows, int) and number >= rows:
            continue  # no model can be built with a padding token that has no row
        if number in _listed(text.get(key)) and (not generation or number in _listed(generation.get(key))):
            continue
        for section in (text, *(section for section in outer if section.get(key) is not None)):
            has_several = key == _END and isinstance(section.get(key), list)
            section[key] = _put_first(number, section[key]) if has_several else number
        if generation:
            generation[key] = _put_first(number, generation.get(key)) if key == _END else number
    documents = {"config.json": config, "generation_config.json": generation}
    return {name: json_bytes(each) for name, each in documents.items() if each != _document(files, name)}
