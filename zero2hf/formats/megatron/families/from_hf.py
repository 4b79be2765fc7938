"""A Hugging Face model as the state dict and arguments of a Megatron model on one rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.core.location import Location
from zero2hf.core.model import Model, Tensors
from zero2hf.errors import ModelError
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint, Passthrough
from zero2hf.formats.megatron.families import configs, differences, mtp
from zero2hf.formats.megatron.families.family import Family, family_of_config
from zero2hf.models.matching.completion import is_named
from zero2hf.models.whole_model import checked_model, require_plain_floats, with_usual_names
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import LazyTensor
from zero2hf.text import some

# An argument, and the keys under which a config has the same value.
_DROPOUT = (
    ("attention_dropout", ("attention_dropout", "attn_pdrop")),
    ("hidden_dropout", ("hidden_dropout", "resid_pdrop")),
)


def _fused(saved: Mapping[str, LazyTensor], family: Family, args: Args, where: Path) -> dict[str, LazyTensor]:
    tensors = {}
    for holder in dict.fromkeys(filter(None, map(family.holder_of, saved))):
        try:
            tensors[holder] = family.fuse(holder, [saved[name] for name in family.parts_of(holder)], args)
        except (ValueError, LookupError) as error:
            raise ModelError(f"{holder} cannot be made from {where}: {error}. Check --family and --config.") from error
    return tensors


def _dropout_args(config: Any) -> Args:
    """Megatron drops a tenth of both, unless it is told otherwise."""
    return {name: float(next(filter(None, (getattr(config, key, 0) for key in keys)), 0)) for name, keys in _DROPOUT}


def to_megatron(
    model: Model, location: Location, options: ModelOptions, notes: Notes
) -> tuple[Family, MegatronCheckpoint]:
    """The checkpoint is a release, whose vocabulary is not padded yet."""
    assert model.config_path and model.weights
    where, origin = location.tag, model.config_path
    family = family_of_config(model.config, origin, options.family)
    saved = dict(model.weights.values)
    of_mtp = mtp.holders((name for name in saved if not is_named(name, options.extra)), family, model.config)
    model = replace(model, weights=Tensors({name: tensor for name, tensor in saved.items() if name not in of_mtp}))
    model = checked_model(model, family.architecture, where, options, notes)
    if model.weights and not all(map(family.holder_of, family.unstacked(model.weights.values))):
        model = with_usual_names(model)
    assert model.weights and model.skeleton
    tensors = family.unstacked(model.weights.values)
    if unknown := [name for name in tensors if not family.holder_of(name)]:
        raise ModelError(
            f"{where} holds {some(unknown)}, which the family {family.model_type} does not know. "
            "Add rows to a file for --family."
        )
    args = configs.args_of(model.skeleton.model.config, family, origin)
    configs.require_buildable(args, origin)
    found = differences.between_libraries(args, family) | dict(differences.beyond_flags(args))
    differences.settle(found, f"Megatron-LM would not compute the model of {origin}", "", options, notes)
    args |= _dropout_args(model.skeleton.model.config) | ({differences.ACCEPTED: sorted(found)} if found else {})
    fused = _fused(tensors, family, args, where)
    if of_mtp:
        require_plain_floats({name: saved[name] for name in of_mtp}, where)
        try:
            fused |= mtp.fused(saved, of_mtp, fused, family, args)
        except (ValueError, LookupError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ModelError(
                f"The multi-token prediction layers in {where} cannot be converted: {problem}. "
                f"Leave them out with --extra 'model.layers.{args['num_layers']}.*'."
            ) from error
        args["mtp_num_layers"] = mtp.count_in(fused)
    if args["multi_latent_attention"]:
        args["kv_channels"] = args["v_head_dim"]  # the local layer spec takes the width of its output from this
    if args["quick_geglu"]:
        args["bias_gelu_fusion"] = False  # the fused activation would clamp before it adds the bias
    heads = args["num_attention_heads"]
    args["vocab_size"] = fused[names.EMBEDDING].shape[0]
    args["group_query_attention"] = args.get("num_query_groups", heads) != heads
    common = Passthrough({"checkpoint_version": 3.0, "iteration": 0})
    return family, MegatronCheckpoint(location, format="none", args=args, state_dict=fused, common=common)
