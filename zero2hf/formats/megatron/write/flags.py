"""The command-line arguments with which Megatron-LM builds the model of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

from zero2hf.formats.megatron.arguments import OPAQUE, Args
from zero2hf.formats.megatron.families.family import BUILT_IN
from zero2hf.formats.megatron.families.normalized_args import NEUTRAL, ZERO_CENTRED
from zero2hf.formats.megatron.stages import EVEN
from zero2hf.text import flag_of

_SPELLINGS = {"layernorm_epsilon": "--norm-epsilon", ZERO_CENTRED: "--apply-layernorm-1p"}
_ON_BY_DEFAULT = {"add_bias_linear": "--disable-bias-linear", "bias_gelu_fusion": "--no-bias-gelu-fusion"}
_DERIVED = (
    *("vocab_size", "padded_vocab_size", "params_dtype", "add_position_embedding"),
    "virtual_pipeline_model_parallel_size",
)
_MODEL = {
    *NEUTRAL,
    *EVEN,
    *(name for family in BUILT_IN.values() for name in (*family.config.values(), *family.fixed_args)),
    *("num_query_groups", "group_query_attention", "kv_channels", "untie_embeddings_and_output_weights"),
    *("rotary_base", "bias_gelu_fusion", "moe_layer_freq", "moe_grouped_gemm", "moe_use_legacy_grouped_gemm"),
    *(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")),
    *("expert_tensor_parallel_size", "make_vocab_size_divisible_by", "transformer_impl", "ckpt_format"),
    *("mtp_num_layers", "bf16", "fp16"),
}
_LATENT = {
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type"),
    *("rotary_scaling_factor", "original_max_position_embeddings", "beta_fast", "beta_slow"),
    *("mscale", "mscale_all_dim"),
}
_DEFAULTS = NEUTRAL | {
    "moe_layer_freq": 1,
    "expert_model_parallel_size": 1,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
}


def of_the_model(args: Args) -> Args:
    """Of the hundreds that a trainer saves, those known to describe the model or its layout."""
    wanted = _MODEL | _LATENT if args.get("multi_latent_attention") else _MODEL - _LATENT
    wanted |= {"rope_scaling_factor"} if args.get("use_rope_scaling") else set()
    return {
        name: value
        for name, value in args.items()
        if name in wanted and value != OPAQUE and (args.get("num_experts") or not name.startswith("moe_"))
    }


def flags_of(args: Args) -> Iterator[str]:
    defaults = _DEFAULTS | {"expert_tensor_parallel_size": args["tensor_model_parallel_size"]}
    for name, value in args.items():
        flag = _SPELLINGS.get(name, flag_of(name))
        if name in _ON_BY_DEFAULT:
            yield from [] if value else [_ON_BY_DEFAULT[name]]
        elif name in _DERIVED or value is None or value is False or value == defaults.get(name):
            continue
        elif value is True:
            yield flag
        elif isinstance(value, list):
            listed = ",".join(map(str, value))
            yield from (flag, listed if name == "window_size" else f"[{listed}]")
        else:
            yield from (flag, str(value))
