"""The settings that are more than a rename between `config.json` and Megatron's arguments. Families name them.

`to_args` gets a transformers config, and raises `ValueError` for what Megatron cannot express.
`to_config` may lose what transformers cannot express: its result always goes back through `to_args`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from zero2hf.core.model import Document
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.rope import INTERPOLATION, LLAMA3_BANDS, latent_scaling_args, scaling_args

_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


class Rule(NamedTuple):
    to_args: Callable[[Any], Args]
    to_config: Callable[[Args], Document]
    frees: tuple[str, ...] = ()  # arguments that must otherwise be neutral
    differences: Callable[[Args], Iterator[tuple[str, str]]] = lambda args: iter(())  # an argument, and what differs


def _heads_to_config(args: Args) -> Document:
    return {"num_key_value_heads": args["num_query_groups"], "head_dim": args["kv_channels"]}


def _rope_of(config: Any) -> Document:
    rope = dict(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {})
    rope.setdefault("rope_theta", getattr(config, "rope_theta", None))
    if rope.get("partial_rotary_factor", getattr(config, "partial_rotary_factor", None)) not in (None, 1):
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


def _window_to_args(config: Any) -> Args:
    """Megatron counts the tokens before the current one; transformers counts that one too."""
    return {"window_size": [config.sliding_window - 1, 0] if config.sliding_window else None}


def _window_to_config(args: Args) -> Document:
    return {"sliding_window": args["window_size"][0] + 1 if args.get("window_size") else None}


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


def _deepseek_experts_to_args(config: Any) -> Args:
    topk, limited = config.num_experts_per_tok, config.topk_group != config.n_group
    if bool(config.norm_topk_prob) != (topk > 1):
        raise ValueError("Megatron normalises sigmoid scores exactly when a token has several experts")
    sparse = [int(layer >= config.first_k_dense_replace) for layer in range(config.num_hidden_layers)]
    return {
        "moe_layer_freq": 1 if all(sparse) else sparse,
        "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size,
        "moe_router_num_groups": config.n_group if limited else None,
        "moe_router_group_topk": config.topk_group if limited else None,
    }


def _deepseek_experts_to_config(args: Args) -> Document:
    return {
        "first_k_dense_replace": len(_dense_layers(args)),
        "n_shared_experts": (args["moe_shared_expert_intermediate_size"] or 0) // args["moe_ffn_hidden_size"],
        "n_group": args.get("moe_router_num_groups") or 1,
        "topk_group": args.get("moe_router_group_topk") or 1,
        "norm_topk_prob": args["moe_router_topk"] > 1,
        # transformers takes these for granted, but without them vLLM builds another router.
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
    }


def _deepseek_experts_differences(args: Args) -> Iterator[tuple[str, str]]:
    if (groups := args["moe_router_group_topk"]) and (best := args["moe_router_topk"] // groups) != 2:
        yield "moe_router_group_topk", f"transformers ranks a group by its 2 best experts, and Megatron by {best}"


RULES = {
    "heads": Rule(lambda config: {}, _heads_to_config),  # every config is asked for its heads
    "rope": Rule(_rope_to_args, _rope_to_config, ("use_rope_scaling", INTERPOLATION, "rope_scaling")),
    "window": Rule(_window_to_args, _window_to_config, ("window_size",)),
    "gpt2_mlp": Rule(_gpt2_mlp_to_args, _gpt2_mlp_to_config),
    "qwen_experts": Rule(_qwen_experts_to_args, _qwen_experts_to_config, ("moe_router_pre_softmax",)),
    "latent_rope": Rule(_latent_rope_to_args, _latent_rope_to_config),
    "deepseek_experts": Rule(
        _deepseek_experts_to_args,
        _deepseek_experts_to_config,
        ("moe_shared_expert_intermediate_size", "moe_router_num_groups", "moe_router_group_topk"),
        _deepseek_experts_differences,
    ),
}
