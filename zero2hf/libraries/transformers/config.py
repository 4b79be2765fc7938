"""Changes to `config.json`, made on its JSON so that all else stays as the trainer's release wrote it."""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.tensors import DType

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "decoder", "thinker_config")
# Counts of modules that are built one by one. Real models stay far below these, and building takes seconds at them.
_LAYERS = re.compile(r"(?!max_)(\w*_)?(n?layers?|depths?|blocks|stages|codebooks|quantizers)")
_MOST_LAYERS = 2048
_MOST_EXPERTS = 800_000  # in all layers together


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


def text_sections(document: Document) -> list[Document]:
    """`document` and the sections that lead to its language model's, which comes last."""
    inner = next((document[key] for key in _TEXT_SECTIONS if isinstance(document.get(key), dict)), None)
    return [document] if inner is None else [document, *text_sections(inner)]


def vocabulary_of(document: Document) -> int | None:
    sizes = (section.get("vocab_size") for section in reversed(text_sections(document)))
    return next((size for size in sizes if isinstance(size, int)), None)


def _largest(value: object) -> int:
    return max((item for item in (value if isinstance(value, list) else [value]) if isinstance(item, int)), default=0)


def require_plausible(document: Document, origin: Path) -> None:
    """Refuse a config of a size that no checkpoint has, before building it takes hours."""
    for section in _sections(document):
        layers = {key: _largest(value) for key, value in section.items() if _LAYERS.fullmatch(key)}
        experts = {key: _largest(value) for key, value in section.items() if key.endswith("experts")}
        for counts, most in ((layers, _MOST_LAYERS), (experts, _MOST_EXPERTS // max([1, *layers.values()]))):
            if key := next((key for key, number in counts.items() if number > most), None):
                raise ModelError(
                    f"{origin} sets {key} to {counts[key]:,}, which fits no checkpoint. "
                    "Give --config the config that training used."
                )


def with_section(document: Document, path: Sequence[str], part: Document) -> Document:
    """`document` with the settings of a part's own config in the section at `path`."""
    edited = section = copy.deepcopy(document)
    for key in path:
        section[key] = section.get(key) or {}
        section = section[key]
    section.update({key: value for key, value in part.items() if key not in ("architectures", "transformers_version")})
    return edited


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
    *outer, text = text_sections(edited)
    for section in outer:
        if section.get("vocab_size") == old:
            section["vocab_size"] = new
    if text.get("vocab_size", old) == old:
        text["vocab_size"] = new
    return edited


def with_labels(document: Document, count: int) -> Document:
    names = {str(index): f"LABEL_{index}" for index in range(count)}
    rest = {key: value for key, value in document.items() if key != "num_labels"}
    return rest | {"id2label": names, "label2id": {name: int(index) for index, name in names.items()}}


def untied(document: Document) -> Document:
    edited = copy.deepcopy(document)
    for section in text_sections(edited):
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
