"""Stands in for Megatron-LM's argument parser, which megatron-core lacks: from flags to `args` to a config.

scripts/megatron_sweep runs the real one, and test_trainer.py holds our flags against its records.
"""

import argparse
import ast
import dataclasses

import torch
import torch.nn.functional as F
from megatron.core.activations import squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

_SWITCHES = (
    *("swiglu", "group-query-attention", "add-qkv-bias", "qk-layernorm", "untie-embeddings-and-output-weights"),
    *("use-rope-scaling", "multi-latent-attention", "moe-router-pre-softmax", "moe-router-enable-expert-bias"),
    *("moe-shared-expert-gate", "bf16", "fp16", "no-load-optim", "no-load-rng"),
    *("moe-grouped-gemm", "moe-use-legacy-grouped-gemm", "squared-relu", "quick-geglu"),
)
_VALUES = {
    int: {
        **dict.fromkeys(("num-layers", "hidden-size", "ffn-hidden-size", "num-attention-heads", "kv-channels")),
        **dict.fromkeys(("max-position-embeddings", "rotary-seq-len-interpolation-factor", "q-lora-rank")),
        **dict.fromkeys(("num-experts", "moe-ffn-hidden-size", "moe-shared-expert-intermediate-size")),
        **dict.fromkeys(("moe-router-num-groups", "moe-router-group-topk", "kv-lora-rank", "qk-head-dim")),
        **dict.fromkeys(("qk-pos-emb-head-dim", "v-head-dim", "expert-tensor-parallel-size", "mtp-num-layers")),
        **dict.fromkeys(("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank")),
        **dict.fromkeys(("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")),
        **{f"{kind}-model-parallel-size": 1 for kind in ("tensor", "pipeline", "expert")},
        **dict.fromkeys(("window-attn-skip-freq", "yarn-original-max-position-embeddings")),
        "num-query-groups": 1,
        "rotary-base": 10000,
        "make-vocab-size-divisible-by": 128,
        "moe-router-topk": 2,
        "padded-vocab-size": None,
    },
    float: {
        "rope-scaling-factor": 8.0,
        "rotary-scaling-factor": 1.0,
        "hidden-dropout": 0.1,
        "attention-dropout": 0.1,
        "mscale": 1.0,
        "rotary-percent": 1.0,
        "glu-linear-offset": 0.0,
        **dict.fromkeys(("activation-func-clamp-value", "yarn-beta-fast", "yarn-beta-slow")),
        "mscale-all-dim": 0.0,
        "moe-router-topk-scaling-factor": None,
    },
    str: {
        **dict.fromkeys(("rope-type", "ckpt-format", "load", "pipeline-model-parallel-layout")),
        "position-embedding-type": "learned_absolute",
        "normalization": "LayerNorm",
        "softmax-type": "vanilla",
        "moe-router-score-function": "softmax",
        "transformer-impl": "transformer_engine",
    },
    ast.literal_eval: {"window-size": None, "moe-layer-freq": 1},
}


def _virtual_stages(args):
    stages = args.pipeline_model_parallel_size * (args.num_virtual_stages_per_pipeline_rank or 1)
    if args.pipeline_model_parallel_layout:
        stages = PipelineParallelLayerLayout.get_num_stages_from_str(args.pipeline_model_parallel_layout)
    elif args.num_layers_per_virtual_pipeline_stage:
        stages = args.num_layers // args.num_layers_per_virtual_pipeline_stage
    return stages // args.pipeline_model_parallel_size if stages > args.pipeline_model_parallel_size else None


def parse(flags, tokens, changes):
    """`tokens` is the size of the tokenizer."""
    parser = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False)
    for name in _SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    for kind, defaults in _VALUES.items():
        for name, default in defaults.items():
            parser.add_argument(f"--{name}", type=kind, default=default)
    parser.add_argument("--norm-epsilon", dest="layernorm_epsilon", type=float, default=1e-5)
    parser.add_argument("--disable-bias-linear", dest="add_bias_linear", action="store_false")
    parser.add_argument("--no-bias-gelu-fusion", dest="bias_gelu_fusion", action="store_false")
    parser.add_argument("--apply-layernorm-1p", dest="layernorm_zero_centered_gamma", action="store_true")
    truncates = "yarn_correction_range_round_to_int"
    parser.add_argument("--no-yarn-correction-range-round-to-int", dest=truncates, action="store_false")
    args, unknown = parser.parse_known_args(flags)
    assert not unknown, unknown
    vars(args).update({"virtual_pipeline_model_parallel_size": _virtual_stages(args), "vocab_size": tokens} | changes)
    args.expert_tensor_parallel_size = args.expert_tensor_parallel_size or args.tensor_model_parallel_size
    step = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
    args.padded_vocab_size = args.padded_vocab_size or -(-tokens // step) * step
    args.add_qkv_bias |= args.add_bias_linear
    return args


def config_of(args):
    kind = MLATransformerConfig if args.multi_latent_attention else TransformerConfig
    names = {field.name for field in dataclasses.fields(kind)}
    activations = {F.silu: args.swiglu, quick_gelu: args.quick_geglu, squared_relu: args.squared_relu, F.gelu: True}
    config = kind(
        **{name: value for name, value in vars(args).items() if name in names}
        | {
            "num_query_groups": args.num_query_groups if args.group_query_attention else None,
            "num_layers_in_first_pipeline_stage": args.decoder_first_pipeline_num_layers,
            "num_layers_in_last_pipeline_stage": args.decoder_last_pipeline_num_layers,
            "num_moe_experts": args.num_experts,
            "gated_linear_unit": args.swiglu or args.quick_geglu,
            "activation_func": next(filter(activations.get, activations)),
            "bias_activation_fusion": args.bias_gelu_fusion and not (args.swiglu or args.quick_geglu),
            "use_cpu_initialization": True,
            "pipeline_dtype": torch.float32,
            "transformer_impl": "local",
            "bf16": False,
            "fp16": False,
        }
    )
    if args.position_embedding_type == "yarn":  # as Megatron-LM 0.19 does
        vars(config).update({name: value for name, value in vars(args).items() if name.startswith("yarn_")})
        for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim"):
            setattr(config, f"yarn_{name}", getattr(args, name))
    return config
