"""The config that shrinking starts from. Many defaults lack values that their own model needs."""

import copy
import json
from typing import Any

from .shrink import EXPERTS, VOCABULARY, Config, sections_of

# For fields that are None, in any model.
REQUIRED = {
    **dict.fromkeys(("num_experts", "n_routed_experts", "num_local_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok", "top_k_experts", "n_shared_experts"), 2),
    **dict.fromkeys(("prediction_length", "context_length", "moe_intermediate_size"), 24),
    **dict.fromkeys(("indexer_n_heads", "indexer_compress_ratio"), 2),
    **dict.fromkeys(("indexer_head_dim", "indexer_budget"), 256),
    "indexer_kv_heads": 1,
    "vocab_size": VOCABULARY,
    "vocabulary_map": {"<image>": 3},
    "deepstack_layer_map": [[-1, 0]],
    "downsample_rate": "1/2",
}

TALKER = {"shared_expert_intermediate_size": 24}

# For what no rule can guess, by the model type of a config or of a part of it.
SPECIAL: dict[str, Config] = {
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "kv_n_heads": 1}},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 48},
    "qwen3_omni_moe": {"talker_config": {"spatial_merge_size": 2, "text_config": TALKER}},
    "qwen3_omni_moe_talker_text": TALKER,
    "vibevoice_acoustic_tokenizer": {"num_filters": 2},
    "vibevoice_acoustic_tokenizer_decoder": {"num_filters": 2},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
}


def parse(text: str) -> Config:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return json.loads(text, object_hook=lambda d: float(d["__float__"]) if "__float__" in d else d)


def default(config_class: Any) -> Config:
    config = parse(config_class().to_json_string(use_diff=False))
    for _, section in list(sections_of(config)):
        _merge(section, SPECIAL.get(section.get("model_type", ""), {}))
    return config


def completed(config: Config) -> Config:
    """Only for a default that does not build, since None often has a meaning."""
    config = copy.deepcopy(config)
    for _, section in list(sections_of(config)):
        fills = dict(REQUIRED)
        heads = section.get("num_attention_heads")
        if isinstance(heads, int) and isinstance(section.get("hidden_size"), int):
            fills.update(head_dim=section["hidden_size"] // heads, num_key_value_heads=heads)
        if isinstance(depth := section.get("num_hidden_layers"), int):
            fills.update(layer_types=["full_attention"] * depth, mlp_layer_types=["sparse"] * depth)
        section.update({key: value for key, value in fills.items() if section.get(key, ...) is None})
    return config


def _merge(section: Config, values: Config) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            _merge(section[key], value)
        else:
            section[key] = value
