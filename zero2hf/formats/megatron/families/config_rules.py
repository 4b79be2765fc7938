"""The settings that are more than a rename between `config.json` and Megatron's arguments. Families name them.

`to_args` gets a transformers config, and raises `ValueError` for what Megatron cannot express.
`to_config` may lose what transformers cannot express: its result always goes back through `to_args`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from zero2hf.core.model import Document
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.rope import (
    INTERPOLATION,
    LLAMA3_BANDS,
    YARN,
    YARN_TRUNCATES,
    latent_scaling_args,
    scaling_args,
)

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class Rule(NamedTuple):
    to_args: Callable[[Any], Args]
    to_config: Callable[[Args], Document]
    frees: tuple[str, ...] = ()  # arguments that must otherwise be neutral
    differences: Callable[[Args], Iterator[tuple[str, str]]] = lambda args: iter(())  # an argument, and what differs


def _heads_to_config(args: Args) -> Document:
    return {"num_key_value_heads": args["num_query_groups"], "head_dim": args["kv_channels"]}


def _rope_of(config: Any, may_be_partial: bool = False) -> Document:
    rope = dict(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {})
    rope.setdefault("rope_theta", getattr(config, "rope_theta", None))
    rope.setdefault("partial_rotary_factor", getattr(config, "partial_rotary_factor", None))
    if not may_be_partial and rope["partial_rotary_factor"] not in (None, 1):
        raise ValueError("it has a partial_rotary_factor")
    if rope["rope_theta"] != int(rope["rope_theta"]):
        raise ValueError("its rope_theta is not a whole number")
    return rope


def _rope_to_args(config: Any) -> Args:
    rope = _rope_of(config)
    return {"rotary_base": int(rope["rope_theta"])} | scaling_args(rope)


def _rope_to_config(args: Args) -> Document:
    rope: Document = {"rope_type": "default", "rope_theta": float(args["rotary_base"])}
    if args.get("use_rope_scaling"):
        rope |= {"rope_type": "llama3", "factor": float(args["rope_scaling_factor"]), **LLAMA3_BANDS}
    elif factor := args.get(INTERPOLATION):
        rope |= {"rope_type": "linear", "factor": float(factor)}
    return {"rope_parameters": rope | (args.get("rope_scaling") or {})}


def _partial_rope_to_args(config: Any) -> Args:
    rope = _rope_of(config, may_be_partial=True)
    share = float(rope["partial_rotary_factor"] or 1)
    return {"rotary_base": int(rope["rope_theta"]), "rotary_percent": share} | scaling_args(rope)


def _partial_rope_to_config(args: Args) -> Document:
    share = {"partial_rotary_factor": args.get("rotary_percent", 1.0)}
    return {"rope_parameters": _rope_to_config(args)["rope_parameters"] | share} | share


def _yarn_to_args(config: Any) -> Args:
    rope = _rope_of(config)
    if (rope.get("rope_type") or rope.get("type")) != "yarn":
        return _rope_to_args(config)
    latent = latent_scaling_args(rope | {"truncate": True})  # the same scaling, but for the arguments' names
    args = {"rotary_base": int(rope["rope_theta"])}
    if latent.pop("rope_type") != "yarn":
        return args
    named = {f"yarn_{name}" if name in YARN else name: value for name, value in latent.items()}
    return args | named | {"position_embedding_type": "yarn", YARN_TRUNCATES: rope.get("truncate", True)}


def _yarn_to_config(args: Args) -> Document:
    if args["position_embedding_type"] != "yarn":
        return _rope_to_config(args)
    latent = args | {name: args[f"yarn_{name}"] for name in YARN} | {"rope_type": "yarn"}
    rope = _latent_rope_to_config(latent)["rope_parameters"] | {"truncate": args[YARN_TRUNCATES]}
    if not rope["mscale_all_dim"]:
        del rope["mscale"], rope["mscale_all_dim"]
    return {"rope_parameters": rope}


def _window_to_args(config: Any) -> Args:
    """Megatron counts the tokens before the current one; transformers counts that one too."""
    return {"window_size": [config.sliding_window - 1, 0] if config.sliding_window else None}


def _window_to_config(args: Args) -> Document:
    return {"sliding_window": args["window_size"][0] + 1 if args.get("window_size") else None}


def _window_by_layer_to_args(config: Any) -> Args:
    """A number n means that every n-th layer has no window; a list has a 1 for each layer with one."""
    windowed = [int(kind == "sliding_attention") for kind in config.layer_types]
    if not any(windowed):
        return {}
    period = windowed.index(0) + 1 if 0 in windowed else None
    is_periodic = period is None or windowed == [int(n % period > 0) for n in range(1, len(windowed) + 1)]
    return _window_to_args(config) | {"window_attn_skip_freq": period if is_periodic else windowed}


def _window_by_layer_to_config(args: Args) -> Document:
    pattern, numbers = args.get("window_attn_skip_freq"), range(1, args["num_layers"] + 1)
    if not isinstance(pattern, list):
        pattern = [args.get("window_size") and (pattern is None or number % pattern) for number in numbers]
    kinds = ["sliding_attention" if has_window else "full_attention" for has_window in pattern]
    return (_window_to_config(args) if args.get("window_size") else {}) | {"layer_types": kinds}


def _clamp_to_args(config: Any) -> Args:
    return {"activation_func_clamp_value": getattr(config, "swiglu_limit", 7.0)}  # older releases know only 7


def _clamp_to_config(args: Args) -> Document:
    return {"swiglu_limit": float(args["activation_func_clamp_value"])}


def _gpt2_mlp_to_args(config: Any) -> Args:
    """Megatron's fused GELU is the tanh approximation, and its unfused one is exact."""
    if config.activation_function not in ("gelu", *_TANH_GELU):
        raise ValueError(f"its activation is {config.activation_function}")
    return {
        "ffn_hidden_size": config.n_inner or 4 * config.n_embd,
        "bias_gelu_fusion": config.activation_function in _TANH_GELU,
    }


