"""A Megatron checkpoint as a transformers model."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from zero2hf.core.model import Model, Tensors, json_bytes
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import blaming, read_json
from zero2hf.formats.base import Named
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import ZERO_CENTRED, Args
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint
from zero2hf.formats.megatron.families import configs, differences, mtp
from zero2hf.formats.megatron.families.family import Family, family_of_config, named_family
from zero2hf.formats.megatron.read.modelscope import is_own_config
from zero2hf.formats.megatron.rope import ignored_settings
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
from zero2hf.tensors.join import Join
from zero2hf.text import count, flag_of, some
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


def _exports_mtp(checkpoint: MegatronCheckpoint, config: Config | None, options: ModelOptions) -> bool:
    """Unless --extra names those layers and no config promises them."""
    is_extra = any(name.startswith("mtp.") and is_named(name, options.extra) for name in checkpoint.state_dict)
    return not is_extra or bool(config and mtp.promised_by(config.document))


def _split_off_extras(
    checkpoint: MegatronCheckpoint, family: Family, options: ModelOptions, with_mtp: bool
) -> tuple[Named, Named]:
    """The model's tensors, and those that are kept beside it."""
    extras = {name: tensor for name, tensor in checkpoint.state_dict.items() if not family.parts_of(name)}
    if with_mtp:
        extras = {name: tensor for name, tensor in extras.items() if not mtp.is_known(name, family)}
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
        heads = args["num_attention_heads"]
        groups = count(args.get("num_query_groups") or heads, "group")
        notes.warn(
            f"{where} has no training arguments, so only shapes were checked against the config. They cannot confirm "
            f"its {heads} attention heads in {groups}, its RoPE or its norms."
        )
    elif unrecorded := configs.unrecorded(saved, args, family):
        notes.warn(
            f"The config implies {some(unrecorded)}, which the arguments in {where} do not record. "
            "Check that training used the same."
        )


def _require_same_model(
    checkpoint: MegatronCheckpoint,
    saved: Args,
    args: Args,
    family: Family,
    origin: Path,
    options: ModelOptions,
    notes: Notes,
) -> None:
    """`saved` is what the trainer computed, and `args` what transformers will."""
    where, found = checkpoint.location.tag, configs.disagreements(saved, args, family)
    remedy = "Pass the --config or --family of the model that was trained, or use `zero2hf convert --raw`."
    for name, used in ignored_settings(checkpoint.args).items():
        fact = f"Megatron-LM saved a {name} of {checkpoint.args[name]}, but builds its RoPE with {used or 'none'}"
        if name in found or "rope_scaling" in found:
            remedy = f"{fact}. Pass a --config that says the same."
        else:
            notes.warn(f"{fact}, and so does the config.")
    other = f"the family {family.model_type}" if origin == where else origin
    differences.settle(found, f"The arguments in {where} do not fit {other}", remedy, options, notes)
    found = differences.between_libraries(saved | args, family)
    differences.settle(found, f"transformers would not compute the model of {where}", "", options, notes)
    _warn_of_unchecked(saved, args, family, where, notes)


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
    with blaming(where):
        return family.stacked(values, origins)


def _family_and_config(
    checkpoint: MegatronCheckpoint, config: Config | None, options: ModelOptions
) -> tuple[Family, Config]:
    """Without a config, the arguments give both."""
    named = options.family
    if config:
        return family_of_config(*config, named), config
    saved, where = checkpoint.normalized_args, checkpoint.location.tag
    if "num_layers" not in saved:
        raise ModelError(f"{where} has no training arguments. Pass --config with the model's folder or Hub id.")
    family = named_family(named) if named else configs.family_of_args(saved, where, differences.accepted_by(options))
    document = configs.document_of(saved, family, where)
    if checkpoint.format == "modelscope":
        document |= dict.fromkeys(("bos_token_id", "eos_token_id"), saved["eod_id"])
    return family, Config(document, where)


def _mtp_tensors(tensors: Named, model: Named, family: Family, args: Args, where: Path) -> tuple[Named, dict[str, str]]:
    """As `_unfused`, for the multi-token prediction layers of `model`."""
    try:
        values, origins = mtp.unfused(tensors, family, args)
    except (ValueError, LookupError) as error:
        raise ModelError(
            f"The multi-token prediction layers in {where} cannot be converted: {error}. "
            f"Pass --extra 'mtp.*', and set {mtp.COUNT} to 0 in any config."
        ) from error
    for name, shared in mtp.shared_copies(mtp.count_in(tensors), args).items():
        values[name] = Join([model[shared]], 0)  # a tensor of its own, or it would count as tied
        origins[name] = names.OUTPUT if shared == "lm_head.weight" else names.EMBEDDING
    return values, origins


def translate(
    checkpoint: MegatronCheckpoint, config: Config | None, options: ModelOptions, notes: Notes, with_mtp: bool = False
) -> Model:
    """The weights as a transformers model, checked against its config. It has no files yet."""
    where, saved, dtype = checkpoint.location.tag, checkpoint.normalized_args, options.dtype or checkpoint.precision
    family, (document, origin) = _family_and_config(checkpoint, config, options)
    tensors, extras = _split_off_extras(checkpoint, family, options, with_mtp)
    require_plain_floats(tensors, where)
    tokens = token_count(checkpoint, options.vocab_size, document.get("vocab_size"))
    if padding := checkpoint.embedding_rows - tokens:
        notes.remark(f"The vocabulary has {tokens} tokens; {padding} rows of padding are left out.")
        is_hint = checkpoint.args.get("tokenizer_type") == "HuggingFaceTokenizer" and not checkpoint.tokenizer
        if is_hint and not (options.vocab_size or config):
            notes.warn(
                f"The tokenizer '{checkpoint.args.get('tokenizer_model')}' is not at hand, so the {tokens} tokens are "
                "those of training's --vocab-size. If tokens were added to it, pass --vocab-size with its size."
            )

    if family.model_type in mtp.MODEL_TYPES or mtp.COUNT in document:
        document = document | {mtp.COUNT: mtp.count_in(tensors)}
    skeleton = require_skeleton(document | {"vocab_size": tokens}, family.architecture, dtype, origin, options)
    args = configs.args_of(skeleton.model.config, family, origin)
    if saved.get(ZERO_CENTRED) and not args[ZERO_CENTRED]:
        tensors, saved = _with_plain_norms(tensors, dtype, where, notes), saved | {ZERO_CENTRED: False}
    _require_same_model(checkpoint, saved, args, family, origin, options, notes)

    of_mtp = {name: tensors.pop(name) for name in list(tensors) if not family.parts_of(name)}
    values, origins = _unfused(tensors, family, args, tokens, where)
    require_exact_fit(values, skeleton, where)
    values = without_tied_copies(values, skeleton)
    mtp_values, mtp_origins = _mtp_tensors(of_mtp, values, family, args, where)
    values, origins = values | mtp_values, origins | mtp_origins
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
    config = find_config(checkpoint, sources)
    model = translate(checkpoint, config, options, notes, with_mtp=_exports_mtp(checkpoint, config, options))
    if checkpoint.multimodal:
        notes.remark("The model is the language model. The vision tower and projector are kept beside it.")
    assert isinstance(model.skeleton, Skeleton)
    model = replace(model, files={"config.json": json_bytes(model.skeleton.document)})
    folders = [checkpoint.tokenizer.folder, *sources.folders] if checkpoint.tokenizer else sources.folders
    return library_of(None).package(model, folders, options, notes)
