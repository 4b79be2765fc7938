"""Sorts a checkpoint's tensors into the base model's, the adapters' and the rest."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

from zero2hf.core.checkpoint import Role, Weight, Weights, without_wrappers
from zero2hf.errors import CheckpointError
from zero2hf.models import adapter_names
from zero2hf.models.adapter_names import MODULES_TO_SAVE, PROMPT_ENCODER, AdapterName
from zero2hf.tensors import LazyTensor

# What bitsandbytes, GPTQ and AWQ keep beside, or in place of, a packed weight.
_QUANTISATION_STATE = re.compile(
    r"(.*)\.(?:weight\.(?:\w*absmax|\w*quant_map|quant_state\..*)|SCB|weight_format|qweight)"
)
_QUANTISATION_COMPANIONS = ("qzeros", "scales", "g_idx")


def packed_names(names: Collection[str]) -> set[str]:
    """Quantised weights and their scales. Their dtype says nothing of their meaning, so none may be cast."""
    states = {name: match[1] for name in names if (match := _QUANTISATION_STATE.fullmatch(name))}
    leaves = ("weight", *_QUANTISATION_COMPANIONS)
    return {*states, *(f"{module}.{leaf}" for module in states.values() for leaf in leaves)} & set(names)


def clean_names(weights: Weights) -> Weights:
    cleaned: Weights = {}
    for name, weight in weights.items():
        tied_to = weight.tied_to and without_wrappers(weight.tied_to)
        other = cleaned.setdefault(without_wrappers(name), replace(weight, tied_to=tied_to))
        if other.tensor is not weight.tensor:
            raise CheckpointError(f"{name} differs from another tensor of the same name under a wrapper. Use --raw.")
    return cleaned


@dataclass
class SplitWeights:
    """Names are relative to the model, except in `outside`."""

    prefix: str
    base: Weights = field(default_factory=dict)  # under the names they have without PEFT
    wrapped: dict[str, str] = field(default_factory=dict)  # those names with PEFT's wrappers
    adapters: dict[str, dict[AdapterName, Weight]] = field(default_factory=dict)
    outside: Weights = field(default_factory=dict)
    packed: set[str] = field(default_factory=set)  # base weights that are quantised, and so of no use

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return {name: weight.tensor for name, weight in self.base.items() if weight.tensor is not None}

    @property
    def adapter_names(self) -> list[AdapterName]:
        return [name for tensors in self.adapters.values() for name in tensors]

    def distinct_outside(self) -> Weights:
        """What lies outside the model, less the other names of its own tensors."""
        inside = {weight.tensor for weights in self.adapters.values() for weight in weights.values()}
        inside.update(self.tensors.values())
        return {name: weight for name, weight in self.outside.items() if weight.tensor and weight.tensor not in inside}

    def looks_incomplete(self, frozen_excluded: bool) -> bool:
        """Whether frozen weights were left out, as far as that shows without a model."""
        if frozen_excluded or self.packed or len(self.tensors) < len(self.base):
            return True
        owners = {name.rpartition(".")[0] for name in self.base if not name.endswith(".bias")}
        containers = {owner[: dot.start()] for owner in owners for dot in re.finditer(r"\.", owner)}
        targets = {name.module for name in self.adapter_names if name.owner and name.attribute != MODULES_TO_SAVE}
        # Prompt learning has no targets; without its base, at most a tied embedding and head are left.
        return bool(self.adapters) and (not targets <= owners | containers or (not targets and len(owners) <= 2))

    @cached_property
    def _wrappers(self) -> dict[str, str]:
        """Where PEFT moved each module that it wrapped."""
        by_depth = sorted(self.adapter_names, key=lambda name: len(name.owner))
        inner = {MODULES_TO_SAVE: "original_module."}
        return {name.module: name.owner + inner.get(name.attribute, "base_layer.") for name in by_depth if name.owner}

    def training_name(self, name: str) -> str:
        """The name that a tensor of the base model has, or would have, under PEFT's wrappers."""
        for at in (at for at, character in enumerate(name) if character == "."):
            if name[:at] in self._wrappers:
                return self._wrappers[name[:at]] + name[at + 1 :]
        return name


def _with_usual_wrappers(weights: Weights) -> Weights:
    names = adapter_names.usual_wrappers(weights)
    if all(old == new for old, new in names.items()):
        return weights
    return {
        names[name]: replace(w, tied_to=w.tied_to and names.get(w.tied_to, w.tied_to)) for name, w in weights.items()
    }


class TrainingNames:
    """A checkpoint's names, and which of them are an adapter's."""

    def __init__(self, weights: Weights, method_prefixes: Collection[str] = ()) -> None:
        self.weights = _with_usual_wrappers(weights)
        self._packed = packed_names(self.weights)
        self.parsed = adapter_names.parse_names(self.weights, method_prefixes)

    def evidence(self) -> Weights:
        """The base model's names that the checkpoint vouches for, with those that an adapter implies."""
        names = {
            adapter_names.unwrapped(name): weight for name, weight in self.weights.items() if name not in self.parsed
        }
        for name, parsed in self.parsed.items():
            leaf = parsed.rest if parsed.attribute == MODULES_TO_SAVE else ".weight"
            if parsed.attribute != PROMPT_ENCODER and (self.weights[name].role is Role.TRAINED):
                names[parsed.module + leaf] = self.weights[name]
        return names

    def peft_root(self) -> str | None:
        """Where prompt learning wrapped the model, which it does without the `model.` of other methods."""
        owners = {parsed.owner for parsed in self.parsed.values() if parsed.attribute == PROMPT_ENCODER}
        return owners.pop() + "base_model." if len(owners) == 1 else None

    def sort(self, prefix: str, in_model: Callable[[str], bool]) -> SplitWeights:
        result = SplitWeights(prefix)
        for name, weight in self.weights.items():
            inner, parsed = name.removeprefix(prefix), self.parsed.get(name)
            if parsed and name.startswith(prefix) and not in_model(inner):
                parsed = replace(parsed, owner=parsed.owner.removeprefix(prefix))
                result.adapters.setdefault(parsed.adapter, {})[parsed] = weight
            elif parsed and not name.startswith(prefix) and prefix.startswith(parsed.owner):
                # Held by PEFT's own wrappers, around the model: a prompt encoder, or VeRA's projections.
                result.adapters.setdefault(parsed.adapter, {})[replace(parsed, owner="")] = weight
            elif not name.startswith(prefix):
                result.outside[name] = weight
            elif name in self._packed:
                result.packed.add(adapter_names.unwrapped(inner))
            else:
                plain = inner if in_model(inner) else adapter_names.unwrapped(inner)
                tied_to = weight.tied_to and adapter_names.unwrapped(weight.tied_to.removeprefix(prefix))
                if plain not in result.base or result.base[plain].tensor is None:
                    result.base[plain], result.wrapped[plain] = replace(weight, tied_to=tied_to), inner
        return result
