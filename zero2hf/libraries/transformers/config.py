"""Changes to `config.json`, made on its JSON so that all else stays as the trainer's release wrote it."""

from __future__ import annotations

import copy
import json
from collections.abc import Iterator

from zero2hf.core.model import Document
from zero2hf.tensors import DType

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "decoder")


def as_arguments(document: Document) -> Document:
    """A copy for a config class. Transformers 5 writes infinity and NaN as `{"__float__": ...}`."""
    arguments: Document = json.loads(
        json.dumps(document), object_hook=lambda item: float(item["__float__"]) if list(item) == ["__float__"] else item
    )
    return arguments


def _sections(document: Document) -> Iterator[Document]:
    yield document
    for key, value in list(document.items()):
        if isinstance(value, dict) and ("model_type" in value or key.endswith("_config")):
            yield from _sections(value)


def with_dtype(document: Document, dtype: DType) -> Document:
    edited = copy.deepcopy(document)
    edited.pop("quantization_config", None)  # what is exported is never quantised
    if "torch_dtype" not in edited:
        edited["dtype"] = None
    for section in _sections(edited):
        for key in section.keys() & {"dtype", "torch_dtype"}:
            if section is edited or isinstance(section[key], str):
                section[key] = dtype.name
    return edited


def with_vocabulary(document: Document, old: int, new: int) -> Document:
    edited = copy.deepcopy(document)
    texts = [edited[key] for key in _TEXT_SECTIONS if isinstance(edited.get(key), dict)]
    for section in (edited, *texts):
        if section.get("vocab_size", old if section is (texts or [edited])[0] else None) == old:
            section["vocab_size"] = new
    return edited


def with_labels(document: Document, count: int) -> Document:
    names = {str(index): f"LABEL_{index}" for index in range(count)}
    rest = {key: value for key, value in document.items() if key != "num_labels"}
    return rest | {"id2label": names, "label2id": {name: int(index) for index, name in names.items()}}


def untied(document: Document) -> Document:
    edited = copy.deepcopy(document)
    for section in (edited, *(edited[key] for key in _TEXT_SECTIONS if isinstance(edited.get(key), dict))):
        section["tie_word_embeddings"] = False
    return edited


def with_legacy_rope(document: Document) -> Document:
    """Transformers 4 ignores `rope_parameters` and silently takes a base of 10,000: say it its way too."""
    edited = copy.deepcopy(document)
    for section in _sections(edited):
        rope = section.get("rope_parameters")
        if not isinstance(rope, dict) or "rope_theta" in section:
            continue
        if "rope_theta" not in rope:
            raise ValueError("its rope_parameters differ by layer, which transformers 4 cannot read")
        section["rope_theta"] = rope["rope_theta"]
        if "partial_rotary_factor" in rope:
            section["partial_rotary_factor"] = rope["partial_rotary_factor"]
        if section.get("model_type") in ("gpt_neox", "gpt_neox_japanese"):
            section |= {
                "rotary_emb_base": rope["rope_theta"],
                "rotary_pct": rope.get("partial_rotary_factor", 1.0),
            }
        scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
        if scaling not in ({}, {"rope_type": "default"}):
            section["rope_scaling"] = scaling
    return edited
