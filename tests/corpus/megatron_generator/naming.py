"""The names of a per-rank file and of the tensors in it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from megatron.core import parallel_state

from .case import Case

TE_NAMES = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
MODELSCOPE_NAMES = {
    "embedding.word": "language_model.embedding.word",
    "embedding.position": "language_model.embedding.position",
    "decoder.": "language_model.encoder.",
    "linear_qkv": "query_key_value",
    "linear_proj": "dense",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "linear_fc1": "dense_h_to_4h",
    "linear_fc2": "dense_4h_to_h",
}


def stored_names(case: Case, chunk: Any) -> dict[str, str]:
    """Map each key of the chunk's state dict to its name in a per-rank file."""
    table = MODELSCOPE_NAMES if case.format == "modelscope" else TE_NAMES if case.te_names else {}
    keys = list(chunk.state_dict())
    names = {}
    for key in keys:
        if case.format == "modelscope" and key.endswith("_extra_state"):
            continue
        name = key
        before_experts = key.replace("pre_mlp_layernorm.", "mlp.router.")
        if before_experts == key or before_experts not in keys:
            for old, new in table.items():
                name = name.replace(old, new)
        names[key] = name
    return names


def rank_file(case: Case) -> Path:
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if case.format == "modelscope":
        return Path("checkpoint/model", f"{name}_model_states.pt")
    if case.pp > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if case.ep > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    return Path("checkpoint", case.folder, name, "model_optim_rng.pt")
