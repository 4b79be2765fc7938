"""Load a Llama's safetensors, fuse and stack them as Megatron does, and save with torch.distributed.checkpoint.

usage: hf_to_dcp.py MODEL_DIR OUTPUT_DIR
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

LAYER = {
    "self_attention.linear_qkv.layer_norm_weight": ["input_layernorm"],
    "self_attention.linear_qkv.weight": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.linear_proj.weight": ["self_attn.o_proj"],
    "mlp.linear_fc1.layer_norm_weight": ["post_attention_layernorm"],
    "mlp.linear_fc1.weight": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2.weight": ["mlp.down_proj"],
}


def main(model: Path, output: Path) -> None:
    config = json.loads((model / "config.json").read_text())
    weights = {name: tensor for path in model.glob("*.safetensors") for name, tensor in load_file(path).items()}

    def fused(layer: int, modules: list[str]) -> torch.Tensor:
        groups = config["num_key_value_heads"] if len(modules) == 3 else 1
        parts = [weights.pop(f"model.layers.{layer}.{module}.weight").unflatten(0, (groups, -1)) for module in modules]
        return torch.cat(parts, 1).flatten(0, 1)

    state = {
        "embedding.word_embeddings.weight": weights["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": weights["model.norm.weight"],
        "output_layer.weight": weights["lm_head.weight"],
    }
    for key, modules in LAYER.items():
        state[f"decoder.layers.{key}"] = torch.stack([fused(n, modules) for n in range(config["num_hidden_layers"])])
    dcp.save(state, checkpoint_id=output, no_dist=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
