"""A small random model of every family."""

from pathlib import Path

import torch
import transformers

_DECODER = {
    "vocab_size": 70,
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_TIED = {"tie_word_embeddings": True}
# The CPU backend builds experts only if their sizes on each rank are multiples of 32.
_SPARSE = _DECODER | {"hidden_size": 32, "num_hidden_layers": 2, "num_experts_per_tok": 2}
_EXPERTS = _SPARSE | {"num_experts": 6, "moe_intermediate_size": 64}
_GPT2 = {"vocab_size": 70, "n_positions": 64, "n_embd": 8, "n_layer": 3, "n_head": 4, "n_inner": 12}
_DEEPSEEK = _SPARSE | {
    "num_key_value_heads": 4,
    "q_lora_rank": 6,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 2,
    "v_head_dim": 6,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "moe_intermediate_size": 64,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    # vLLM reads these two, which DeepSeek's own configs have and transformers takes for granted.
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_GLM = _SPARSE | {"n_routed_experts": 4, "moe_intermediate_size": 64, "head_dim": 4, "num_nextn_predict_layers": 0}
# By name: the model type and its config.
MODELS = {
    "gpt2": ("gpt2", _GPT2),
    "gpt2_untied": ("gpt2", _GPT2 | {"tie_word_embeddings": False}),
    "llama_biased": ("llama", _DECODER | {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 5}),
    "llama_tied": ("llama", _DECODER | _TIED | {"num_key_value_heads": 1}),
    "mistral": ("mistral", _DECODER | {"head_dim": 4}),
    "qwen2": ("qwen2", _DECODER),
    "qwen3_tied": ("qwen3", _DECODER | _TIED | {"head_dim": 4}),
    "mixtral": ("mixtral", _SPARSE | {"num_local_experts": 3, "intermediate_size": 64}),
    "mixtral_tied": ("mixtral", _SPARSE | _TIED | {"num_local_experts": 2, "intermediate_size": 128}),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | {"shared_expert_intermediate_size": 8, "mlp_only_layers": [1]}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"head_dim": 4, "num_hidden_layers": 3, "mlp_only_layers": [1]}),
    "qwen3_moe_tied": ("qwen3_moe", _EXPERTS | _TIED | {"head_dim": 4, "num_experts": 2}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK),
    "deepseek_v3_plain": (
        "deepseek_v3",
        _DEEPSEEK | {"q_lora_rank": None, "n_shared_experts": 1, "first_k_dense_replace": 0},
    ),
    "deepseek_v3_tied": ("deepseek_v3", _DEEPSEEK | _TIED | {"q_lora_rank": None}),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK | {"topk_method": "group_limited_greedy", "scoring_func": "softmax"}),
    "glm4_moe": ("glm4_moe", _GLM | {"num_hidden_layers": 3, "attention_bias": True, "use_qk_norm": True}),
    "gpt_oss": ("gpt_oss", _SPARSE | {"num_local_experts": 4, "intermediate_size": 64, "head_dim": 4}),
    "olmoe": ("olmoe", _SPARSE | {"num_experts": 3, "intermediate_size": 64, "pad_token_id": None}),
    "nemotron": ("nemotron", _DECODER | {"head_dim": 4}),
    "nemotron_tied": ("nemotron", _DECODER | _TIED | {"head_dim": 4, "attention_bias": True, "mlp_bias": True}),
}
# Sizes that the CPU kernels can run, and not only hold.
_RUNNABLE = {
    **dict.fromkeys(("hidden_size", "n_embd", "intermediate_size", "n_inner"), 128),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 128),
    **dict.fromkeys(("head_dim", "q_lora_rank"), 32),
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}


def save_model(name: str, folder: Path, runnable: bool = False) -> Path:
    model_type, settings = MODELS[name]
    if runnable:
        settings = {key: value and _RUNNABLE.get(key, value) for key, value in settings.items()}
    config = transformers.AutoConfig.for_model(model_type, **settings, bos_token_id=None, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    random = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict(keep_vars=True).items():
        values = torch.randn(tensor.shape, generator=random) * 0.15 + (tensor.ndim == 1 and key.endswith("weight"))
        if not runnable and values.numel() > 1000:
            values = values.sign()  # one bit each still tells all rows and columns apart, and packs well
        tensor.data = values if key.endswith("e_score_correction_bias") else values.bfloat16()
    model.save_pretrained(folder)
    return folder
