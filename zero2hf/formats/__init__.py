"""One folder for each format, found through this registry. A format is imported only when it is first asked for."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from zero2hf.errors import UsageError

if TYPE_CHECKING:
    from zero2hf.core.location import Location
    from zero2hf.formats.base import Source, Target

# Each value is `module:Class`. A folder belongs to the first source that detects it.
SOURCES = {
    "megatron": "zero2hf.formats.megatron.source:MegatronSource",
    "deepspeed": "zero2hf.formats.deepspeed.source:DeepSpeedSource",
    "fsdp": "zero2hf.formats.fsdp.source:FsdpSource",
    "huggingface": "zero2hf.formats.huggingface.source:HuggingFaceSource",
}
# What `reshard --format` takes.
LAYOUT_TARGETS = {
    "torch_dist": "zero2hf.formats.megatron.target:MegatronTarget",
    "torch": "zero2hf.formats.megatron.target:MegatronTarget",
    "modelscope": "zero2hf.formats.megatron.target:ModelScopeTarget",
    "vllm": "zero2hf.formats.vllm.target:VllmTarget",
    "zero": "zero2hf.formats.deepspeed.write.target:ZeroTarget",
}
TARGETS = {
    "convert": "zero2hf.formats.huggingface.target:HuggingFaceTarget",
}
# By the format of the source, which a stripped checkpoint keeps.
STRIP_TARGETS = {
    "deepspeed": "zero2hf.formats.deepspeed.strip:StripTarget",
    "fsdp": "zero2hf.formats.fsdp.strip:StripTarget",
}
# What reads the memory of a running job. A model belongs to the first that detects it.
LIVE_SOURCES = (
    "zero2hf.formats.megatron.live:RunningMegatron",
    "zero2hf.formats.deepspeed.live:RunningZero",
    "zero2hf.formats.fsdp.live:RunningFsdp",
)
_resolve = cache(resolve_name)


def source_class(name: str) -> type[Source[Any]]:
    found: type[Source[Any]] = _resolve(SOURCES[name])
    return found


def target_class(name: str, source: Location | None = None) -> type[Target[Any]]:
    """The target `name`. Which one "strip" is depends on the `source`."""
    if name == "strip" and source and source.format not in STRIP_TARGETS:
        raise UsageError(
            f"{source.tag} is in another format, and strip is for DeepSpeed and FSDP. Use reshard or convert."
        )
    row = STRIP_TARGETS[str(source.format)] if name == "strip" and source else (TARGETS | LAYOUT_TARGETS)[name]
    found: type[Target[Any]] = _resolve(row)
    return found


def source_classes(from_training: bool = True) -> Iterator[tuple[str, type[Source[Any]]]]:
    """The formats that trainers save, or else those that are made from them."""
    return ((name, found) for name in SOURCES if (found := source_class(name)).from_training == from_training)


def target_classes() -> list[type[Target[Any]]]:
    return list(dict.fromkeys(map(_resolve, (TARGETS | STRIP_TARGETS | LAYOUT_TARGETS).values())))


def live_source_classes() -> Iterator[Any]:
    """Each is a `RunningModel`. They import torch."""
    return map(_resolve, LIVE_SOURCES)
