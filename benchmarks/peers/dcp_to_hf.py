"""Load a Megatron Llama with torch.distributed.checkpoint, undo its fusions and save it as safetensors.

usage: dcp_to_hf.py ITERATION_DIR CONFIG_JSON OUTPUT_DIR
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file


def main(iteration: Path, config_file: Path, output: Path) -> None:
    config, reader = json.loads(config_file.read_text()), dcp.FileSystemReader(iteration)
    entries = reader.read_metadata().state_dict_metadata
    state = {key: torch.empty(e.size, dtype=e.properties.dtype) for key, e in entries.items() if hasattr(e, "size")}
    dcp.load(state, storage_reader=reader, no_dist=True)

    weights = {
        "model.embed_tokens.weight": state["embedding.word_embeddings.weight"][: config["vocab_size"]],
        "model.norm.weight": state["decoder.final_layernorm.weight"],
        "lm_head.weight": state["output_layer.weight"][: config["vocab_size"]],
    }
    groups, size = config["num_key_value_heads"], config["head_dim"]
    for number in range(config["num_hidden_layers"]):
        layer = {key.removeprefix("decoder.layers."): t[number] for key, t in state.items() if ".layers." in key}
        grouped = layer["self_attention.linear_qkv.weight"].unflatten(0, (groups, -1))
        query, key, value = (part.flatten(0, 1) for part in grouped.split([len(grouped[0]) - 2 * size, size, size], 1))
        gate, up = layer["mlp.linear_fc1.weight"].chunk(2)
        modules = {
            "input_layernorm": layer["self_attention.linear_qkv.layer_norm_weight"],
            "self_attn.q_proj": query,
            "self_attn.k_proj": key,
            "self_attn.v_proj": value,
            "self_attn.o_proj": layer["self_attention.linear_proj.weight"],
            "post_attention_layernorm": layer["mlp.linear_fc1.layer_norm_weight"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": layer["mlp.linear_fc2.weight"],
        }
        weights |= {f"model.layers.{number}.{name}.weight": tensor for name, tensor in modules.items()}
    output.mkdir()
    save_file(weights, output / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
