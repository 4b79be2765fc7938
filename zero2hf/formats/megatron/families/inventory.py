"""Every argument that reaches Megatron's model, by what zero2hf does with it. A test compares it with megatron-core.

Those that a family's table or rules decide are mapped. Those in `NEUTRAL` and `WITHOUT_EQUAL` are refused.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from fnmatch import translate

from zero2hf.formats.megatron.arguments import NEUTRAL, OPAQUE, Args

# No transformers model has anything like these. Each comes with what it does.
WITHOUT_EQUAL = {
    "moe_expert_capacity_factor": "with an expert capacity Megatron drops tokens, in evaluation too",
    "moe_expert_rank_capacity_factor": "with a capacity for each rank Megatron may drop tokens",
    "moe_router_force_biased": "Megatron adds a random bias to the router",
    "enable_mhc_connections": "Megatron keeps several residual streams",
    "heterogeneous_layers_config_path": "a file describes each layer",
    "heterogeneous_layers_config_encoded_json": "it describes each layer",
    "is_hybrid_model": "the model has Mamba layers",
    "yaml_cfg": "a file overrides the arguments",
    "spec": "the layers are built by code that is unknown",
}

_MAPPED = """
    num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups group_query_attention kv_channels
    normalization layernorm_epsilon norm_epsilon apply_layernorm_1p untie_embeddings_and_output_weights
    vocab_size padded_vocab_size make_vocab_size_divisible_by max_position_embeddings position_embedding_type
    use_rotary_position_embeddings rotary_base rope_scaling_factor partial_rotary_factor
    bias_*lu_fusion use_te_activation_func q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim
    rope_type rotary_scaling_factor original_max_position_embeddings beta_fast beta_slow mscale mscale_all_dim
    moe_ffn_hidden_size moe_layer_freq moe_router_topk moe_router_load_balancing_type use_shared_expert_gate
    moe_grouped_gemm moe_use_legacy_grouped_gemm moe_*glu_interleave_size mtp_num_layers mtp_use_repeated_layer
    use_legacy_models transformer_impl params_dtype bf16 fp16
"""
# These count only beside one that is refused, or follow from one that is mapped. The last are Pai-Megatron-Patch's.
_DEPENDENT = """
    activation_func gated_linear_unit num_moe_experts bias_activation_fusion add_position_embedding encoder_num_layers
    dsa_* linear_* mamba_* use_mamba_* gdp_* mhc_* mup_* mrope_* yarn_* relative_attention_* hybrid_*_ratio
    *hybrid_override_pattern hybrid_layer_pattern heterogeneous_block_specs layer_types
    moe_token_drop* moe_pad_expert_input_to_capacity moe_router_quantile_balancing_ema
    experimental_attention_variant_loss_scale_func qk_nope_head_dim qk_rope_head_dim num_shared_experts
    moe moe_topk moe_min_capacity moe_*_capacity_factor expert_interval router_type enable_shared_expert
    shared_moe_ffn_hidden_size add_bias_*_fc attention_head_type use_*_rotary_position_embeddings
"""
# These leave the function alone, but for rounding: training, precision, kernels, memory and parallelism.
_HARMLESS = """
    *_dropout moe_input_jitter_eps *init_method* init_model_with_meta_device *_initialization qk_clip* mtp_*
    calculate_per_token_loss moe_aux_loss_coeff moe_z_loss_coeff moe_router_bias_update_rate moe_enable_routing_replay
    moe_*upcycling* *_sync_func *grad*_func timers *_logging log_* test_mode barrier_with_L1_time
    config_logger_dir deterministic_mode seed openai_gelu onnx_safe

    fp8* fp4* *_fp8* *_bf16* *_dtype fp32_residual_connection attention_softmax_in_fp32 apply_query_key_layer_scaling
    fp16_lm_cross_entropy enable_autocast quant_recipe te_precision_config_file *kitchen* tp_only_amax_red

    attention_backend flash_* *_fusion *_fusion_* fused_* use_fused_* *persist_layer_norm memory_efficient_layer_norm
    *cuda_graph* inference_* use_inference_* batch_invariant_* *te_rng_tracker cache_mla_latents mlp_chunks_for_*
    use_transformer_engine_op_fuser use_grouped_gemm_* moe_single_grouped_* moe_use_grouped_tensor
    moe_router_padding_for_* disable_parameter_transpose_cache clone_scatter_output_in_embedding

    *recompute* *offload* distribute_saved_activations moe_paged_stash* deallocate_pipeline_outputs

    *_parallel* pipeline_* *_pipeline_* *overlap* tp_comm_* *p2p* *wgrad* *_comm_* *gtp_* symmetric_ar_type nccl_*
    *microbatch* variable_seq_lengths max_seqlen_per_dp_cp_rank hetereogenous_dist_checkpoint moe_extended_tp
    moe_*dispatcher* moe_*deepep* moe_hybridep_* moe_ncclep_*
"""


def _any_of(patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns.split())))


_KINDS = {"mapped": _any_of(_MAPPED), "dependent": _any_of(_DEPENDENT), "harmless": _any_of(_HARMLESS)}

# Forks add arguments by the dozen, and only the words in a name tell whether one is about the model.
_OF_A_MODEL = re.compile(
    r"rope|rotary|alibi|position|attention|attn|qkv?|softmax|softcap\w*|sinks?|window|\w*norm|normhead"
    r"|activations?|act|\w*[gr]elu|\w*glu|clamp|router|routing|gate|gating|experts?|moe|mlp|ffn"
    r"|logits?|residual|emb|embed|embeddings?|multiplier|mult|scale|scaling"
)
_OF_A_RUN = re.compile(
    r"loss|lr|wd|decay|grads?|optimizer|muon|logs?|save|load|ckpt|checkpoints?|data|dataset|reset|create|eval|timers?"
    r"|freeze|tune|lora|init|initialize|rl|grpo|rollout|rewards?|advantages?|vllm|sglang|vision|vit|dino|mm|bert|retro"
    r"|retriever|biencoder|ict|async|fsdp|nccl|rerun|straggler|flash|free|no|buffers?|cache|path|dir"
    r"|trace|throughput|stage|fused|local"
)


def kind_of(name: str) -> str | None:
    """One of refused, mapped, dependent and harmless. A family may free one that is refused."""
    if name in NEUTRAL or name in WITHOUT_EQUAL:
        return "refused"
    return next((kind for kind, pattern in _KINDS.items() if pattern.match(name)), None)


def unknown_settings(args: Args) -> Iterator[str]:
    """Arguments that are switched on, that the inventory lacks, and whose names speak of the model."""
    for name, value in args.items():
        if value is True or (value and value not in (1, "none", OPAQUE)):
            words = name.split("_")
            is_of_model = any(map(_OF_A_MODEL.fullmatch, words)) and not any(map(_OF_A_RUN.fullmatch, words))
            if is_of_model and not kind_of(name):
                yield name
