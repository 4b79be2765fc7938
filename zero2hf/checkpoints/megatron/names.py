"""What Megatron calls a tensor, and how it cuts it over tensor-parallel ranks.

Within zero2hf a tensor has the name that the local layer spec gives it on a single rank.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from enum import Enum

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
VOCABULARY = (EMBEDDING, OUTPUT)
EXTRA_STATE = "._extra_state"
LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
EXPERT = re.compile(r"(.*\.experts)\.local_experts\.(\d+)\.(.+)")

# Transformer Engine folds a norm into the linear module that follows it.
_FOLDED = {
    "input_layernorm.": "self_attention.linear_qkv",
    "pre_mlp_layernorm.": "mlp.linear_fc1",
    "self_attention.q_layernorm.": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm.": "self_attention.linear_kv_up_proj",
}


class Cut(Enum):
    COPIED = "copied"
    ROWS = "rows"
    COLUMNS = "columns"
    FC1 = "fc1"  # by rows; where the MLP is gated, each half apart
    LATENT = "latent"  # by rows, or copied, as the layer spec has it


_CUTS = (
    (r"(word_embeddings|output_layer|linear_qkv|linear_q_proj|_up_proj|eh_proj)\.(weight|bias)", Cut.ROWS),
    (r"linear_fc1\.(weight|bias)", Cut.FC1),
    (r"(linear_proj|linear_fc2)\.weight", Cut.COLUMNS),
    (r"linear_(q|kv)_down_proj\.weight", Cut.LATENT),
    (r"(linear_proj|linear_fc2)\.bias|(norm|router|position_embeddings)\.(weight|bias)", Cut.COPIED),
    (r"router\.expert_bias|shared_experts\.gate_weight", Cut.COPIED),
)


def cut_of(name: str) -> Cut | None:
    return next((cut for pattern, cut in _CUTS if re.search(f"(?:{pattern})$", name)), None)


def in_layer(layer: int, rest: str) -> str:
    return f"decoder.layers.{layer}.{rest}"


def of_expert(experts: str, number: int, rest: str) -> str:
    return f"{experts}.local_experts.{number}.{rest}"


def unfolded(name: str) -> str:
    for norm, linear in _FOLDED.items():
        name = name.replace(f".{linear}.layer_norm_", f".{norm}")
    return name


def folded(name: str, names: Collection[str], local_keys: bool = False) -> str:
    """Transformer Engine's name for one of `names`; with `local_keys`, the local spec's key in `torch_dist`.

    That spec borrows the folded names even before experts, and none under latent attention.
    """
    if match := LAYER.fullmatch(name):
        layer, rest = int(match[1]), match[2]
        for norm, linear in _FOLDED.items():
            if local_keys:
                folds = "." not in norm[:-1] and in_layer(layer, "self_attention.linear_qkv.weight") in names
            else:
                folds = in_layer(layer, f"{linear}.weight") in names
            if folds and rest.startswith(norm):
                return in_layer(layer, f"{linear}.layer_norm_{rest.removeprefix(norm)}")
    return name
