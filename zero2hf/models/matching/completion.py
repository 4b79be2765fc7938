"""Makes the whole model's tensors from the checkpoint's, the base's and, when merging, the adapter's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from zero2hf.core.checkpoint import Role, Weight, Weights
from zero2hf.core.model import Tensors
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import read_json
from zero2hf.models import raw
from zero2hf.models.model_folders import Base, ModelFolders, vocabulary_of
from zero2hf.models.peft.adapters import AdapterParts, base_name
from zero2hf.models.peft.merging import Patch, apply_patch, merge_patches
from zero2hf.models.training_names import SplitWeights
from zero2hf.notes import Notes
from zero2hf.tensors import DType, LazyTensor
from zero2hf.text import count, some

if TYPE_CHECKING:
    from zero2hf.libraries.skeleton import Skeleton
    from zero2hf.models.matching.match import Fit


@dataclass(frozen=True)
class Completed:
    tensors: Tensors
    by_training_name: dict[str, LazyTensor]
    leftovers: Weights
    skeleton: Skeleton | None = None
    untied: bool = False


def is_named(name: str, patterns: Collection[str]) -> bool:
    """A pattern is a glob, or the name of a module, and may start at any dot."""
    tails = [name, *(name[at + 1 :] for at, character in enumerate(name) if character == ".")]
    globs = [glob for pattern in patterns for glob in (pattern, pattern.removesuffix(".") + ".*")]
    return any(fnmatchcase(tail, glob) for tail in tails for glob in globs)


def _require_named(leftovers: Weights, named: Collection[str], base: Base) -> None:
    unnamed = [name for name, weight in leftovers.items() if weight.role is Role.TRAINED and not is_named(name, named)]
    if unnamed:
        raise ModelError(
            f"The model has no place for the trained {some(unnamed)}, while other weights come from {base.folder}. "
            "If those are its weights under other names, the output would be the untrained model. "
            "Set --prefix, or name them with --extra if they are rightly no part of it."
        )


def _patch_before_fusing(
    patches: dict[str, Patch], fit: Fit, own: dict[str, LazyTensor], base: Base | None, adapter: AdapterParts
) -> Base | None:
    """An adapter trained under transformers 4 sits on single experts, which this release fuses as it loads."""
    renamed = fit.skeleton.renamed
    from_base = dict(base.tensors) if base else {}
    base_names = {renamed(name): name for name in from_base} if patches else {}
    for name, patch in patches.items():
        tensors, key = (own, name) if name in own else (from_base, base_names.get(renamed(name), name))
        tensors[key] = apply_patch(patch, name, tensors.get(key), adapter)
    return base and replace(base, tensors=from_base)


def _has_rows_of(base: Base, fit: Fit) -> bool:
    return fit.skeleton.vocabulary == vocabulary_of(read_json(base.folder / "config.json"))


def complete_checked(
    fit: Fit,
    adapters: Sequence[AdapterParts],
    merged: AdapterParts | None,
    sources: ModelFolders,
    named: Collection[str],
    notes: Notes,
) -> Completed:
    from zero2hf.models.matching import base_weights

    needed = bool(fit.unfilled())
    base = sources.base(needed)
    own = fit.parts.tensors
    patches = merge_patches(merged, fit) if merged else {}
    early = {name: patches.pop(name) for name in list(patches) if not fit.model_name(name)}
    if merged:
        base = _patch_before_fusing(early, fit, own, base, merged)

    base_tensors = base_weights.load_base(fit.skeleton, base) if base and needed else {}
    if base and needed and not early and not any(adapter.config.changes_base for adapter in adapters):
        frozen = {name: tensor for name, tensor in own.items() if fit.parts.base[name].role is Role.FROZEN}
        base_weights.require_same_base(fit.place(frozen), base_tensors, base)
    copies = {fit.model_name(base_name(key)): t for adapter in reversed(adapters) for key, t in adapter.modules.items()}
    stand_ins = {name: tensor for name, tensor in copies.items() if name}
    tensors = base_weights.fill(fit, fit.place(own), base_tensors, stand_ins, base if needed else None)
    leftovers = base_weights.sort_strays(fit, lambda name: is_named(name, named), notes) | fit.parts.distinct_outside()
    if base and needed:
        _require_named(leftovers, named, base)
        if (added := sources.added_beyond_vocabulary(base.folder)) and _has_rows_of(base, fit):
            raise ModelError(
                f"{added} The new rows were frozen and are in no file: "
                "resize the base as training did, save it, and pass it as --base."
            )
        notes.remark(f"Filled in {count(len(fit.unfilled()), 'frozen tensor')} from {base.folder}.")

    for name, patch in patches.items():
        target = fit.model_name(name)
        assert merged and target
        tensors[target] = apply_patch(patch, name, tensors.get(target), merged)
    skeleton = base_weights.follow_ties(fit.skeleton, tensors, notes)
    saved = skeleton.save(tensors, like=[*fit.converted, *(base.tensors if base else ())], only=base is not None)
    placed = set(fit.direct.values()) | set(fit.place(own))
    by_training_name = {name: tensor for name, tensor in tensors.items() if name not in placed} | own
    by_training_name |= {name: tensors[target] for name, target in fit.direct.items() if target in tensors}
    return Completed(saved, by_training_name, leftovers, skeleton)


def _fill_unchecked(parts: SplitWeights, leftovers: Weights, sources: ModelFolders, named: Collection[str]) -> Weights:
    base = sources.base(needed=True)
    if base is None:
        absent = some(sorted({*parts.base.keys() - parts.tensors.keys(), *parts.packed})) or "any that were frozen"
        raise ModelError(f"The checkpoint was saved without some weights ({absent}). Pass --base, or --raw.")
    weights = {name: Weight(tensor, Role.FROZEN, tensor.dtype) for name, tensor in base.tensors.items()}
    for name, weight in parts.base.items():
        theirs = weights.get(name) or weights.get(weight.tied_to or name)
        if weight.tensor and theirs and theirs.tensor and theirs.tensor.shape != weight.tensor.shape:
            raise ModelError(
                f"{name} has the shape {theirs.tensor.shape} in {base.folder}, but {weight.tensor.shape} in the "
                "checkpoint. Give --base the model that training started from."
            )
        if theirs is None and weight.tensor is None:
            raise ModelError(f"Neither the checkpoint nor {base.folder} holds {name}. Check --base and --prefix.")
        if theirs is None and weight.role is Role.TRAINED:
            leftovers[parts.prefix + name] = weight
        else:
            weights[name] = weight if weight.tensor or not theirs else theirs
    targets = {parsed.module for parsed in parts.adapter_names if parsed.attribute.startswith("lora_")}
    if unknown := sorted(targets - {name.rpartition(".")[0] for name in weights}):
        raise ModelError(f"{base.folder} has no weights for the adapter's {some(unknown)}. Check --base and --prefix.")
    _require_named(leftovers, named, base)
    return weights


def complete_unchecked(
    parts: SplitWeights,
    merged: AdapterParts | None,
    incomplete: bool,
    sources: ModelFolders,
    named: Collection[str],
    dtype: DType | None,
) -> Completed:
    """With no model to ask, every name is written, tied ones too."""
    leftovers = parts.distinct_outside()
    weights = _fill_unchecked(parts, leftovers, sources, named) if incomplete else dict(parts.base)
    before = {name: weight.tensor for name, weight in weights.items() if weight.tensor}
    for name, patch in (merge_patches(merged, None) if merged else {}).items():
        assert merged
        tensor = apply_patch(patch, name, before.get(name), merged)
        weights[name] = replace(weights[name], tensor=tensor)
    untied = any(
        weight.tied_to in weights and weights[name].tensor is not weights[weight.tied_to].tensor
        for name, weight in parts.base.items()
        if name in weights
    )
    return Completed(raw.as_trained(weights, dtype), before, leftovers, untied=untied)
