"""The arguments that an output records, and the command-line flags with which Megatron-LM builds its model."""

from __future__ import annotations

import math
from collections.abc import Iterator

from zero2hf.formats.megatron.arguments import NEUTRAL, OPAQUE, ZERO_CENTRED, Args
from zero2hf.formats.megatron.families.differences import ACCEPTED
from zero2hf.formats.megatron.families.family import BUILT_IN
from zero2hf.formats.megatron.rope import LLAMA3_FACTOR, PLAIN_YARN, YARN, YARN_TRUNCATES, is_before_014
from zero2hf.formats.megatron.stages import EVEN, stage_args
from zero2hf.formats.megatron.write.spec import RankGrid
from zero2hf.tensors import DType
from zero2hf.text import flag_of

_SPELLINGS = {"layernorm_epsilon": "--norm-epsilon", ZERO_CENTRED: "--apply-layernorm-1p"}
_ON_BY_DEFAULT = {
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "bias_swiglu_fusion": "--no-bias-swiglu-fusion",
    YARN_TRUNCATES: "--no-yarn-correction-range-round-to-int",
}
_WITHOUT_FLAGS = (
    *("vocab_size", "params_dtype", "add_position_embedding", "virtual_pipeline_model_parallel_size"),
    *("rope_scaling", "softmax_scale", "geglu", "moe_router_topk_limited_devices", ACCEPTED, *YARN),
)
_MODEL = {
    *NEUTRAL,
    *EVEN,
    *(name for family in BUILT_IN.values() for name in (*family.config.values(), *family.fixed_args)),
    *("num_query_groups", "group_query_attention", "kv_channels", "untie_embeddings_and_output_weights"),
    *("rotary_base", "bias_gelu_fusion", "moe_layer_freq", "moe_grouped_gemm", "moe_use_legacy_grouped_gemm"),
    *(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert")),
    *("expert_tensor_parallel_size", "make_vocab_size_divisible_by", "transformer_impl", "ckpt_format"),
    *("mtp_num_layers", "bf16", "fp16", "hidden_dropout", "attention_dropout", "moe_expert_capacity_factor"),
}
_LATENT = {
    *("q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rope_type"),
    *("rotary_scaling_factor", "mscale", "mscale_all_dim"),
}
_DEFAULTS = NEUTRAL | {"moe_layer_freq": 1, "expert_model_parallel_size": 1, "rope_scaling_factor": LLAMA3_FACTOR}


def layout_args(grid: RankGrid, saved: Args, file_format: str, layer_spec: str) -> Args:
    tp, pp, ep = grid.layout
    stages = stage_args(grid.layers_per_stage, pp, saved.get("mtp_num_layers") or 0)
    context = saved.get("context_parallel_size") or 1
    processes = math.lcm(tp * context, grid.expert_tp * ep)
    derived = {
        "world_size": processes * pp,
        "data_parallel_size": processes // (tp * context),
        "transformer_pipeline_model_parallel_size": pp,
        "encoder_pipeline_model_parallel_size": 0,
        "encoder_tensor_model_parallel_size": 0,
        "use_dist_ckpt": file_format != "torch",
    }
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": grid.expert_tp,
        **{name: value for name, value in stages.items() if value or name in saved},
        **{name: value for name, value in derived.items() if name in saved},
        "add_position_embedding": saved.get("add_position_embedding", True),
        "transformer_impl": "local" if layer_spec == "local" else "transformer_engine",
        "ckpt_format": file_format,
    }


def dtype_args(dtype: DType) -> Args:
    return {"params_dtype": dtype.name, "bf16": dtype.name == "bfloat16", "fp16": dtype.name == "float16"}


def of_the_model(args: Args) -> Args:
    """Of the hundreds that a trainer saves, those known to describe the model or its layout."""
    wanted = _MODEL | _LATENT if args.get("multi_latent_attention") else _MODEL - _LATENT
    wanted |= set(PLAIN_YARN) if args.get("position_embedding_type") == "yarn" else set()
    wanted |= {"rope_scaling_factor"} if args.get("use_rope_scaling") else set()
    if args.get("activation_func_clamp_value") or args.get("glu_linear_offset"):
        wanted |= {"bias_swiglu_fusion"}  # the fused kernel knows neither
    if args.get("moe_router_load_balancing_type") == "sinkhorn":
        wanted |= {"moe_router_load_balancing_type"}
    wanted |= set() if is_before_014(args) else {"padded_vocab_size"}
    return {
        name: value
        for name, value in args.items()
        if name in wanted and value != OPAQUE and (args.get("num_experts") or not name.startswith("moe_"))
    }


def flags_of(args: Args) -> Iterator[str]:
    defaults = _DEFAULTS | {"expert_tensor_parallel_size": args["tensor_model_parallel_size"]}
    # Without this flag, `torch_dist` would get more rows at a larger TP, and load the new ones as zeros.
    if args["ckpt_format"] == "torch":
        defaults["padded_vocab_size"] = args.get("padded_vocab_size")
    for name, value in args.items():
        flag = _SPELLINGS.get(name, flag_of(name))
        if name in _ON_BY_DEFAULT:
            yield from [_ON_BY_DEFAULT[name]] if value is False else []
        elif name in _WITHOUT_FLAGS or value is None or value is False or value == defaults.get(name):
            continue
        elif value is True:
            yield flag
        elif isinstance(value, list):
            listed = ",".join(map(str, value))
            yield from (flag, listed if name == "window_size" else f"[{listed}]")
        else:
            yield from (flag, str(value))
