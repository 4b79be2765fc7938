"""The flag sets that Megatron-LM trains with, and the models that it is given."""

TOKENS = 100
COMMON = "--seq-length 192 --transformer-impl local --save-interval 10"
_SIZES = (
    "--num-layers 2 --hidden-size 16 --ffn-hidden-size 24 --num-attention-heads 2 --max-position-embeddings 16384 "
    f"--init-method-std 0.3 --bf16 --tokenizer-type NullTokenizer --vocab-size {TOKENS - 1}"
)
_GPT2 = f"{_SIZES} --max-position-embeddings 192"
_TIED = f"{_SIZES} --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope"
_LLAMA = f"{_TIED} --untie-embeddings-and-output-weights"
_LLAMA3 = f"{_LLAMA} --rotary-base 500000 --use-rope-scaling"
_MIXTRAL = f"{_LLAMA} --num-experts 4 --moe-ffn-hidden-size 8"
_QWEN_MOE = f"{_MIXTRAL} --qk-layernorm"
_SHARED = "--moe-shared-expert-intermediate-size 16 --moe-router-topk-scaling-factor 2.5 --moe-layer-freq [0,1]"
_SIGMOID = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
_MLA = "--multi-latent-attention --kv-lora-rank 12 --qk-head-dim 4 --qk-pos-emb-head-dim 16 --v-head-dim 8"
_LATENT = f"{_QWEN_MOE} {_MLA} {_SHARED} {_SIGMOID}"
_V2 = f"{_QWEN_MOE} {_MLA} {_SHARED} --norm-epsilon 1e-6 --moe-router-pre-softmax"
_GLM = f"{_QWEN_MOE} {_SHARED} {_SIGMOID} --add-qkv-bias --rotary-percent 0.5"
_GPT_OSS = (
    f"{_MIXTRAL.replace('--swiglu --disable-bias-linear', '--quick-geglu')} --glu-linear-offset 1 "
    "--activation-func-clamp-value 1.5 --softmax-type learnable --window-size 7,0 --window-attn-skip-freq 2"
)
_DEEPSEEK = f"{_LATENT} --norm-epsilon 1e-6 --q-lora-rank 8"
_YARN = f"{_DEEPSEEK} --rotary-scaling-factor 4"
_GROUPS = "--num-experts 8 --moe-router-num-groups 4 --moe-router-group-topk 2"

