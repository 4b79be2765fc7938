"""How PEFT's wrappers show in parameter names. This works on names alone, so any model type will do."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

PEFT_PREFIX = "base_model.model."
TUNER_PREFIX = "base_model."  # of what all layers share, such as VeRA's projections
DEFAULT = "default"  # the name of an adapter that was given none
PROMPT_ENCODER = "prompt_encoder"
MODULES_TO_SAVE = "modules_to_save"

# What is recognised without an adapter's config, so that a missing config can be asked for.
COMMON_ATTRIBUTES = (
    r"lora_(?:[ABE]|embedding_[AB]|magnitude_vector)|ranknum|trainable_tokens_(?:delta|original)"
    rf"|ia3_l|vera_(?:lambda_[bd]|[AB])|lokr_\w+|hada_\w+|{MODULES_TO_SAVE}"
    rf"|{PROMPT_ENCODER}(?=\.[^.]+\.(?:embedding|transform|mlp_head|lstm_head)\.)"  # SAM has one of its own
)
_OWNER = r"((?:[^.]*\.)*?)"
# Adaption prompts and X-LoRA's classifier do not put the adapter's name in their tensors' names.
_UNNAMED = re.compile(rf"{_OWNER}(adaption_prompt|adaption_gate|internal_xlora_classifier)(\..*)?")
_WRAPPERS = frozenset({"base_layer", "original_module", "token_adapter"})


@dataclass(frozen=True)
class AdapterName:
    """The name of an adapter's tensor: `owner.attribute.adapter.rest`, as in `q_proj.lora_A.default.weight`."""

    owner: str  # with its final dot, and with any wrappers that lie between it and the model
    attribute: str
    adapter: str
    rest: str  # with its leading dot
    tail: str  # all that follows the owner

    @property
    def module(self) -> str:
        return unwrapped(self.owner).removesuffix(".")

    @property
    def names_its_adapter(self) -> bool:
        return self.adapter in self.tail.split(".")

    @property
    def key(self) -> str:
        """The key in the file of a LoRA adapter."""
        if self.attribute == MODULES_TO_SAVE:
            return PEFT_PREFIX + self.owner + self.rest[1:]
        rest = "" if self.attribute == "lora_magnitude_vector" else self.rest
        return PEFT_PREFIX + self.owner + self.attribute + rest


def parse_names(names: Iterable[str], method_prefixes: Collection[str]) -> dict[str, AdapterName]:
    """Those of `names` that belong to an adapter. A method's attributes begin with one of `method_prefixes`."""
    attributes = "|".join([COMMON_ATTRIBUTES, *(rf"{re.escape(prefix)}\w*" for prefix in method_prefixes)])
    # `lora_A.weight` with no adapter's name is some model's own layer, not PEFT's.
    pattern = re.compile(rf"{_OWNER}({attributes})\.(?!(?:weight|bias)$|base_layer\.)([^.]+)(\..*)?")
    parsed = {}
    for name in names:
        if match := _UNNAMED.fullmatch(name):
            parsed[name] = AdapterName(match[1], match[2], DEFAULT, match[3] or "", name[match.end(1) :])
        elif match := pattern.fullmatch(name):
            parsed[name] = AdapterName(match[1], match[2], match[3], match[4] or "", name[match.end(1) :])

    # What layers share may be kept by kind of layer first, as in FRoD's `frod_V.q_proj.default`.
    in_layers = {each.adapter for each in parsed.values() if not each.owner.endswith(TUNER_PREFIX)}
    for name, each in parsed.items():
        if each.adapter not in in_layers and each.rest[1:] in in_layers:
            parsed[name] = replace(each, adapter=each.rest[1:], rest="")
    return parsed


def has_attribute(key: str, prefixes: Collection[str]) -> bool:
    """Whether a key of an adapter's file names an attribute of a method with one of `prefixes`."""
    return _UNNAMED.fullmatch(key) is not None or any(f".{prefix}" in f".{key}" for prefix in prefixes)


def usual_wrappers(names: Collection[str]) -> dict[str, str]:
    """Each of `names` as it would be if adaption prompts and X-LoRA wrapped a model as other methods do."""
    matches = [match for match in map(_UNNAMED.fullmatch, names) if match]
    moves = {f"{match[1]}model.": f"{match[1]}base_layer." for match in matches if match[2] == "adaption_gate"}
    moves |= {f"{match[1]}lora_model.": match[1] for match in matches if match[2] == "internal_xlora_classifier"}

    def moved(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in moves.items() if name.startswith(old)), name)

    return {name: moved(name) for name in names}


def unwrapped(name: str) -> str:
    """The name that a base model's tensor had before PEFT wrapped its module."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
