"""The cases of the corpus."""

from __future__ import annotations

from typing import Any

import torch

from .case import Case, Model


def decoder(**overrides: Any) -> dict[str, Any]:
    """Config values in which hidden, query, key/value and MLP widths can be told apart."""
    return {
        "vocab_size": 256,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    } | overrides


LLAMA = Model("llama", 1, decoder(rope_theta=500000.0))
SMALL_LLAMA = Model("llama", 2, decoder(hidden_size=32, intermediate_size=48, num_hidden_layers=2))
QWEN2 = Model("qwen2", 3, decoder(vocab_size=300, tie_word_embeddings=True, rms_norm_eps=1e-6, rope_theta=1e6))
QWEN3 = Model("qwen3", 4, decoder(hidden_size=40, head_dim=8, num_hidden_layers=2, rope_theta=1e6))
MIXTRAL = Model(
    "mixtral",
    5,
    decoder(intermediate_size=40, num_hidden_layers=2, num_local_experts=4, num_experts_per_tok=2),
)
QWEN3_MOE = Model(
    "qwen3_moe",
    6,
    decoder(
        hidden_size=40,
        head_dim=8,
        num_hidden_layers=2,
        moe_intermediate_size=24,
        num_experts=4,
        num_experts_per_tok=2,
        norm_topk_prob=True,
    ),
)
# Heads of size 32, the smallest that vLLM's CPU backend runs.
WIDE = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE_QWEN2 = Model(
    "qwen2",
    8,
    decoder(vocab_size=300, hidden_size=128, intermediate_size=96, tie_word_embeddings=True, **WIDE),
)
WIDE_QWEN3_MOE = Model(
    "qwen3_moe",
    9,
    QWEN3_MOE.config | WIDE | {"hidden_size": 96, "head_dim": 32, "moe_intermediate_size": 64},
)
GPT3 = Model(
    "gpt2",
    7,
    {
        "vocab_size": 256,
        "n_positions": 64,
        "n_embd": 48,
        "n_layer": 2,
        "n_head": 4,
        "activation_function": "gelu_new",
        "bos_token_id": 1,
        "eos_token_id": 1,
    },
    dtype=torch.float16,
)
SAME = "The weights of every llama_* case are the same."
CASES = [
    Case("llama_dist_tp2_pp2", LLAMA, "torch_dist", f"GQA and SwiGLU. {SAME}", tp=2, pp=2),
    Case("llama_torch_tp1_pp1", LLAMA, "torch", SAME),
    Case("llama_torch_tp2_pp1", LLAMA, "torch", SAME, tp=2),
    Case("llama_torch_tp1_pp2", LLAMA, "torch", SAME, pp=2),
    Case("llama_torch_tp2_pp2", LLAMA, "torch", SAME, tp=2, pp=2),
    Case(
        "llama_torch_tp1_pp3_uneven", LLAMA, "torch", f"Stages hold 1, 2 and 1 layers. {SAME}",
        pp=3, first_layers=1, last_layers=1,
    ),
    Case(
        "llama_torch_tp1_pp2_vpp2", LLAMA, "torch",
        f"Keys model0 and model1: stage 0 holds layers 0 and 2, stage 1 holds 1 and 3. {SAME}",
        pp=2, vpp=2,
    ),
    Case(
        "llama_torch_tp2_pp1_te_names", LLAMA, "torch",
        f"Norms under Transformer Engine's names, with non-empty _extra_state values. {SAME}",
        tp=2, te_names=True,
    ),
    Case(
        "llama_dist_tp2_pp2_mcore021", LLAMA, "torch_dist",
        f"No common.pt: args are an object inside a .distcp file. {SAME}",
        tp=2, pp=2, mcore="0.21.0",
    ),
    Case(
        "small_llama_dist_tp2_dp2_optimizer", SMALL_LLAMA, "torch_dist",
        "Holds distributed-optimizer state beside the weights; data-parallel ranks share the writing.",
        tp=2, dp=2, optimizer=True,
    ),
    Case(
        "qwen2_dist_tp2_pp2_tied", QWEN2, "torch_dist",
        "QKV bias; tied embeddings, so no output_layer key; 300 tokens padded to 512 non-zero rows.",
        tp=2, pp=2,
    ),
    Case(
        "qwen2_torch_tp2_pp2_tied", QWEN2, "torch",
        "The last stage holds a copy of the embedding; 300 tokens padded to 512 non-zero rows.",
        tp=2, pp=2,
    ),
    Case(
        "qwen2_torch_tp1_pp1_tied", QWEN2, "torch",
        "No output_layer weight; 300 tokens padded to 384 rows, the first 384 of the TP2 cases.",
    ),
    Case(
        "qwen3_dist_tp2", QWEN3, "torch_dist",
        "Query and key norms; heads times head size differs from the hidden size.", tp=2,
    ),
    Case(
        "mixtral_dist_ep2", MIXTRAL, "torch_dist",
        "Experts stacked on axis 1. The norm before the experts is mlp.linear_fc1.layer_norm_weight.",
        ep=2,
    ),
    Case(
        "mixtral_torch_ep2", MIXTRAL, "torch",
        "In mp_rank_00_001 the second number is the expert rank, not a pipeline stage.", ep=2,
    ),
    Case(
        "qwen3_moe_dist_tp2_ep2", QWEN3_MOE, "torch_dist",
        "Experts split over EP and TP; one key per layer; the norm before the experts is "
        "pre_mlp_layernorm.weight, as with Transformer Engine.",
        tp=2, ep=2, te_names=True, per_layer_keys=True,
    ),
    Case(
        "qwen3_moe_torch_tp2_pp2_ep2", QWEN3_MOE, "torch",
        "Folders are mp_rank_TP_PP_EP; the weights of qwen3_moe_dist_tp2_ep2.", tp=2, pp=2, ep=2,
    ),
    Case(
        "wide_qwen2_dist_tp2_pp2_tied", WIDE_QWEN2, "torch_dist",
        "The weights of the qwen2_* cases of the vLLM corpus.", tp=2, pp=2,
    ),
    Case(
        "wide_qwen3_moe_dist_pp2_ep2", WIDE_QWEN3_MOE, "torch_dist",
        "The weights of the qwen3_moe_* cases of the vLLM corpus.", pp=2, ep=2, te_names=True,
    ),
    Case(
        "llava_torch_tp2_pp1", LLAMA, "torch",
        "LLaVA: CLIP tower, projector and the llama_* weights under language_model.",
        tp=2, llava=True,
    ),
    Case(
        "llava_torch_tp2_pp2_uneven", LLAMA, "torch",
        "The weights of llava_torch_tp2_pp1: tower, projector and 1 layer on stage 0, 3 layers on stage 1.",
        tp=2, pp=2, first_layers=1, llava=True,
    ),
    Case("gpt3_modelscope_tp1", GPT3, "modelscope", "State dict wrapped in a 'module' key."),
    Case("gpt3_modelscope_tp2", GPT3, "modelscope", "Bare state dicts; the weights of gpt3_modelscope_tp1.", tp=2),
]  # fmt: skip
