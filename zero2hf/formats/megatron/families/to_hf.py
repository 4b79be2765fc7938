"""A Megatron checkpoint as a transformers model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from zero2hf.core.model import Model, Tensors, json_bytes
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import read_json
from zero2hf.formats.base import Named
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import ZERO_CENTRED, Args
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint
from zero2hf.formats.megatron.families import configs
from zero2hf.formats.megatron.families.family import Family, family_of_config, named_family
from zero2hf.formats.megatron.read.modelscope import is_own_config
from zero2hf.formats.megatron.vocabulary import Config, token_count
from zero2hf.libraries import library_of
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.models import raw
from zero2hf.models.matching.completion import is_named
from zero2hf.models.model_folders import ModelFolders
from zero2hf.models.whole_model import require_exact_fit, require_plain_floats, require_skeleton, without_tied_copies
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import FLOAT32, Computed, DType, narrow
from zero2hf.text import flag_of, some
from zero2hf.transforms import all_in

_NOT_FOR_MEGATRON = (
    *("adapter", "adapter_config", "adapter_dtype", "adapter_only", "merge_lora"),
    *("prefix", "no_model_check", "exclude_frozen_parameters"),
)


def refuse_deepspeed_options(options: ModelOptions) -> None:
    if option := next((name for name in _NOT_FOR_MEGATRON if getattr(options, name)), None):
        raise UsageError(f"{flag_of(option)} does not apply to a Megatron checkpoint. Leave it out.")


def find_config(checkpoint: MegatronCheckpoint, sources: ModelFolders) -> Config | None:
    """The Hugging Face config. ModelScope's own has already given the arguments, and transformers cannot read it."""
    if (origin := sources.find_config()) is None:
        return None
    document = read_json(origin)
    return None if checkpoint.format == "modelscope" and is_own_config(document) else Config(document, origin)


def _split_off_extras(checkpoint: MegatronCheckpoint, family: Family, options: ModelOptions) -> tuple[Named, Named]:
    """The model's tensors, and those that are kept beside it."""
    extras = {name: tensor for name, tensor in checkpoint.state_dict.items() if not family.parts_of(name)}
    expected = (*options.extra, *(f"{prefix}*" for prefix in names.VISION))
    if unknown := [name for name in extras if not is_named(name, expected)]:
        raise ModelError(
            f"{checkpoint.location.tag} holds {some(unknown)}, which the family {family.model_type} does not know. "
            "Pass another --family, or --extra PATTERN to keep what is no part of the model in a file beside it."
        )
    return {name: tensor for name, tensor in checkpoint.state_dict.items() if name not in extras}, extras


def _with_plain_norms(tensors: Named, dtype: DType, where: Path, notes: Notes) -> Named:
    if dtype != FLOAT32:
        raise ModelError(
            f"{where} has zero-centred norms ({ZERO_CENTRED}), which are stored less 1. "
            "Adding that 1 would round them in 16 bits: pass --dtype fp32."
        )
    notes.remark("The norms are zero-centred, so 1 is added to their weights.")
    return tensors | {
        name: Computed(FLOAT32, tensor.shape, lambda weight: weight.float() + 1, tensor)
        for name, tensor in tensors.items()
        if name.endswith("norm.weight")
    }


def _warn_of_unchecked(saved: Args, args: Args, family: Family, where: Path, notes: Notes) -> None:
    if "num_layers" not in saved:
        notes.warn(
            f"{where} has no training arguments, so only shapes were checked against the config: "
            "not the heads, the RoPE base or the norms."
        )
    elif unrecorded := configs.unrecorded(saved, args, family):
        notes.warn(
            f"The config implies {some(unrecorded)}, which the arguments in {where} do not record. "
            "Check that training used the same."
        )


def _unfused(tensors: Named, family: Family, args: Args, tokens: int, where: Path) -> tuple[Named, dict[str, str]]:
    """The tensors under Hugging Face's on-disk names, and Megatron's name for each."""
    values: Named = {}
    origins: dict[str, str] = {}
    padded = names.vocabulary_in(tensors)
    if names.OUTPUT in tensors and names.OUTPUT not in padded:
        raise ModelError(
            f"{names.OUTPUT} in {where} has the shape {list(tensors[names.OUTPUT].shape)}, so this is a "
            "critic or reward model, which no family describes. Use `zero2hf convert --raw`."
        )
    for name, tensor in tensors.items():
        try:
            parts = family.split(name, narrow(tensor, 0, 0, tokens) if name in padded else tensor, args)
        except (ValueError, LookupError) as error:
            raise ModelError(f"{name} in {where} does not fit the config: {error}. Check --config.") from error
        for target, part in zip(family.parts_of(name), parts, strict=True):
            if target in values:
                raise ModelError(f"The family sends both {origins[target]} and {name} to {target}. Correct it.")
            values[target], origins[target] = part, name
    return values, origins


