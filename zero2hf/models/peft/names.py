"""How PEFT's wrappers show in parameter names. This works on names alone, so any model type will do."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

PEFT_PREFIX = "base_model.model."
# The attributes under which each method keeps one entry for each adapter.
METHOD_ATTRIBUTES = {
    "LORA": r"lora_(?:[AB]|embedding_[AB]|magnitude_vector)",
    "ADALORA": r"lora_E|ranknum",
    "IA3": r"ia3_l",
    "VERA": r"vera_(?:lambda_[bd]|[AB])",
    "LOKR": r"lokr_\w+",
    "LOHA": r"hada_\w+",
    "TRAINABLE_TOKENS": r"trainable_tokens_(?:delta|original)",
    **dict.fromkeys(("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING"), "prompt_encoder"),
}
_KNOWN = "|".join({*METHOD_ATTRIBUTES.values(), "modules_to_save"})
_PROMPT_WEIGHTS = re.compile(r"\.(embedding|transform|mlp_head|lstm_head)\.")
_WRAPPERS = frozenset({"base_layer", "original_module", "token_adapter"})


@dataclass(frozen=True)
class AdapterName:
    """`owner.attribute.adapter.rest`, as in `q_proj.lora_A.default.weight`."""

    owner: str  # with its final dot, and with any wrappers that lie between it and the model
    attribute: str
    adapter: str
    rest: str  # with its leading dot

    @property
    def module(self) -> str:
        return unwrapped(self.owner).removesuffix(".")

    @property
    def key(self) -> str:
        """The name in the adapter's file, less PEFT's prefix."""
        if self.attribute == "modules_to_save":
            return self.owner + self.rest[1:]
        return self.owner + self.attribute + ("" if self.attribute == "lora_magnitude_vector" else self.rest)


def adapter_pattern(more_prefixes: Collection[str] = ()) -> re.Pattern[str]:
    attributes = "|".join([_KNOWN, *(rf"{re.escape(prefix)}\w*" for prefix in more_prefixes)])
    # `lora_A.weight` with no adapter's name is some model's own layer, not PEFT's.
    return re.compile(rf"((?:[^.]*\.)*?)({attributes})\.(?!(?:weight|bias)$)([^.]+)((?:\..*)?)")


def parse(name: str, pattern: re.Pattern[str]) -> AdapterName | None:
    match = pattern.fullmatch(name)
    if match is None or (match[2] == "prompt_encoder" and not _PROMPT_WEIGHTS.match(match[4])):  # SAM has its own
        return None
    return AdapterName(*match.groups())


def unwrapped(name: str) -> str:
    """The name that a base model's tensor had before PEFT wrapped its module."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
