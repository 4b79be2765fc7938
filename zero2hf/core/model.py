"""A model under Hugging Face's names, where every source and every target meet. No byte of it is read yet."""

from __future__ import annotations

import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from zero2hf.tensors import DType, LazyTensor

Document = dict[str, Any]  # the content of a JSON file
BASE_COMPONENT = "base"  # the subfolder for the model under an adapter that must lie at the top itself
# Of these mappings, PEFT takes the first key that matches.
ORDERED_KEYS = ("alpha_pattern", "rank_pattern", "paca_indices_pattern", "trainable_token_indices")


def _in_key_order(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: value[key] if key in ORDERED_KEYS else _in_key_order(value[key]) for key in sorted(value)}
    return [_in_key_order(item) for item in value] if isinstance(value, (list, tuple)) else value


def json_bytes(document: Document) -> bytes:
    """A config file as transformers and PEFT write one: with sorted keys, except where their order matters."""
    return (json.dumps(_in_key_order(document), indent=2) + "\n").encode()


@dataclass(frozen=True)
class Tensors:
    """Tensors under their final names. They keep their source's precision until `transforms.cast` rounds them."""

    values: Mapping[str, LazyTensor] = field(default_factory=dict)
    buffers: Collection[str] = ()  # exempt from the check for NaN and infinity
    bundles: Mapping[str, Hashable] = field(default_factory=dict)  # names with equal values share a shard
    dtypes: Mapping[str, DType] = field(default_factory=dict)  # what each is to become; others stay as they are
    metadata: Mapping[str, str] = field(default_factory=dict)  # for the header of a safetensors file


@dataclass(frozen=True)
class Adapter:
    name: str
    tensors: Tensors
    config: Document
    needs_exported_base: bool = False  # the base that its config names would not give the trained model
    # Tensors of the same adapter as another loader wants them, by the name of their file.
    other_forms: Mapping[str, Tensors] = field(default_factory=dict)


class ModelSkeleton(Protocol):
    """A library's own model on the meta device, as far as code outside `models` and `libraries` asks it."""

    name: str  # of its class
    model_class: Any
    model: Any

    def as_loaded(self, saved: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """What the model holds after loading `saved`, ties included, and then what it has no place for."""


@dataclass(frozen=True)
class Model:
    dtype: DType
    weights: Tensors | None = None  # None where there are only adapters
    skeleton: ModelSkeleton | None = None  # None where no library has checked the names
    adapters: Sequence[Adapter] = ()
    extras: Tensors = field(default_factory=Tensors)  # what the model has no place for
    files: Mapping[str, bytes] = field(default_factory=dict)  # config.json, tokenizer, code, by relative path
    components: Mapping[str, Tensors] = field(default_factory=dict)  # further modules' weights, by subfolder
    file_stem: str | None = None  # of the weights files, where the library does not name them as transformers does
    loader: str | None = None  # the line of Python that loads `{folder}` and `{adapter}`, if not transformers'
    recipe: bytes = b""  # what decides the values besides the source tensors: a merged adapter's config
    origins: Mapping[str, str] = field(default_factory=dict)  # each tensor's source, where a table gave it
    config_path: Path | None = None  # where config.json came from

    @property
    def config(self) -> Document:
        """The content of config.json, which is empty for a bare state dict or an adapter alone."""
        document: Document = json.loads(self.files.get("config.json", "{}"))
        return document

    @property
    def is_state_dict(self) -> bool:
        """Whether it is bare tensors, with nothing to say what model they are."""
        return not (self.config_path or self.adapters or self.components or self.files)

    @property
    def is_adapter_alone(self) -> bool:
        """Whether it has adapters, and not the model that they sit on."""
        return bool(self.adapters) and self.weights is None and BASE_COMPONENT not in self.components

    @property
    def parts(self) -> list[Tensors]:
        adapters = [part for adapter in self.adapters for part in (adapter.tensors, *adapter.other_forms.values())]
        return [*([self.weights] if self.weights else []), *self.components.values(), *adapters, self.extras]

    @property
    def buffers(self) -> set[str]:
        return {name for part in self.parts for name in part.buffers}


class Transform(Protocol):
    """A step between a source and a target, such as rounding."""

    def __call__(self, model: Model) -> Model: ...
