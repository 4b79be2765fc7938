"""A Hugging Face model as the state dict and arguments of a Megatron model on one rank."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from zero2hf.core.location import Location
from zero2hf.core.model import Model
from zero2hf.errors import ModelError
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint, Passthrough
from zero2hf.formats.megatron.families import configs
from zero2hf.formats.megatron.families.family import Family, family_of_config
from zero2hf.models.whole_model import checked_model, with_usual_names
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import LazyTensor
from zero2hf.text import some


def _fused(saved: Mapping[str, LazyTensor], family: Family, args: Args, where: Path) -> dict[str, LazyTensor]:
    tensors = {}
    for holder in dict.fromkeys(filter(None, map(family.holder_of, saved))):
        try:
            tensors[holder] = family.fuse(holder, [saved[name] for name in family.parts_of(holder)], args)
        except (ValueError, LookupError) as error:
            raise ModelError(f"{holder} cannot be made from {where}: {error}. Check --family and --config.") from error
    return tensors


def to_megatron(
    model: Model, location: Location, options: ModelOptions, notes: Notes
) -> tuple[Family, MegatronCheckpoint]:
    """The checkpoint is a release, whose vocabulary is not padded yet."""
    assert model.config_path
    where, origin = location.tag, model.config_path
    family = family_of_config(model.config, origin, options.family)
    model = checked_model(model, family.architecture, where, options, notes)
    if model.weights and not all(map(family.holder_of, model.weights.values)):
        model = with_usual_names(model)
    assert model.weights and model.skeleton
    if unknown := [name for name in model.weights.values if not family.holder_of(name)]:
        raise ModelError(
            f"{where} holds {some(unknown)}, which the family {family.model_type} does not know. "
            "Add rows to a file for --family."
        )
    args = configs.args_of(model.skeleton.model.config, family, origin)
    configs.require_buildable(args, origin)
    configs.require_same_function(args, family, origin)
    fused = _fused(model.weights.values, family, args, where)
    heads = args["num_attention_heads"]
    args["vocab_size"] = fused[names.EMBEDDING].shape[0]
    args["group_query_attention"] = args.get("num_query_groups", heads) != heads
    common = Passthrough({"checkpoint_version": 3.0, "iteration": 0})
    return family, MegatronCheckpoint(location, format="none", args=args, state_dict=fused, common=common)
