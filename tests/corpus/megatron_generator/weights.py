"""Random Hugging Face weights, and the same as an unsharded Megatron model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from megatron.core import dist_checkpointing

from .case import Case, Model, Tensors
from .models import build, sharded


def by_group(parts: Sequence[torch.Tensor], groups: int) -> torch.Tensor:
    """Interleave query, key and value rows: each group's queries, then its key, then its value."""
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)


def gpt2_weights(hf: Any) -> Tensors:
    body = hf.transformer
    out = {
        "embedding.word_embeddings.weight": body.wte.weight,
        "embedding.position_embeddings.weight": body.wpe.weight,
        "decoder.final_layernorm.weight": body.ln_f.weight,
        "decoder.final_layernorm.bias": body.ln_f.bias,
    }
    for index, block in enumerate(body.h):
        modules = {
            "input_layernorm": block.ln_1,
            "self_attention.linear_qkv": block.attn.c_attn,
            "self_attention.linear_proj": block.attn.c_proj,
            "pre_mlp_layernorm": block.ln_2,
            "mlp.linear_fc1": block.mlp.c_fc,
            "mlp.linear_fc2": block.mlp.c_proj,
        }
        for name, module in modules.items():
            for kind, value in module.named_parameters():
                rows = value.t()
                if name.endswith("qkv"):
                    rows = by_group(rows.chunk(3), hf.config.n_head)
                out[f"decoder.layers.{index}.{name}.{kind}"] = rows
    return out


def decoder_weights(hf: Any) -> Tensors:
    out = {
        "embedding.word_embeddings.weight": hf.model.embed_tokens.weight,
        "decoder.final_layernorm.weight": hf.model.norm.weight,
        "output_layer.weight": hf.lm_head.weight,
    }
    for index, block in enumerate(hf.model.layers):
        attention, mlp = block.self_attn, block.mlp
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        layer = {
            "input_layernorm.weight": block.input_layernorm.weight,
            "pre_mlp_layernorm.weight": block.post_attention_layernorm.weight,
            "self_attention.linear_proj.weight": attention.o_proj.weight,
        }
        for kind, _ in attention.q_proj.named_parameters():
            layer[f"self_attention.linear_qkv.{kind}"] = by_group(
                [getattr(part, kind) for part in qkv], hf.config.num_key_value_heads
            )
        if hasattr(attention, "q_norm"):
            layer["self_attention.q_layernorm.weight"] = attention.q_norm.weight
            layer["self_attention.k_layernorm.weight"] = attention.k_norm.weight
        if hasattr(mlp, "experts"):
            layer["mlp.router.weight"] = mlp.gate.weight
            for expert, gate_up in enumerate(mlp.experts.gate_up_proj):
                prefix = f"mlp.experts.local_experts.{expert}"
                layer[f"{prefix}.linear_fc1.weight"] = gate_up
                layer[f"{prefix}.linear_fc2.weight"] = mlp.experts.down_proj[expert]
        else:
            layer["mlp.linear_fc1.weight"] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
            layer["mlp.linear_fc2.weight"] = mlp.down_proj.weight
        out |= {f"decoder.layers.{index}.{name}": value for name, value in layer.items()}
    return out


def noise(name: str, shape: Sequence[int], seed: int) -> torch.Tensor:
    """Random values that depend only on the seed and the name; norm weights lie around 1."""
    values = np.random.default_rng([seed, *name.encode()]).standard_normal(tuple(shape))
    is_norm = re.search(r"(norm|ln_\w+)\.weight$", name) is not None
    return torch.from_numpy(values * 0.15 + is_norm).float()


def write_expected(model: Model, folder: Path) -> None:
    hf = transformers.AutoModelForCausalLM.from_config(model.hf_config())
    for name, parameter in hf.named_parameters():
        parameter.data = noise(name, parameter.shape, model.seed)
    hf.to(model.dtype).save_pretrained(folder)


def load_expected() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(
        Path("expected/model"), dtype=torch.float32, attn_implementation="eager"
    ).eval()


def save_unsharded(case: Case, vocab: int, folder: Path) -> None:
    hf = load_expected()
    weights = gpt2_weights(hf) if case.model.model_type == "gpt2" else decoder_weights(hf)
    chunks = build(case, case.model.dtype, vocab)
    for name, parameter in chunks[0].named_parameters():
        # The vision side and the vocabulary's padding rows keep this noise.
        parameter.data.copy_(noise(name, parameter.shape, case.model.seed))
        if not name.startswith("vision_"):
            value = weights[name.removeprefix("language_model.")]
            parameter.data[: len(value)] = value
    dist_checkpointing.save(sharded(chunks), str(folder))
