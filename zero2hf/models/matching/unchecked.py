"""Completes a model that no library has a class for, by the names of its tensors alone."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from zero2hf.core.checkpoint import Role, Weight, Weights
from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.libraries.transformers import config as config_edits
from zero2hf.models import raw
from zero2hf.models.matching.base_weights import RIGHT_BASE
from zero2hf.models.matching.completion import Completed, require_named
from zero2hf.models.model_folders import Base
from zero2hf.models.peft.adapters import AdapterParts
from zero2hf.models.peft.merging import apply_patch, merge_patches
from zero2hf.models.training_names import SplitWeights
from zero2hf.tensors import DType
from zero2hf.text import some


def _new_modules(parts: SplitWeights, base: Base, document: Document) -> set[str]:
    """The trained tensors that the model's class adds to its base's, as LLaVA adds a projector to a Llama.

    One that looks like a tensor of the base, of which the checkpoint says nothing, may be that under another name.
    """
    if base.document.get("architectures") == document.get("architectures"):
        return set()
    unheld = {(*name.split(".")[-2:], t.shape) for name, t in base.tensors.items() if name not in parts.base}
    return {name for name, tensor in parts.tensors.items() if (*name.split(".")[-2:], tensor.shape) not in unheld}


def _filled(parts: SplitWeights, base: Base, document: Document) -> tuple[Weights, Weights]:
    """The model's weights, and the trained ones that it has no place for."""
    weights = {name: Weight(tensor, Role.FROZEN, tensor.dtype) for name, tensor in base.tensors.items()}
    leftovers: Weights = {}
    new, vocabulary = _new_modules(parts, base, document), config_edits.vocabulary_of(document)
    for name, weight in parts.base.items():
        theirs = weights.get(name) or weights.get(weight.tied_to or name)
        if weight.tensor and theirs and theirs.tensor:
            shape = theirs.tensor.shape
            if weight.tensor.shape not in (shape, (vocabulary, *shape[1:])):
                raise ModelError(
                    f"{name} has the shape {shape} in {base.folder}, but {weight.tensor.shape} in the checkpoint. "
                    + RIGHT_BASE
                )
        if theirs is None and weight.tensor is None:
            if document.get("mm_vision_tower") and ".vision_tower." in name:
                continue  # LLaVA loads it from the folder that this key names
            raise ModelError(f"Neither the checkpoint nor {base.folder} holds {name}. {RIGHT_BASE}")
        if theirs is None and weight.role is Role.TRAINED and name not in new:
            leftovers[parts.prefix + name] = weight
        else:
            weights[name] = weight if weight.tensor or not theirs else theirs
    targets = {parsed.module for parsed in parts.adapter_names if parsed.attribute.startswith("lora_")}
    if unknown := sorted(targets - {name.rpartition(".")[0] for name in weights}):
        raise ModelError(f"{base.folder} has no weights for the adapter's {some(unknown)}. {RIGHT_BASE}")
    return weights, leftovers


def _with_vocabulary(document: Document, weights: Weights, base: Base | None) -> Document:
    """Follow the embedding where the config says 0, or says what the embedding had in the base."""
    said = config_edits.vocabulary_of(document)
    for name, weight in weights.items():
        original = base.tensors.get(name) if base else None
        is_stale = said == 0 or (original is not None and original.shape[:1] == (said,))
        if said is not None and is_stale and weight.tensor and name.endswith("embed_tokens.weight"):
            return config_edits.with_vocabulary(document, said, weight.tensor.shape[0])
    return document


def complete_unchecked(
    parts: SplitWeights,
    document: Document,
    base: Base | None,
    merged: AdapterParts | None,
    named: Collection[str],
    dtype: DType | None,
) -> Completed:
    """With no model to ask, every name is written, tied ones too. `base` fills in what `parts` lacks."""
    weights, leftovers = _filled(parts, base, document) if base else (dict(parts.base), {})
    leftovers |= parts.distinct_outside()
    if base:
        require_named(leftovers, named, base)
    before = {name: weight.tensor for name, weight in weights.items() if weight.tensor}
    for name, patch in (merge_patches(merged, None) if merged else {}).items():
        assert merged
        tensor = apply_patch(patch, name, before.get(name), merged)
        weights[name] = replace(weights[name], tensor=tensor)
    is_untied = any(
        weight.tied_to in weights and weights[name].tensor is not weights[weight.tied_to].tensor
        for name, weight in parts.base.items()
        if name in weights
    )
    document = _with_vocabulary(config_edits.untied(document) if is_untied else document, weights, base)
    return Completed(raw.as_trained(weights, dtype), document, before, leftovers)
