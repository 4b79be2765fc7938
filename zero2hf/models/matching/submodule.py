"""PEFT wrapped round a sub-module, such as a backbone or a language model, as an adapter on the whole model."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace

from zero2hf.core.checkpoint import Role, Weights
from zero2hf.core.location import Trainer
from zero2hf.core.model import Document
from zero2hf.libraries.transformers.config import text_sections
from zero2hf.models.adapter_names import MODULES_TO_SAVE, PEFT_PREFIX, AdapterName
from zero2hf.models.matching.match import Fit
from zero2hf.models.matching.prefix import peft_wrappers, usual_prefix
from zero2hf.models.training_names import TrainingNames


def wrapped_submodules(names: TrainingNames, given: str | None, trainer: Trainer) -> tuple[str, ...]:
    """The prefixes of what `get_peft_model` wrapped, unless one of them is known to be the model."""
    known = given or usual_prefix(names.weights, trainer) or ""
    wrappers = set() if names.peft_root() else peft_wrappers(names.parsed, known)
    roots = tuple(sorted(wrapper.removesuffix(PEFT_PREFIX) for wrapper in wrappers))
    return roots if all(len(root) > len(known) for root in roots) else ()


def without_wrappers(weights: Weights, roots: Collection[str]) -> Weights:
    """`weights` as they would be named had the adapter been injected, with no `PeftModel` at any of `roots`."""

    def plain(name: str) -> str:
        return name.replace(PEFT_PREFIX, "", 1) if name.partition(PEFT_PREFIX)[0] in roots else name

    return {plain(name): replace(w, tied_to=w.tied_to and plain(w.tied_to)) for name, w in weights.items()}


def evidence_of_whole(config: Document) -> Document:
    """What an adapter's config says of the model's class. That it was put on a bare backbone says nothing."""
    wrapped = str((config.get("auto_mapping") or {}).get("base_model_class"))
    return {key: config.get(key) for key in ("task_type", *(["auto_mapping"] if "For" in wrapped else []))}


def surrounds(fit: Fit, roots: Collection[str], trainer: Trainer) -> bool:
    """Whether the model of `fit` lies around `roots`, and is not some other module that has an attribute so named."""
    prefix = fit.parts.prefix
    is_inside = all(root.startswith(prefix) and root != prefix for root in roots)
    if not is_inside or (trainer.wraps and not prefix) or fit.misplaced_adapters:
        return False
    inner = tuple(root.removeprefix(prefix) for root in roots)
    if any(not name.startswith(inner) for name in (*fit.direct, *fit.converted)):
        return True
    has_own_head = any(fit.parts.base[name].role is Role.TRAINED for name in fit.strays)
    return not has_own_head and any(name.startswith(inner) for name in fit.unfilled())  # the rest is frozen too


def seems_surrounded(names: Collection[str], roots: Collection[str], document: Document, trainer: Trainer) -> bool:
    """`surrounds` for a model without a class: its config has a language model inside, or its head lies outside."""
    has_head = any(name.startswith("lm_head.") for name in names)
    return not trainer.wraps and (has_head or len(text_sections(document)) > 1 or "language_model." in roots)


def widened(config: Document, inner: Collection[str], names: Collection[AdapterName]) -> Document:
    """The config of an adapter on the sub-modules `inner`, rewritten for the whole model, which has `names`."""
    start = f"(?:{'|'.join(map(re.escape, inner))})"
    changes: Document = {"task_type": None, "auto_mapping": None}
    for key in ("target_modules", "feedforward_modules"):
        if isinstance(config.get(key), str) and config[key] != "all-linear":
            changes[key] = f"{start}(?:{config[key].removeprefix('^')})"

    if config.get("layers_to_transform") is not None:  # PEFT finds a layer's number differently in a longer name
        adapted = {name.module for name in names if name.owner and name.attribute != MODULES_TO_SAVE}
        by_parameter = tuple(f".{target.rpartition('.')[0]}" for target in config.get("target_parameters") or ())
        targets = sorted(module for module in adapted if not module.endswith(by_parameter))
        changes |= {"target_modules": targets, "layers_to_transform": None, "layers_pattern": None}

    excluded = config.get("exclude_modules") or ()
    if isinstance(excluded, str):
        patterns = [excluded.removeprefix("^")]
    else:
        patterns = [rf"(?:.*\.)?{re.escape(name)}" for name in excluded]
    changes["exclude_modules"] = "|".join([f"(?!{start}).*", *(f"{start}(?:{pattern})" for pattern in patterns)])

    if saved := sorted({name.module for name in names if name.attribute == MODULES_TO_SAVE}):
        changes[MODULES_TO_SAVE] = saved
    for key in ("rank_pattern", "alpha_pattern"):
        if overrides := config.get(key):
            # A key matches from any dot on, or with `^` from the start. Both now begin after `inner`.
            changes[key] = {
                f"^{start}(?:{pattern[1:]})" if pattern.startswith("^") else rf"^{start}(?:.*\.)?(?:{pattern})": value
                for pattern, value in overrides.items()
            }
    return config | changes
