"""The RoPE that a trainer computed, which is not always the one that its arguments name."""

from __future__ import annotations

import math
from typing import Any

_Args = dict[str, Any]

# What Megatron-LM builds whatever its arguments say: it has no flags for these, or saves and ignores them.
LLAMA3_FACTOR = 8.0
LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN: _Args = {"original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
INTERPOLATION = "rotary_seq_len_interpolation_factor"
YARN_TRUNCATES = "yarn_correction_range_round_to_int"
# YaRN without latent attention, for which Megatron-LM has flags from 0.19 on.
PLAIN_YARN: _Args = {
    **{f"yarn_{name}": value for name, value in YARN.items()},
    "rotary_scaling_factor": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 0.0,
    YARN_TRUNCATES: True,
}
_NOT_OF_SCALING = ("type", "rope_theta", "partial_rotary_factor")
PLAIN_LATENT_ROPE: _Args = {"rope_type": "rope", "mscale_all_dim": 0.0}
ROPE_ARGS = (
    *("use_rope_scaling", "rope_scaling_factor", INTERPOLATION, "rope_scaling"),
    *("rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim", *YARN),
)


def scaling_args(scaling: dict[str, Any]) -> _Args:
    """The arguments for a RoPE scaling of transformers. One that has none stays as it is, under `rope_scaling`."""
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind == "llama3" and all(scaling.get(key) == value for key, value in LLAMA3_BANDS.items()):
        return {"use_rope_scaling": True, "rope_scaling_factor": scaling["factor"]}
    if kind == "linear" and scaling["factor"] == int(scaling["factor"]):
        return {INTERPOLATION: int(scaling["factor"]) if scaling["factor"] != 1 else None}
    others = {key: value for key, value in scaling.items() if value is not None and key not in _NOT_OF_SCALING}
    return {} if kind == "default" else {"rope_scaling": others | {"rope_type": kind}}


def latent_scaling_args(scaling: dict[str, Any]) -> _Args:
    """The same under latent attention."""
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind == "default" or (kind == "yarn" and scaling["factor"] == 1 and not scaling.get("attention_factor")):
        return dict(PLAIN_LATENT_ROPE)
    if kind != "yarn" or scaling.get("attention_factor") or not scaling.get("truncate", True):
        raise ValueError(f"Megatron has no arguments for its RoPE scaling, {scaling}")
    all_dim = scaling.get("mscale_all_dim") or 0.0
    if all_dim and not scaling.get("mscale"):
        raise ValueError("it has mscale_all_dim without mscale")
    return {
        "rope_type": "yarn",
        "rotary_scaling_factor": scaling["factor"],
        "original_max_position_embeddings": scaling["original_max_position_embeddings"],
        "beta_fast": scaling.get("beta_fast") or 32,
        "beta_slow": scaling.get("beta_slow") or 1,
        "mscale": scaling["mscale"] if all_dim else 1.0,  # transformers heeds it only beside mscale_all_dim
        "mscale_all_dim": all_dim,
    }


def is_from_parser(args: _Args) -> bool:
    """Whether Megatron-LM's parser made them. Those of Megatron-Bridge, and our own, say what the model is."""
    return "seq_length" in args and "trainer" not in args


def is_before_014(args: _Args) -> bool:
    return is_from_parser(args) and "cache_mla_latents" not in args


def ignored_settings(args: _Args) -> _Args:
    """Of the settings that Megatron-LM saved and did not pass to the model, the values that it used."""
    if not is_from_parser(args) or "rope_scaling" in args or args.get("multi_latent_attention"):
        return {}  # ms-swift passes them on
    used: _Args = {}
    if args.get("use_rope_scaling") and args.get("rope_scaling_factor", LLAMA3_FACTOR) != LLAMA3_FACTOR:
        used["rope_scaling_factor"] = LLAMA3_FACTOR
    interpolates = "yarn_beta_fast" in args or "patch_tokenizer_type" in args  # from 0.19 on, and in some of Pai's
    if args.get(INTERPOLATION) not in (None, 1) and not interpolates:
        used[INTERPOLATION] = None
    return used


def normalize_rope(args: _Args) -> None:
    args |= ignored_settings(args)
    if args.get(INTERPOLATION) == 1:
        args[INTERPOLATION] = None
    if args.get("use_rope_scaling"):
        args.setdefault("rope_scaling_factor", LLAMA3_FACTOR)
    if args.get("position_embedding_type") == "yarn":
        args |= {name: value for name, value in PLAIN_YARN.items() if args.get(name) is None}
    if args.get("partial_rotary_factor"):
        args["rotary_percent"] = args["partial_rotary_factor"]
    scaling = args.get("rope_scaling")
    if scaling and isinstance(scaling, dict):  # ms-swift replaces Megatron's frequencies by these
        args |= {"use_rope_scaling": False, "rope_scaling": None} | scaling_args(scaling)
    elif not scaling and "num_layers" in args:
        args["rope_scaling"] = None


def _yarn_before_014(args: _Args) -> _Args:
    """Those releases scale the softmax by `mscale`, as later ones do by `mscale_all_dim`."""
    mscale, all_dim = args.get("mscale", 0.707), args.get("mscale_all_dim", 0.707)
    slope = 0.1 * math.log(max(1, args.get("rotary_scaling_factor", 1)))
    # The sines and cosines must keep their amplitude, which is the ratio of the two scales.
    same_ratio = ((1 + slope * mscale) ** 2 / (1 + slope * all_dim) - 1) / slope if slope else mscale
    return {
        "original_max_position_embeddings": args["max_position_embeddings"],
        "mscale": mscale if mscale == all_dim else same_ratio,
        "mscale_all_dim": mscale,
    }


def normalize_latent_rope(args: _Args) -> None:
    """Latent attention has a RoPE of its own, which the usual arguments do not reach."""
    scaling = args.get("rope_scaling")
    args |= {"use_rope_scaling": False, INTERPOLATION: None, "rope_scaling": None}
    if args.get("position_embedding_type") == "none":
        args["position_embedding_type"] = "rope"
    if scaling and isinstance(scaling, dict):
        args |= latent_scaling_args(scaling)
        return
    args["rope_type"] = args.get("rope_type") or "yarn"
    args |= {name: value for name, value in YARN.items() if not args.get(name)}
    if is_before_014(args):
        args |= _yarn_before_014(args)
    if args.get("rotary_scaling_factor", 1) == 1:
        args |= PLAIN_LATENT_ROPE
