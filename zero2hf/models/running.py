"""A model in the memory of a running job, as a format offers it to live resharding. It imports torch."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from zero2hf.core.checkpoint import Checkpoint, Role, Weight, main_dtype
from zero2hf.core.location import NO_TRAINER, Location
from zero2hf.core.model import Document, Model, json_bytes
from zero2hf.engine.live.holdings import Holdings
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.base import mounted
from zero2hf.filesystems.memory import MemoryFolder
from zero2hf.libraries.transformers.config import untied
from zero2hf.models.adapter_names import parse_names
from zero2hf.models.build import ModelBuilder
from zero2hf.models.hints import Hints
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions, Options
from zero2hf.tensors import Constant, DType, LazyTensor, Shape, Stored
from zero2hf.text import some

LOCATION = Location(Path("the running model"), NO_TRAINER, None)
Config = tuple[Document, Path]  # and where it is from


class RunningModel(ABC):
    """One process's part of the model."""

    description: Any  # what the other processes must know of it

    @classmethod
    @abstractmethod
    def detect(cls, model: Any) -> bool: ...

    @abstractmethod
    def __init__(self, model: Any, options: Options) -> None: ...

    @abstractmethod
    def tensors(self) -> dict[str, torch.Tensor]:
        """Looked up anew for each pass, since trainers swap what a parameter points to."""

    @abstractmethod
    def to_model(
        self,
        descriptions: Sequence[Any],
        holdings: Holdings,
        config: Config | None,
        options: ModelOptions,
        notes: Notes,
    ) -> Model:
        """The whole model, the same in every process, of tensors that it adds to `holdings`."""


class LocalPart(NamedTuple):
    """What a process holds of one tensor."""

    shape: Shape  # of the whole
    place: Hashable  # where it lies in that, in the format's terms; `None` if it is all
    values: torch.Tensor


class _Described(NamedTuple):
    whole: tuple[Shape, DType, Role, str]  # the last is the first name of the same tensor
    local: tuple[Hashable, DType, Shape]