TO_HF = {
    "gpt2": _GPT2,
    "gpt2_exact_gelu": f"{_GPT2} --no-bias-gelu-fusion",
    "gpt2_openai_gelu": f"{_GPT2} --openai-gelu --no-bias-gelu-fusion",
    "gpt2_untied": f"{_GPT2} --untie-embeddings-and-output-weights",
    "gpt2_layer_scaling": f"{_GPT2} --apply-query-key-layer-scaling",
    "gpt2_post_norm_residual": f"{_GPT2} --apply-residual-connection-post-layernorm",
    "gpt2_squared_relu": f"{_GPT2} --squared-relu --no-bias-gelu-fusion",
    "gpt2_rope": f"{_GPT2} --position-embedding-type rope",
    "llama": _LLAMA,
    "llama_tied": _TIED,
    "llama_per_rank": f"{_LLAMA} --ckpt-format torch",
    "llama_tp2_pp2": f"{_LLAMA} --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2",
    "llama_groups": f"{_LLAMA} --group-query-attention --num-query-groups 1",
    "llama_groups_unused": f"{_LLAMA} --num-query-groups 1",
    "llama_wide_heads": f"{_LLAMA} --kv-channels 12",
    "llama_biased": _LLAMA.replace("--disable-bias-linear", ""),
    "llama_old_rope_flag": _LLAMA.replace("--position-embedding-type rope", "--use-rotary-position-embeddings"),
    "llama_epsilon": f"{_LLAMA} --attention-softmax-in-fp32 --norm-epsilon 0.01",
    "llama_padded": f"{_LLAMA} --padded-vocab-size 112",
    "llama3": _LLAMA3,
    "llama3_factor_ignored": f"{_LLAMA3} --rope-scaling-factor 32",
    "llama_factor_unused": f"{_LLAMA} --rope-scaling-factor 32",
    "llama_interpolation_ignored": f"{_LLAMA} --rotary-seq-len-interpolation-factor 4",
    "llama_yarn_flags_unused": f"{_LLAMA} --rotary-scaling-factor 4 --mscale 0.7 --mscale-all-dim 1",
    "llama_partial_rope": f"{_LLAMA} --rotary-percent 0.5",
    "llama_interleaved_rope": f"{_LLAMA} --rotary-interleaved",
    "llama_layers_without_rope": f"{_LLAMA} --no-rope-freq 2",
    "llama_no_positions": f"{_LLAMA} --position-embedding-type none",
    "llama_layer_norm": f"{_LLAMA} --normalization LayerNorm",
    "llama_l2_norm": f"{_LLAMA} --qk-l2-norm",
    "llama_output_gate": f"{_LLAMA} --attention-output-gate",
    "llama_softmax_off_by_one": f"{_LLAMA} --softmax-type off-by-one",
    "llama_clamped": f"{_LLAMA} --activation-func-clamp-value 0.5 --no-bias-swiglu-fusion",
    "llama_glu_offset": f"{_LLAMA} --glu-linear-offset 1 --no-bias-swiglu-fusion",
    "llama_geglu": _LLAMA.replace("--swiglu", "--quick-geglu"),
    "mistral": f"{_LLAMA} --window-size 7,0",
    "mistral_some_windows": f"{_LLAMA} --window-size 7,0 --window-attn-skip-freq 2",
    "qwen2": f"{_LLAMA} --add-qkv-bias",
    "qwen2_window": f"{_LLAMA} --add-qkv-bias --window-size 7,0",
    "qwen3": f"{_LLAMA} --qk-layernorm",
    "qwen3_dropout": f"{_LLAMA} --qk-layernorm --hidden-dropout 0.3 --calculate-per-token-loss",
    "mixtral": _MIXTRAL,
    "mixtral_per_rank": f"{_MIXTRAL} --ckpt-format torch",
    "mixtral_grouped": f"{_MIXTRAL} --moe-grouped-gemm",
    "mixtral_grouped_per_rank": f"{_MIXTRAL} --moe-grouped-gemm --ckpt-format torch",
    "mixtral_losses": f"{_MIXTRAL} --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001 --moe-router-dtype fp32",
    "mixtral_capacity": f"{_MIXTRAL} --moe-expert-capacity-factor 0.5",
    "mixtral_sinkhorn": f"{_MIXTRAL} --moe-router-load-balancing-type sinkhorn",
    "mixtral_scaled_scores": f"{_MIXTRAL} --moe-router-topk-scaling-factor 2",
    "mixtral_sigmoid": f"{_MIXTRAL} --moe-router-score-function sigmoid",
    "mixtral_pre_softmax": f"{_MIXTRAL} --moe-router-pre-softmax",
    "qwen2_moe": f"{_MIXTRAL} --add-qkv-bias --moe-shared-expert-intermediate-size 12 --moe-shared-expert-gate",
    "qwen3_moe": _QWEN_MOE,
    "qwen3_moe_pre_softmax": f"{_QWEN_MOE} --moe-router-pre-softmax --moe-router-topk 1",
    "qwen3_moe_every_second": f"{_QWEN_MOE} --moe-layer-freq 2",
    "qwen3_moe_scores_on_input": f"{_QWEN_MOE} --moe-router-pre-softmax --moe-router-topk 1 --moe-apply-probs-on-input",
    "deepseek_defaults": _DEEPSEEK,
    "deepseek_whole_queries": f"{_LATENT} --norm-epsilon 1e-6 --rope-type rope",
    "deepseek_epsilon": f"{_LATENT} --norm-epsilon 0.01",
    "deepseek_yarn": f"{_YARN} --mscale 1 --mscale-all-dim 0.7",
    "deepseek_yarn_defaults": _YARN,
    "deepseek_yarn_amplitude": f"{_YARN} --mscale 0.7",
    "deepseek_rope_with_scale": f"{_YARN} --rope-type rope --mscale-all-dim 1",
    "deepseek_llama3_unused": f"{_DEEPSEEK} --use-rope-scaling --rotary-seq-len-interpolation-factor 2",
    "deepseek_groups": f"{_DEEPSEEK} {_GROUPS} --moe-router-topk 4",
    "deepseek_groups_by_best": f"{_DEEPSEEK} {_GROUPS}",
    "deepseek_mtp": f"{_DEEPSEEK} --mtp-num-layers 1",
    "deepseek_v2": _V2,
    "deepseek_v2_yarn_groups": f"{_V2} {_GROUPS} --rotary-scaling-factor 4 --mscale 0.707 --mscale-all-dim 0.707",
    "glm4_moe": _GLM,
    "glm4_moe_mtp": f"{_GLM} --mtp-num-layers 1",
    "gpt_oss_fused": _GPT_OSS,
    "gpt_oss": f"{_GPT_OSS} --no-bias-gelu-fusion",
}

_PER_RANK = {"format": "torch", "tp": 2}
_YARN_BETA = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, "beta_fast": 1.0}
_LLAMA32 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# They need a family file, Transformer Engine's norm, and the flags of 0.19.
NOT_AS_THEY_ARE = ("phi3", "nemotron", "gpt_oss")
# Besides every other model of tests/formats/megatron/support.py as it is: a model, changes to its config, and options.
TO_MEGATRON = {
    "gpt2_tp2_pp2": ("gpt2", {}, _PER_RANK | {"pp": 2}),
    "qwen2_virtual_stages": ("qwen2", {}, {"pp": 2, "vpp": 2}),
    "qwen3_uneven_stages": ("qwen3", {"attention_dropout": 0.2}, {"format": "torch", "num_layers_per_pp_rank": [1, 3]}),
    "mixtral_ep2": ("mixtral", {}, {"format": "torch", "ep": 2}),
    "mixtral_grouped": ("mixtral", {}, {"format": "torch", "ep": 2, "experts": "grouped"}),
    "qwen3_moe_grouped": ("qwen3_moe", {}, _PER_RANK | {"experts": "grouped"}),
    "deepseek_tp2": ("deepseek_v3", {}, _PER_RANK),
    "gpt_oss_plain_rope": ("gpt_oss", {"rope_scaling": {"rope_type": "default"}}, {}),
    "deepseek_beta": ("deepseek_v3", {"rope_scaling": _YARN_BETA}, {}),
    "llama32": ("llama", {"rope_scaling": _LLAMA32 | {"original_max_position_embeddings": 8192}}, {}),
    "qwen3_yarn": ("qwen3", {"rope_scaling": _YARN_BETA | {"original_max_position_embeddings": 16}}, {}),
    "llama_linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, {}),
}
