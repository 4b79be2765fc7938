"""A Hugging Face model as the state dict and arguments of a Megatron model on one rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from zero2hf.containers.hf_weights import is_derived
from zero2hf.core.checkpoint import main_dtype
from zero2hf.core.model import Model
from zero2hf.errors import ModelError
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.families import checks, configs, fusions
from zero2hf.formats.megatron.families.family import Family, family_of_config
from zero2hf.models.matching.completion import is_named
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import DType, LazyTensor
from zero2hf.text import some

if TYPE_CHECKING:
    from zero2hf.libraries.transformers.skeleton import Skeleton


@dataclass(frozen=True)
class MegatronModel:
    """Its vocabulary is not padded yet."""

    family: Family
    dtype: DType
    args: Args
    tensors: dict[str, LazyTensor]


def _without_leftovers(
    tensors: Mapping[str, LazyTensor], skeleton: Skeleton, options: ModelOptions, notes: Notes
) -> dict[str, LazyTensor]:
    strays = [name for name in tensors if skeleton.target(name) is None]
    leftovers = {name for name in strays if is_derived(name) or is_named(name, options.extra)}
    if unnamed := [name for name in strays if name not in leftovers and skeleton.ignores(name)]:
        raise ModelError(
            f"{skeleton.name} does not load {some(unnamed)}, so the output would be without them. "
            "If that is right, name them with --extra."
        )
    if leftovers:
        notes.warn(f"Left out, as no part of {skeleton.name}: {some(sorted(leftovers))}.")
    return {name: tensor for name, tensor in tensors.items() if name not in leftovers}


def _fused(saved: Mapping[str, LazyTensor], family: Family, args: Args, where: Path) -> dict[str, LazyTensor]:
    tensors = {}
    for holder in dict.fromkeys(filter(None, map(family.holder_of, saved))):
        try:
            tensors[holder] = fusions.fuse(holder, [saved[name] for name in family.parts_of(holder)], family, args)
        except (ValueError, LookupError) as error:
            raise ModelError(f"{holder} cannot be made from {where}: {error}. Check --family and --config.") from error
    return tensors


class Checked(NamedTuple):
    family: Family
    skeleton: Skeleton
    tensors: dict[str, LazyTensor]  # under the names in the family's table, without a tied output


def as_in_family(model: Model, where: Path, options: ModelOptions, notes: Notes) -> Checked:
    """Checks that the tensors are exactly the model of their config."""
    assert model.weights and model.config_path
    tensors, document, origin = model.weights.values, model.config, model.config_path
    family = family_of_config(document, origin, options.family)
    if document.get("quantization_config") or not tensors:
        raise ModelError(f"The model in {where} is quantised or empty. Use unquantised weights.")
    dtype = options.dtype or main_dtype(tensors.values())
    skeleton = checks.skeleton_for(document, family, dtype, origin, options)
    saved = _without_leftovers(tensors, skeleton, options, notes)
    checks.require_plain_floats(saved, where)
    loaded = checks.loaded_whole(saved, skeleton, where)
    tied = skeleton.model.config.tie_word_embeddings
    if not all(map(family.holder_of, saved)) or (tied and not saved.keys() >= set(family.parts_of(names.EMBEDDING))):
        saved = dict(skeleton.save(loaded, like=(), only=False).values)  # the table has today's usual names

    holders = {name: holder for name in saved if (holder := family.holder_of(name))}
    if unknown := [name for name in saved if name not in holders]:
        raise ModelError(
            f"{where} holds {some(unknown)}, which the family {family.model_type} does not know. "
            "Add rows to a file for --family."
        )
    checks.require_known_experts(holders.values(), configs.experts_of(skeleton.model.config, family), where)
    kept = {name: tensor for name, tensor in saved.items() if not (tied and holders[name] == names.OUTPUT)}
    return Checked(family, skeleton, kept)


def to_megatron(model: Model, where: Path, options: ModelOptions, notes: Notes) -> MegatronModel:
    family, skeleton, tensors = as_in_family(model, where, options, notes)
    args = configs.args_of(skeleton.model.config, family, skeleton.origin)
    checks.require_buildable(args, skeleton.origin)
    checks.require_same_function(args, family, skeleton.origin)
    fused = _fused(tensors, family, args, where)
    return MegatronModel(family, skeleton.dtype, args | {"vocab_size": fused[names.EMBEDDING].shape[0]}, fused)
