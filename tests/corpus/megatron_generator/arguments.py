"""The training arguments of a case, and the config that they give."""

from __future__ import annotations

import argparse
import dataclasses
import signal
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.enums import ModelType
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnBackend

from .case import ITERATION, Case


def training_args(case: Case) -> argparse.Namespace:
    """The part of Megatron-LM's `args` that describes the model and its layout."""
    hf = case.model.hf_config()
    gpt = hf.model_type == "gpt2"
    experts = getattr(hf, "num_local_experts", None) or getattr(hf, "num_experts", None)
    ffn = 4 * hf.hidden_size if gpt else hf.intermediate_size
    groups = hf.num_attention_heads if gpt else hf.num_key_value_heads
    rope = getattr(hf, "rope_parameters", None) or {}
    dense = getattr(hf, "mlp_only_layers", None)
    layers = hf.num_hidden_layers
    values = {
        "num_layers": layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": ffn,
        "num_attention_heads": hf.num_attention_heads,
        "group_query_attention": groups != hf.num_attention_heads,
        "num_query_groups": groups if groups != hf.num_attention_heads else 1,
        "kv_channels": getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
        "seq_length": hf.max_position_embeddings,
        "max_position_embeddings": hf.max_position_embeddings,
        "position_embedding_type": "learned_absolute" if gpt else "rope",
        "add_position_embedding": True,
        "use_rotary_position_embeddings": False,
        "rotary_base": int(rope.get("rope_theta", 10000)),
        "rotary_percent": 1.0,
        "rotary_interleaved": False,
        "rotary_seq_len_interpolation_factor": None,
        "use_rope_scaling": rope.get("rope_type") == "llama3",
        "rope_scaling_factor": rope.get("factor", 8.0),
        "normalization": "LayerNorm" if gpt else "RMSNorm",
        "layernorm_epsilon": hf.layer_norm_epsilon if gpt else hf.rms_norm_eps,
        "layernorm_zero_centered_gamma": False,
        "swiglu": not gpt,
        "squared_relu": False,
        "add_bias_linear": gpt,
        "add_qkv_bias": gpt or hf.model_type == "qwen2",
        "qk_layernorm": hf.model_type.startswith("qwen3"),
        "multi_latent_attention": False,
        "apply_query_key_layer_scaling": False,
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "untie_embeddings_and_output_weights": not hf.tie_word_embeddings,
        "vocab_size": hf.vocab_size,
        "padded_vocab_size": case.model.padded_vocab(case.tp),
        "make_vocab_size_divisible_by": case.model.divisible_by,
        "tokenizer_type": "HuggingFaceTokenizer",
        "tokenizer_model": "tokenizer",
        "num_experts": experts,
        "moe_ffn_hidden_size": getattr(hf, "moe_intermediate_size", ffn) if experts else None,
        "moe_layer_freq": [int(i not in dense) for i in range(layers)] if dense else 1,
        "moe_router_topk": getattr(hf, "num_experts_per_tok", 2),
        "moe_router_pre_softmax": not getattr(hf, "norm_topk_prob", True),
        "moe_router_score_function": "softmax",
        "moe_shared_expert_intermediate_size": None,
        "moe_grouped_gemm": False,
        "moe_token_dispatcher_type": "allgather",
        "mtp_num_layers": None,
        "tensor_model_parallel_size": case.tp,
        "pipeline_model_parallel_size": case.pp,
        "virtual_pipeline_model_parallel_size": case.vpp,
        "num_layers_per_virtual_pipeline_stage": case.vpp and layers // (case.pp * case.vpp),
        "decoder_first_pipeline_num_layers": case.first_layers,
        "decoder_last_pipeline_num_layers": case.last_layers,
        "account_for_embedding_in_pipeline_split": False,
        "account_for_loss_in_pipeline_split": False,
        "pipeline_model_parallel_layout": None,
        "expert_model_parallel_size": case.ep,
        "expert_tensor_parallel_size": case.expert_tp,
        "context_parallel_size": 1,
        "data_parallel_size": case.world // (case.tp * case.pp),
        "world_size": case.world,
        "sequence_parallel": False,
        "transformer_impl": "transformer_engine" if case.te_names else "local",
        "use_legacy_models": False,
        "attention_backend": AttnBackend.auto,
        "model_type": ModelType.encoder_or_decoder,
        "exit_signal": signal.SIGTERM,
        "params_dtype": case.model.dtype,
        "bf16": case.model.dtype == torch.bfloat16,
        "fp16": case.model.dtype == torch.float16,
        "fp8": None,
        "ckpt_format": "torch_dist" if case.format == "torch_dist" else "torch",
        "use_dist_ckpt": case.format == "torch_dist",
        "ckpt_fully_parallel_save": True,
        "use_distributed_optimizer": case.optimizer,
        "no_save_optim": None if case.optimizer else True,
        "no_save_rng": None,
        "data_parallel_random_init": False,
        "micro_batch_size": 1,
        "global_batch_size": 8,
        "consumed_train_samples": 8 * ITERATION,
        "consumed_valid_samples": 0,
        "skipped_train_samples": 0,
        "seed": 1234,
        "save": "checkpoint",
        "load": None,
    }
    return argparse.Namespace(**(values | case.extra_args))


def transformer_config(case: Case, dtype: torch.dtype) -> TransformerConfig:
    """Build the config from `args` alone, so that the logits check also checks `args`."""
    args = training_args(case)
    names = {entry.name for entry in dataclasses.fields(TransformerConfig)}
    values = {name: value for name, value in vars(args).items() if name in names}
    return TransformerConfig(
        **values
        | {
            "num_query_groups": args.num_query_groups if args.group_query_attention else None,
            "num_moe_experts": args.num_experts,
            "gated_linear_unit": args.swiglu,
            "activation_func": F.silu if args.swiglu else partial(F.gelu, approximate="tanh"),
            "num_layers_in_first_pipeline_stage": case.first_layers,
            "num_layers_in_last_pipeline_stage": case.last_layers,
            "hetereogenous_dist_checkpoint": case.per_layer_keys,
            "transformer_impl": "local",
            "use_cpu_initialization": True,
            "params_dtype": dtype,
            "pipeline_dtype": dtype,
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
        }
    )
