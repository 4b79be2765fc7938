"""`config.json` from Megatron's arguments, the arguments from a config, and whether the two agree."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import MALFORMED
from zero2hf.formats.megatron.arguments import NEUTRAL, ZERO_CENTRED, Args
from zero2hf.formats.megatron.families.config_rules import RULES
from zero2hf.formats.megatron.families.differences import Differences, how_to_accept
from zero2hf.formats.megatron.families.family import BUILT_IN, Family
from zero2hf.text import some

# The shapes vouch for these where they matter: a model of experts alone has no use for the first.
_SEEN_IN_SHAPES = ("ffn_hidden_size", "max_position_embeddings")
_SEEN_IN_NAMES = ("add_qkv_bias", "qk_layernorm", "moe_shared_expert_gate", "moe_layer_freq")
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def _differences(saved: Args, expected: Args) -> Differences:
    """An argument that is absent did not exist in the release that saved them."""
    return {
        name: f"{name} is {saved[name]!r}, not {value!r}"
        for name, value in expected.items()
        if saved.get(name, value) != value
    }


def _misfits(family: Family, args: Args) -> Differences:
    free = {ZERO_CENTRED, *family.config.values(), *(name for rule in family.rules for name in RULES[rule].frees)}
    found = _differences(args, {n: v for n, v in (NEUTRAL | family.fixed_args).items() if n not in free})
    needed = [name for name in ("num_experts", "moe_shared_expert_intermediate_size") if name in family.config.values()]
    return found | {name: f"{name} is not set" for name in (*needed, *family.required_args) if not args.get(name)}


def fitting_families(args: Args, accepted: Collection[str] = ()) -> list[Family]:
    """Without a window, a Mistral is a Llama."""
    fitting = {name: family for name, family in BUILT_IN.items() if _misfits(family, args).keys() <= set(accepted)}
    if "llama" in fitting:
        fitting.pop("mistral", None)
    return list(fitting.values())


def family_of_args(args: Args, where: Path, accepted: Collection[str]) -> Family:
    fitting = fitting_families(args) or fitting_families(args, accepted)
    if len(fitting) > 1:
        raise ModelError(
            f"The arguments in {where} fit {' and '.join(family.model_type for family in fitting)} alike. "
            "Say which it is with --family, or pass --config with the model's folder or Hub id."
        )
    if not fitting:
        misfits = {name: _misfits(family, args) for name, family in BUILT_IN.items()}
        fewest = min(map(len, misfits.values()))
        nearest = {name: found for name, found in misfits.items() if len(found) == fewest}
        listed = "; ".join(f"for {name}, {some(found.values())}" for name, found in nearest.items())
        ways = (how_to_accept([name for name in found if name not in accepted]) for found in nearest.values())
        raise ModelError(
            f"The arguments in {where} fit no family: {listed}. Describe the model in a file for --family, "
            f"or use `zero2hf convert --raw`.{next(filter(None, ways), '')}"
        )
    return fitting[0]


def document_of(args: Args, family: Family, where: Path) -> Document:
    """All but the vocabulary's size. Megatron does not record special tokens, and a class's defaults are a guess."""
    document: Document = {"model_type": family.model_type, **dict.fromkeys(_SPECIAL_TOKENS)}
    try:
        document["tie_word_embeddings"] = not args["untie_embeddings_and_output_weights"]
        document |= family.fixed_config | {key: args[name] for key, name in family.config.items()}
        for rule in family.rules:
            document |= RULES[rule].to_config(args)
    except MALFORMED as error:
        problem = f"lack {error}" if isinstance(error, KeyError) else f"make no sense ({error})"
        raise ModelError(
            f"For a {family.model_type} config, the arguments in {where} {problem}. "
            "Pass --config with the model's folder or Hub id."
        ) from error
    return document


def _args_of(config: Any, family: Family) -> Args:
    for key, value in family.fixed_config.items():
        if getattr(config, key, value) != value:
            raise ValueError(f"its {key} is {getattr(config, key)!r}, not {value!r}")
    args: Args = {}
    for key, name in family.config.items():
        if args.setdefault(name, getattr(config, key)) != getattr(config, key):
            first = next(other for other, each in family.config.items() if each == name)
            raise ValueError(f"its {key} differs from its {first}, and Megatron's {name} decides both")
    for rule in family.rules:
        args |= RULES[rule].to_args(config)
    args = NEUTRAL | family.fixed_args | args | {"untie_embeddings_and_output_weights": not config.tie_word_embeddings}
    if not args["multi_latent_attention"]:
        heads = args["num_attention_heads"]
        args["num_query_groups"] = getattr(config, "num_key_value_heads", None) or heads
        args["kv_channels"] = getattr(config, "head_dim", None) or args["hidden_size"] // heads
    if args["num_experts"]:
        args.setdefault("moe_layer_freq", 1)
        args.setdefault("ffn_hidden_size", args["moe_ffn_hidden_size"])
    return args


def args_of(config: Any, family: Family, origin: Path) -> Args:
    try:
        return _args_of(config, family)
    except MALFORMED as error:
        raise ModelError(
            f"The {family.model_type} model of {origin} is not the same in Megatron and transformers: {error}. "
            "If that setting is wrong, pass a corrected config with --config. If it is right, this family cannot "
            "express it, and --accept-difference does not help: describe the model in a file for --family."
        ) from error


def _window_matters(saved: Args, expected: Args) -> bool:
    """Not if no sequence in training was long enough to reach either window."""
    length = saved.get("seq_length")
    windows = [window for window in (saved.get("window_size"), expected["window_size"]) if window]
    return not isinstance(length, int) or any(w[1:] != [0] or w[0] < length - 1 for w in windows)


def _to_compare(saved: Args, expected: Args, family: Family) -> Args:
    skipped = {*_SEEN_IN_SHAPES, *family.unchecked_args}
    if not _window_matters(saved, expected):
        skipped.add("window_size")
    return {name: value for name, value in expected.items() if name not in skipped}


def unrecorded(saved: Args, expected: Args, family: Family) -> list[str]:
    """Settings of the config for which neither an argument nor a tensor vouches."""
    return [
        f"{name} = {value!r}"
        for name, value in _to_compare(saved, expected, family).items()
        if name not in (*saved, *_SEEN_IN_NAMES) and (name not in NEUTRAL or value != NEUTRAL[name])
    ]


def disagreements(saved: Args, expected: Args, family: Family) -> Differences:
    return _differences(saved, _to_compare(saved, expected, family))


def require_buildable(args: Args, origin: Path) -> None:
    normalised = args["moe_router_score_function"] == "softmax" and not args["moe_router_pre_softmax"]
    if args["num_experts"] and args["moe_router_topk"] == 1 and normalised:
        raise ModelError(
            f"The model of {origin} gives each token's single expert a weight of 1, which Megatron refuses to build. "
            "Its --moe-router-pre-softmax would be another model, so keep this one in transformers."
        )
