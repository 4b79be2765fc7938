"""The outcome of this package: everything to be exported, with no byte read yet."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from zero2hf.tensors import DType, LazyTensor

if TYPE_CHECKING:
    from zero2hf.libraries.transformers.skeleton import Skeleton


@dataclass(frozen=True)
class Tensors:
    """Tensors under their final names, in their final dtypes."""

    values: Mapping[str, LazyTensor] = field(default_factory=dict)
    buffers: Collection[str] = ()  # exempt from the check for NaN and infinity
    bundles: Mapping[str, Hashable] = field(default_factory=dict)  # names with equal values share a shard


@dataclass(frozen=True)
class Adapter:
    name: str
    tensors: Tensors
    config: dict[str, Any]
    needs_exported_base: bool = False  # the base that its config names would not give the trained model


@dataclass(frozen=True)
class Model:
    dtype: DType
    model: Tensors | None = None
    skeleton: Skeleton | None = None  # None where the names were not checked
    adapters: Sequence[Adapter] = ()
    extras: Tensors = field(default_factory=Tensors)  # what the model has no place for
    files: Mapping[str, bytes] = field(default_factory=dict)  # configs, tokenizer, code
    recipe: bytes = b""  # what decides the values besides the source tensors: a merged adapter's config
    origins: Mapping[str, str] = field(default_factory=dict)  # each tensor's source, where a table gave it

    @property
    def buffers(self) -> set[str]:
        return {name for part in self.parts for name in part.buffers}

    @property
    def parts(self) -> list[Tensors]:
        return [
            *([self.model] if self.model else []),
            *(adapter.tensors for adapter in self.adapters),
            self.extras,
        ]