class RunningModule(RunningModel):
    """A Hugging Face model whose tensors a format has spread over the processes. A LoRA on it is merged."""

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        self._module, self._chosen = model, options.model.adapter
        self._peft: Any = next((each.peft_config for each in model.modules() if hasattr(each, "peft_config")), {})
        self._layers: list[Any] = [each for each in model.modules() if "merged_adapters" in vars(each)]
        self.adapter = self._adapter_to_merge()
        saved = model.state_dict(keep_vars=True)
        others = {name for name, parsed in parse_names(saved, ()).items() if self.adapter not in (None, parsed.adapter)}
        saved = {name: each for name, each in saved.items() if isinstance(each, torch.Tensor) and name not in others}
        parameters = {id(each) for each in model.parameters()}
        first_names: dict[int, str] = {}
        self.description = {}
        for name, tensor in saved.items():
            role = (
                Role.BUFFER if id(tensor) not in parameters else Role.TRAINED if tensor.requires_grad else Role.FROZEN
            )
            shape, place, values = self.local_part(name, tensor)
            whole = shape, DType.of(tensor.dtype), role, first_names.setdefault(id(tensor), name)
            self.description[name] = _Described(whole, (place, DType.of(values.dtype), tuple(values.shape)))

    @abstractmethod
    def local_part(self, name: str, tensor: torch.Tensor) -> LocalPart: ...

    @abstractmethod
    def joined(self, name: str, shape: Shape, parts: Mapping[Any, Stored]) -> LazyTensor:
        """A tensor from its parts by place. Raises `ValueError` if they do not make it."""

    def _adapter_to_merge(self) -> str | None:
        if any(layer.merged_adapters for layer in self._layers):
            raise ModelError("The adapter is merged into the model already. Call unmerge_adapter() first.")
        if self._chosen and self._chosen not in self._peft:
            raise UsageError(f"The model has no adapter '{self._chosen}'. It has: {some(self._peft, 9) or 'none'}.")
        active = {name for layer in self._layers for name in layer.active_adapters} or set(self._peft)
        if len(active) > 1 and not self._chosen:
            raise UsageError(f"The adapters {some(sorted(active), 9)} are active. Say which to merge with adapter=.")
        name = self._chosen or next(iter(active), None)
        if name and (method := self._peft[name].peft_type) != "LORA":
            raise ModelError(f"The adapter '{name}' uses {method.value}, and only LoRA can be merged on the way.")
        if name:
            self._require_as_configured(name)
        return name

    def _require_as_configured(self, adapter: str) -> None:
        """A merge goes by the config, and PEFT can switch off or rescale its layers without changing that."""
        if not self._chosen and any(layer.disable_adapters for layer in self._layers):
            raise ModelError(f"The adapter '{adapter}' is disabled. Enable it, or merge it anyway with adapter=.")
        power = 0.5 if self._peft[adapter].use_rslora else 1
        for layer in (each for each in self._layers if adapter in getattr(each, "scaling", ())):
            if not math.isclose(layer.scaling[adapter], layer.lora_alpha[adapter] / layer.r[adapter] ** power):
                raise ModelError(f"The adapter '{adapter}' is rescaled, which a merge would lose. Undo that first.")

    def tensors(self) -> dict[str, torch.Tensor]:
        if self._adapter_to_merge() != self.adapter:
            raise ModelError(f"The adapter '{self.adapter}' is no longer the active one. Name one with adapter=.")
        saved = self._module.state_dict(keep_vars=True)  # which makes FSDP reshard what a forward pass left whole
        parts = {name: self.local_part(name, saved[name]) for name in self.description if name in saved}
        return {name: part.values for name, part in parts.items() if part.place == self.description[name].local[0]}

    def _weights(self, descriptions: Sequence[Mapping[str, _Described]], holdings: Holdings) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        for name, (whole, _) in {name: each for found in descriptions for name, each in found.items()}.items():
            shape, dtype, role, first = whole
            if first != name:
                weights[name] = replace(weights[first], tied_to=first)
                continue
            holders: dict[tuple[Hashable, DType, Shape], list[int]] = {}
            for process, found in enumerate(descriptions):
                if name in found and found[name].whole != whole:
                    raise ModelError(f"{name} is not the same kind of tensor in all processes. Pass one model in all.")
                if name in found:
                    holders.setdefault(found[name].local, []).append(process)
            # Each process keeps its own statistics, and as in a checkpoint the first one's count.
            kept = slice(1 if role is Role.BUFFER else None)
            parts = {local[0]: holdings.add(each[kept], name, *local[1:]) for local, each in holders.items()}
            if role is Role.BUFFER:
                holdings.buffers.add(name)
            try:
                weights[name] = Weight(parts[None] if None in parts else self.joined(name, shape, parts), role, dtype)
            except ValueError as error:
                raise ModelError(f"The processes' parts do not make one model: {error}. Pass it in all.") from error
        return weights

    def _own_config(self) -> Document:
        configs = (vars(each).get("config") for each in self._module.modules())
        if (config := next((each for each in configs if hasattr(each, "model_type")), None)) is None:
            raise UsageError("The model has no transformers config. Pass config=.")
        document: Document = json.loads(config.to_json_string(use_diff=False))
        return document

    def to_model(
        self,
        descriptions: Sequence[Any],
        holdings: Holdings,
        config: Config | None,
        options: ModelOptions,
        notes: Notes,
    ) -> Model:
        if options.vocab_size or options.family:
            raise UsageError("family= and vocab_size= are for Megatron, and this model is not. Leave them out.")
        weights = self._weights(descriptions, holdings)
        document = config[0] if config else self._own_config()
        if not any(weight.tied_to for weight in weights.values()):  # whether they are equal today says nothing
            document = untied(document)
        adapter = parse_names(weights, ()) if self.adapter else {}
        base = [w for name, w in weights.items() if name not in adapter and w.dtype.castable and w.tensor]
        precision = main_dtype(Constant(w.dtype, w.tensor.shape) for w in base if w.tensor)
        lora = self.adapter and json.loads(json.dumps(self._peft[self.adapter].to_dict(), default=sorted))
        options = replace(options, merge_lora=bool(lora), adapter=self.adapter, needs_model=True)
        found = Notes(silent=True)
        with mounted({str(LOCATION.tag): MemoryFolder({"config.json": json_bytes(document)})}):
            builder = ModelBuilder(LOCATION, Hints(lora=lora or None), options, found)
            model = builder.build(Checkpoint(LOCATION, weights, precision))
        for warning in (each for each in found.warnings if " file" not in each):  # nothing is written here
            notes.warn(warning)
        return model
