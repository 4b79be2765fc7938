"""The families that come with zero2hf, in the form that a `--family` file has. docs/megatron.md explains it."""

from __future__ import annotations

from typing import Any


def _layer(rows: dict[str, str], theirs: str = "model.layers.{layer}.") -> dict[str, list[str]]:
    """Rows for the modules of a layer, whose weights and biases keep those last names."""
    return {
        f"decoder.layers.{{layer}}.{ours}.{{kind}}": [f"{theirs}{name}.{{kind}}" for name in names.split()]
        for ours, names in rows.items()
    }


def _mlp(ours: str, theirs: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> Any:
    return _layer({f"{ours}.linear_fc1": f"{theirs}.{gate} {theirs}.{up}", f"{ours}.linear_fc2": f"{theirs}.{down}"})


_EXPERT = "mlp.experts.local_experts.{expert}"
_EXPERTS = _layer({"mlp.router": "mlp.gate"}) | _mlp(_EXPERT, "mlp.experts.{expert}")
_DECODER = {
    "embedding.word_embeddings.weight": ["model.embed_tokens.weight"],
    "decoder.final_layernorm.{kind}": ["model.norm.{kind}"],
    "output_layer.weight": ["lm_head.weight"],
    **_layer(
        {
            "input_layernorm": "input_layernorm",
            "self_attention.linear_qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
            "self_attention.linear_proj": "self_attn.o_proj",
            "pre_mlp_layernorm": "post_attention_layernorm",
        }
    ),
    **_mlp("mlp", "mlp"),
}
_QWEN_EXPERTS = {
    "num_experts": "num_experts",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "num_experts_per_tok": "moe_router_topk",
}
_QK_NORMS = _layer({"self_attention.q_layernorm": "self_attn.q_norm", "self_attention.k_layernorm": "self_attn.k_norm"})
_LATENT_ATTENTION = _layer(
    {
        "self_attention.linear_q_proj": "self_attn.q_proj",
        "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
        "self_attention.q_layernorm": "self_attn.q_a_layernorm",
        "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
        "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
        "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
        "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    }
)
_LATENT_SIZES = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_nope_head_dim": "qk_head_dim",
    "qk_rope_head_dim": "qk_pos_emb_head_dim",
    "v_head_dim": "v_head_dim",
}
_LATENT_ARGS = {"multi_latent_attention": True, "qk_layernorm": True}
_DEEPSEEK_EXPERTS = _EXPERTS | _mlp("mlp.shared_experts", "mlp.shared_experts")
_DEEPSEEK_ROUTING = {
    "n_routed_experts": "num_experts",
    "moe_intermediate_size": "moe_ffn_hidden_size",
    "num_experts_per_tok": "moe_router_topk",
    "routed_scaling_factor": "moe_router_topk_scaling_factor",
}
_ROUTING_BIAS = {
    "decoder.layers.{layer}.mlp.router.expert_bias": ["model.layers.{layer}.mlp.gate.e_score_correction_bias"]
}
_SIGMOID_ROUTING = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_GPT_OSS_LAYER = {
    "self_attention.core_attention.softmax_offset": "self_attn.sinks",
    f"{_EXPERT}.linear_fc1.weight": "mlp.experts.{expert}.gate_up_proj",
    f"{_EXPERT}.linear_fc1.bias": "mlp.experts.{expert}.gate_up_proj_bias",
    f"{_EXPERT}.linear_fc2.weight": "mlp.experts.{expert}.down_proj",
    f"{_EXPERT}.linear_fc2.bias": "mlp.experts.{expert}.down_proj_bias",
}

# What the families below extend. It is no model by itself.
DECODER: dict[str, Any] = {
    "tensors": _DECODER,
    "config": {
        "num_hidden_layers": "num_layers",
        "hidden_size": "hidden_size",
        "intermediate_size": "ffn_hidden_size",
        "num_attention_heads": "num_attention_heads",
        "max_position_embeddings": "max_position_embeddings",
        "rms_norm_eps": "layernorm_epsilon",
    },
    "fixed_config": {"hidden_act": "silu"},
    "fixed_args": {"position_embedding_type": "rope", "normalization": "RMSNorm", "swiglu": True},
    "rules": ["heads", "rope"],
}

FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {
        "architecture": "GPT2LMHeadModel",
        "tensors": {
            "embedding.word_embeddings.weight": ["transformer.wte.weight"],
            "embedding.position_embeddings.weight": ["transformer.wpe.weight"],
            "decoder.final_layernorm.{kind}": ["transformer.ln_f.{kind}"],
            "output_layer.weight": ["lm_head.weight"],
            **_layer(
                {
                    "input_layernorm": "ln_1",
                    "self_attention.linear_qkv": "attn.c_attn",
                    "self_attention.linear_proj": "attn.c_proj",
                    "pre_mlp_layernorm": "ln_2",
                    "mlp.linear_fc1": "mlp.c_fc",
                    "mlp.linear_fc2": "mlp.c_proj",
                },
                "transformer.h.{layer}.",
            ),
        },
        "transposed": True,
        "config": {
            "n_layer": "num_layers",
            "n_embd": "hidden_size",
            "n_head": "num_attention_heads",
            "n_positions": "max_position_embeddings",
            "layer_norm_epsilon": "layernorm_epsilon",
        },
        "fixed_config": {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
        "fixed_args": {
            "position_embedding_type": "learned_absolute",
            "normalization": "LayerNorm",
            "add_bias_linear": True,
        },
        "rules": ["gpt2_mlp"],
    },
    "llama": {
        "extends": "decoder",
        "architecture": "LlamaForCausalLM",
        "config": {"attention_bias": "add_bias_linear", "mlp_bias": "add_bias_linear"},
    },
    "mistral": {"extends": "decoder", "architecture": "MistralForCausalLM", "rules": ["heads", "rope", "window"]},
    "qwen2": {
        "extends": "decoder",
        "architecture": "Qwen2ForCausalLM",
        "fixed_config": {"use_sliding_window": False},
        "fixed_args": {"add_qkv_bias": True},
    },
    "qwen3": {
        "extends": "decoder",
        "architecture": "Qwen3ForCausalLM",
        "tensors": _QK_NORMS,
        "fixed_config": {"use_sliding_window": False, "attention_bias": False},
        "fixed_args": {"qk_layernorm": True},
    },
    "mixtral": {
        "extends": "mistral",
        "architecture": "MixtralForCausalLM",
        "tensors": _layer({"mlp.router": "block_sparse_moe.gate"})
        | _mlp(_EXPERT, "block_sparse_moe.experts.{expert}", "w1", "w3", "w2"),
        "config": {
            "num_local_experts": "num_experts",
            "intermediate_size": "moe_ffn_hidden_size",
            "num_experts_per_tok": "moe_router_topk",
        },
    },
    "qwen2_moe": {
        "extends": "decoder",
        "architecture": "Qwen2MoeForCausalLM",
        "tensors": {
            **_EXPERTS,
            **_mlp("mlp.shared_experts", "mlp.shared_expert"),
            "decoder.layers.{layer}.mlp.shared_experts.gate_weight": [
                "model.layers.{layer}.mlp.shared_expert_gate.weight"
            ],
        },
        "config": {
            **_QWEN_EXPERTS,
            "qkv_bias": "add_qkv_bias",
            "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
        },
        "fixed_config": {"use_sliding_window": False},
        "fixed_args": {"moe_shared_expert_gate": True},
        "rules": ["heads", "rope", "qwen_experts"],
    },
    "qwen3_moe": {
        "extends": "qwen3",
        "architecture": "Qwen3MoeForCausalLM",
        "tensors": _EXPERTS,
        "config": _QWEN_EXPERTS,
        "rules": ["heads", "rope", "qwen_experts"],
    },
    "deepseek_v2": {
        "extends": "decoder",
        "architecture": "DeepseekV2ForCausalLM",
        "tensors": _LATENT_ATTENTION | _DEEPSEEK_EXPERTS,
        "config": _LATENT_SIZES | _DEEPSEEK_ROUTING,
        "fixed_config": {"attention_bias": False, "mlp_bias": False, "norm_topk_prob": False},
        "fixed_args": _LATENT_ARGS | {"moe_router_pre_softmax": True},
        "required_args": ["multi_latent_attention"],
        "rules": ["latent_rope", "deepseek_v2_experts"],
    },
    "deepseek_v3": {
        "extends": "decoder",
        "architecture": "DeepseekV3ForCausalLM",
        "tensors": _LATENT_ATTENTION | _DEEPSEEK_EXPERTS | _ROUTING_BIAS,
        "config": _LATENT_SIZES | _DEEPSEEK_ROUTING,
        "fixed_config": {"rope_interleave": True, "attention_bias": False},
        "fixed_args": _LATENT_ARGS | _SIGMOID_ROUTING,
        "required_args": ["moe_router_enable_expert_bias"],
        "rules": ["latent_rope", "deepseek_experts"],
    },
    "glm4_moe": {
        "extends": "decoder",
        "architecture": "Glm4MoeForCausalLM",
        "tensors": _QK_NORMS | _DEEPSEEK_EXPERTS | _ROUTING_BIAS,
        "config": _DEEPSEEK_ROUTING | {"attention_bias": "add_qkv_bias", "use_qk_norm": "qk_layernorm"},
        "fixed_args": _SIGMOID_ROUTING,
        "required_args": ["moe_router_enable_expert_bias"],
        "rules": ["heads", "partial_rope", "deepseek_experts"],
    },
    "gpt_oss": {
        "extends": "decoder",
        "architecture": "GptOssForCausalLM",
        "tensors": _layer({"mlp.router": "mlp.router"})
        | {
            f"decoder.layers.{{layer}}.{ours}": [f"model.layers.{{layer}}.{theirs}"]
            for ours, theirs in _GPT_OSS_LAYER.items()
        },
        "stacked_experts": True,
        "config": {
            "num_local_experts": "num_experts",
            "intermediate_size": "moe_ffn_hidden_size",
            "num_experts_per_tok": "moe_router_topk",
        },
        "fixed_config": {"attention_bias": True, "swiglu_alpha": 1.702},
        "fixed_args": {
            "swiglu": False,
            "quick_geglu": True,
            "glu_linear_offset": 1.0,
            "add_bias_linear": True,
            "softmax_type": "learnable",
        },
        "required_args": ["quick_geglu"],
        "rules": ["heads", "yarn", "window_by_layer", "clamp"],
    },
    "nemotron": {
        "extends": "decoder",
        "architecture": "NemotronForCausalLM",
        "tensors": _layer({"mlp.linear_fc1": "mlp.up_proj"}),
        "config": {
            "rms_norm_eps": None,
            "norm_eps": "layernorm_epsilon",
            "attention_bias": "add_bias_linear",
            "mlp_bias": "add_bias_linear",
        },
        "fixed_config": {"hidden_act": "relu2"},
        "fixed_args": {
            "normalization": "LayerNorm",
            "layernorm_zero_centered_gamma": True,
            "swiglu": False,
            "squared_relu": True,
            "bias_gelu_fusion": False,
        },
        "required_args": ["squared_relu"],
        "rules": ["heads", "partial_rope"],
    },
}
