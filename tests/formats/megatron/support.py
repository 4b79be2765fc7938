"""Tiny models of every family, and ways to change a Megatron checkpoint without zero2hf."""

import io
import pickle
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers

ARCHIVE = Path(__file__).parents[2] / "corpus" / "megatron.tar.xz"
VOCABULARY = 150
TOKENS = torch.cat([torch.tensor([[0, VOCABULARY - 1]] * 4), torch.arange(4 * 22).view(4, 22) * 37 % VOCABULARY], 1)

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-3,
    "rope_theta": 300.0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 0.7}
_DEEPSEEK = _DECODER | {
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-6,
    "q_lora_rank": 20,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "moe_intermediate_size": 12,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
}
_GLM = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "routed_scaling_factor": 2.5}
_GPT_OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 5, "swiglu_limit": 1.5}
# By name: the model type and its config.
MODELS = {
    "gpt2": ("gpt2", {"vocab_size": VOCABULARY, "n_positions": 64, "n_embd": 48, "n_layer": 4, "n_head": 4}),
    "llama": ("llama", _DECODER | {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **_LLAMA3}}),
    "mistral": ("mistral", _DECODER | {"sliding_window": 5, "head_dim": 8}),
    "qwen2": ("qwen2", _DECODER | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _DECODER | {"head_dim": 8}),
    "mixtral": ("mixtral", _DECODER | {"num_local_experts": 4, "intermediate_size": 40}),
    "qwen2_moe": ("qwen2_moe", _DECODER | _EXPERTS | {"shared_expert_intermediate_size": 56}),
    "qwen3_moe": ("qwen3_moe", _DECODER | _EXPERTS | {"head_dim": 8, "norm_topk_prob": True, "mlp_only_layers": [2]}),
    "deepseek_v3": ("deepseek_v3", _DEEPSEEK | {"rope_scaling": {"rope_type": "yarn", **_YARN}}),
    "deepseek_v2": ("deepseek_v2", _DEEPSEEK | {"topk_method": "group_limited_greedy", "num_experts_per_tok": 2}),
    "glm4_moe": (
        "glm4_moe",
        _DECODER | _GLM | {"num_nextn_predict_layers": 0, "head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    ),
    "gpt_oss": ("gpt_oss", _DECODER | _GPT_OSS),
}
VARIANTS = {
    "nemotron": ("nemotron", _DECODER | {"norm_eps": 1e-3, "head_dim": 8}),
    "gpt2_exact_gelu": ("gpt2", MODELS["gpt2"][1] | {"activation_function": "gelu", "n_inner": 64}),
    "llama_biased": (
        "llama",
        _DECODER | {"attention_bias": True, "mlp_bias": True},
    ),
    "llama_one_group": ("llama", _DECODER | {"num_key_value_heads": 1}),
    "deepseek_plain": ("deepseek_v3", _DEEPSEEK | {"q_lora_rank": None, "first_k_dense_replace": 0, "topk_group": 4}),
    "qwen2_few_groups": ("qwen2", MODELS["qwen2"][1] | {"num_key_value_heads": 2}),
    "phi3": ("phi3", _DECODER | {"pad_token_id": None}),
}


def save_model(name, folder, **changes):
    model_type, settings = (MODELS | VARIANTS)[name]
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    random = torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict(keep_vars=True).items():
        values = torch.randn(tensor.shape, generator=random) * 0.15 + (tensor.ndim == 1 and key.endswith("weight"))
        tensor.data = values if key.endswith("e_score_correction_bias") else values.bfloat16()
    model.save_pretrained(folder)
    return folder


def logits_of(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        return model.eval()(tokens).logits


@contextmanager
def editing(path):
    """The content of a rank file, `common.pt` or `.metadata`, written back afterwards."""
    content = pickle.loads(path.read_bytes()) if path.name == ".metadata" else torch.load(path, weights_only=False)
    yield content
    if path.name == ".metadata":
        path.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, path)


def saved_args(folder):
    if path := min(folder.rglob("*.pt"), default=None):
        return vars(torch.load(path, weights_only=False)["args"])
    table = next(folder.rglob(".metadata"))  # megatron-core 0.21 has no common.pt
    item = next(at for key, at in pickle.loads(table.read_bytes()).storage_data.items() if "common_state" in key.fqn)
    data = (table.parent / item.relative_path).read_bytes()[item.offset :][: item.length]
    return vars(torch.load(io.BytesIO(data), weights_only=False)[0]["args"])


def saved_entries(folder):
    """All of a model's entries as torch itself reads them: by rank and key, or for `torch_dist` by key."""
    if table := next(folder.rglob(".metadata"), None):
        entries = {}
        for key, entry in pickle.loads(table.read_bytes()).state_dict_metadata.items():
            if hasattr(entry, "size") and not key.startswith("optimizer"):
                entries[key] = torch.zeros(entry.size, dtype=entry.properties.dtype)
        dcp.load(entries, checkpoint_id=table.parent, no_dist=True)
        return entries
    return {
        f"{path.parent.name}/{chunk}/{key}": value
        for path in folder.rglob("model_optim_rng.pt")
        for chunk, values in torch.load(path, weights_only=False).items()
        if chunk.startswith("model")
        for key, value in values.items()
    }


def saved_tensors(folder, rows=None):
    """With `rows`, less the padding of the vocabulary, which holds noise in the corpus."""
    tensors = {key: value for key, value in saved_entries(folder).items() if "_extra_state" not in key}
    for key, value in tensors.items():
        if rows and ("word_embeddings" in key or "output_layer" in key):
            rank = int(key.split("/")[0].split("_")[2]) if "/" in key else 0
            tensors[key] = value[: max(0, rows - rank * len(value))]
    return tensors


def set_args(case, **changes):
    for path in case.checkpoint.rglob("*.pt"):
        with editing(path) as state:
            vars(state["args"]).update(changes)
