"""One folder for each format, found through this registry. A format is imported only when it is first asked for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zero2hf.formats.base import Source, Target

# Each value is `module:Class`. A folder belongs to the first source that detects it.
SOURCES = {
    "megatron": "zero2hf.formats.megatron.source:MegatronSource",
    "deepspeed": "zero2hf.formats.deepspeed.source:DeepSpeedSource",
    "huggingface": "zero2hf.formats.huggingface.source:HuggingFaceSource",
}
# What `reshard --format` takes.
LAYOUT_TARGETS = {
    "torch_dist": "zero2hf.formats.megatron.target:MegatronTarget",
    "torch": "zero2hf.formats.megatron.target:MegatronTarget",
    "modelscope": "zero2hf.formats.megatron.target:ModelScopeTarget",
    "vllm": "zero2hf.formats.vllm.target:VllmTarget",
}
TARGETS = {
    "convert": "zero2hf.formats.huggingface.target:HuggingFaceTarget",
    "strip": "zero2hf.formats.deepspeed.strip:StripTarget",
}
LIVE_SESSION = "zero2hf.formats.megatron.live.session:Session"
_resolve = cache(resolve_name)


def source_class(name: str) -> type[Source[Any]]:
    found: type[Source[Any]] = _resolve(SOURCES[name])
    return found


def target_class(name: str) -> type[Target[Any]]:
    found: type[Target[Any]] = _resolve((TARGETS | LAYOUT_TARGETS)[name])
    return found


def source_classes(from_training: bool = True) -> Iterator[tuple[str, type[Source[Any]]]]:
    """The formats that trainers save, or else those that are made from them."""
    return ((name, found) for name in SOURCES if (found := source_class(name)).from_training == from_training)


def target_classes() -> list[type[Target[Any]]]:
    return list(dict.fromkeys(map(target_class, TARGETS | LAYOUT_TARGETS)))


def live_session_class() -> Any:
    """What reads the memory of a running job. It imports torch."""
    return _resolve(LIVE_SESSION)