def _gpt2_mlp_to_config(args: Args) -> Document:
    activation = "gelu_new" if args.get("bias_gelu_fusion", True) else "gelu"
    return {"n_inner": args["ffn_hidden_size"], "activation_function": activation}


def _qwen_experts_to_args(config: Any) -> Args:
    dense, step = config.mlp_only_layers or (), config.decoder_sparse_step
    sparse = [int(layer not in dense and (layer + 1) % step == 0) for layer in range(config.num_hidden_layers)]
    return {"moe_layer_freq": 1 if all(sparse) else sparse, "moe_router_pre_softmax": not config.norm_topk_prob}


def _dense_layers(args: Args) -> list[int]:
    pattern = args.get("moe_layer_freq", 1)
    return [] if pattern == 1 else [layer for layer, sparse in enumerate(pattern) if not sparse]


def _qwen_experts_to_config(args: Args) -> Document:
    return {"mlp_only_layers": _dense_layers(args), "norm_topk_prob": not args["moe_router_pre_softmax"]}


def _latent_rope_to_args(config: Any) -> Args:
    rope = _rope_of(config)
    return {"rotary_base": int(rope["rope_theta"])} | latent_scaling_args(rope)


def _latent_rope_to_config(args: Args) -> Document:
    rope: Document = {"rope_type": "default", "rope_theta": float(args["rotary_base"])}
    if args["rope_type"] == "yarn":
        rope |= {key: float(args[key]) for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")}
        rope |= {"rope_type": "yarn", "factor": float(args["rotary_scaling_factor"])}
        rope["original_max_position_embeddings"] = args["original_max_position_embeddings"]
    return {"rope_parameters": rope, "num_key_value_heads": args["num_attention_heads"]}


def _shared_experts_to_args(config: Any, is_limited: bool) -> Args:
    """What DeepSeek's models have in common: dense layers first, shared experts, and routing by groups."""
    sparse = [int(layer >= config.first_k_dense_replace) for layer in range(config.num_hidden_layers)]
    is_limited = is_limited and config.topk_group != config.n_group
    return {
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size,
        "moe_router_num_groups": config.n_group if is_limited else None,
        "moe_router_group_topk": config.topk_group if is_limited else None,
    }


def _shared_experts_to_config(args: Args) -> Document:
    return {
        "first_k_dense_replace": len(_dense_layers(args)),
        "n_shared_experts": (args["moe_shared_expert_intermediate_size"] or 0) // args["moe_ffn_hidden_size"],
        "n_group": args.get("moe_router_num_groups") or 1,
        "topk_group": args.get("moe_router_group_topk") or 1,
    }


def _deepseek_v2_experts_to_args(config: Any) -> Args:
    return _shared_experts_to_args(config, is_limited=config.topk_method != "greedy")


def _deepseek_v2_experts_to_config(args: Args) -> Document:
    method = "group_limited_greedy" if args.get("moe_router_group_topk") else "greedy"
    return _shared_experts_to_config(args) | {"topk_method": method}


def _deepseek_experts_to_args(config: Any) -> Args:
    if bool(config.norm_topk_prob) != (config.num_experts_per_tok > 1):
        raise ValueError("Megatron normalises sigmoid scores exactly when a token has several experts")
    return _shared_experts_to_args(config, is_limited=True)


def _deepseek_experts_to_config(args: Args) -> Document:
    return {
        **_shared_experts_to_config(args),
        "norm_topk_prob": args["moe_router_topk"] > 1,
        # transformers takes these for granted, but without them vLLM builds another router.
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }


def _group_ranking(theirs: int, args: Args) -> Iterator[tuple[str, str]]:
    if (groups := args["moe_router_group_topk"]) and (best := args["moe_router_topk"] // groups) != theirs:
        yield (
            "moe_router_group_topk",
            f"transformers ranks a group by its {theirs} best, and Megatron by {best} experts",
        )


_ROPE_SCALING = ("use_rope_scaling", INTERPOLATION, "rope_scaling")
_SHARED_EXPERTS = ("moe_shared_expert_intermediate_size", "moe_router_num_groups", "moe_router_group_topk")
RULES = {
    "heads": Rule(lambda config: {}, _heads_to_config),  # every config is asked for its heads
    "rope": Rule(_rope_to_args, _rope_to_config, _ROPE_SCALING),
    "window": Rule(_window_to_args, _window_to_config, ("window_size",)),
    "gpt2_mlp": Rule(_gpt2_mlp_to_args, _gpt2_mlp_to_config),
    "qwen_experts": Rule(_qwen_experts_to_args, _qwen_experts_to_config, ("moe_router_pre_softmax",)),
    "latent_rope": Rule(_latent_rope_to_args, _latent_rope_to_config),
    "deepseek_experts": Rule(
        _deepseek_experts_to_args, _deepseek_experts_to_config, _SHARED_EXPERTS, partial(_group_ranking, 2)
    ),
    "deepseek_v2_experts": Rule(
        _deepseek_v2_experts_to_args, _deepseek_v2_experts_to_config, _SHARED_EXPERTS, partial(_group_ranking, 1)
    ),
    "partial_rope": Rule(_partial_rope_to_args, _partial_rope_to_config, (*_ROPE_SCALING, "rotary_percent")),
    "yarn": Rule(_yarn_to_args, _yarn_to_config, (*_ROPE_SCALING, "position_embedding_type")),
    "window_by_layer": Rule(
        _window_by_layer_to_args, _window_by_layer_to_config, ("window_size", "window_attn_skip_freq")
    ),
    "clamp": Rule(_clamp_to_args, _clamp_to_config, ("activation_func_clamp_value",)),
}