def _family_and_config(
    checkpoint: MegatronCheckpoint, config: Config | None, named: str | None
) -> tuple[Family, Config]:
    """Without a config, the arguments give both."""
    if config:
        return family_of_config(*config, named), config
    saved, where = checkpoint.normalized_args, checkpoint.location.tag
    if "num_layers" not in saved:
        raise ModelError(f"{where} has no training arguments. Pass --config with the model's folder or Hub id.")
    family = named_family(named) if named else configs.family_of_args(saved, where)
    document = configs.document_of(saved, family, where)
    if checkpoint.format == "modelscope":
        document |= dict.fromkeys(("bos_token_id", "eos_token_id"), saved["eod_id"])
    return family, Config(document, where)


def translate(checkpoint: MegatronCheckpoint, config: Config | None, options: ModelOptions, notes: Notes) -> Model:
    """The weights as a transformers model, checked against its config. It has no files yet."""
    where, saved, dtype = checkpoint.location.tag, checkpoint.normalized_args, options.dtype or checkpoint.precision
    family, (document, origin) = _family_and_config(checkpoint, config, options.family)
    tensors, extras = _split_off_extras(checkpoint, family, options)
    require_plain_floats(tensors, where)
    tokens = token_count(checkpoint, options.vocab_size, document.get("vocab_size"))
    if padding := checkpoint.embedding_rows - tokens:
        notes.remark(f"The vocabulary has {tokens} tokens; {padding} rows of padding are left out.")

    skeleton = require_skeleton(document | {"vocab_size": tokens}, family.architecture, dtype, origin, options)
    args = configs.args_of(skeleton.model.config, family, origin)
    if saved.get(ZERO_CENTRED) and not args[ZERO_CENTRED]:
        tensors, saved = _with_plain_norms(tensors, dtype, where, notes), saved | {ZERO_CENTRED: False}
    configs.require_agreement(saved, args, family, where, origin)
    configs.require_same_function(saved | args, family, where)
    _warn_of_unchecked(saved, args, family, where, notes)

    values, origins = _unfused(tensors, family, args, tokens, where)
    require_exact_fit(values, skeleton, where)
    values = without_tied_copies(values, skeleton)
    return Model(
        dtype,
        Tensors(values, dtypes=all_in(values, options.dtype)),
        skeleton,
        extras=Tensors(extras, dtypes=all_in(extras, options.dtype)),
        config_path=origin,
        recipe=json_bytes({"tensors": family.tensors, "transposed": family.transposed}),
        origins={name: names.with_prefix(origins[name], checkpoint.multimodal) for name in values},
    )


def to_hf(checkpoint: MegatronCheckpoint, options: ModelOptions, notes: Notes) -> Model:
    """What `convert` writes."""
    refuse_deepspeed_options(options)
    dtype = options.dtype or checkpoint.precision
    notes.remark("Only the weights are exported: no optimizer, RNG or _extra_state (FP8 scaling) entries.")
    if unjoined := [name for name in checkpoint.state_dict if names.UNJOINED in name]:
        if unnamed := [name for name in unjoined if not is_named(name, options.extra)]:
            raise ModelError(
                f"No rule says how {unnamed[0].partition(names.UNJOINED)[0]} in {checkpoint.location.tag} is cut over "
                "tensor-parallel ranks. Name it with --extra to keep each rank's part apart."
            )
        notes.warn(f"No rule says how these are cut, so each rank's part stays apart: {some(unjoined)}.")
    if options.raw:
        return Model(dtype, raw.as_trained(checkpoint.weights, options.dtype))
    if dtype.itemsize > checkpoint.precision.itemsize:
        notes.warn(f"The weights are {checkpoint.precision}, so {dtype} holds no more than they do.")

    sources = ModelFolders(
        checkpoint.location, replace(options, config=options.config or options.base), None, None, notes
    )
    model = translate(checkpoint, find_config(checkpoint, sources), options, notes)
    if checkpoint.multimodal:
        notes.remark("The model is the language model. The vision tower and projector are kept beside it.")
    assert isinstance(model.skeleton, Skeleton)
    model = replace(model, files={"config.json": json_bytes(model.skeleton.document)})
    return library_of(None).package(model, sources.folders, options, notes)
