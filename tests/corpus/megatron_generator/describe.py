"""The JSON files of a case."""

from __future__ import annotations

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from .case import Case, StateDict
from .checking import TOLERANCE


def write_modelscope_configs(case: Case) -> None:
    hf = case.model.hf_config()
    config = {
        "model_type": "gpt3",
        "vocab_size": hf.vocab_size,
        "hidden_size": hf.n_embd,
        "num_hidden_layers": hf.n_layer,
        "num_attention_heads": hf.n_head,
        "max_position_embeddings": hf.n_positions,
        "layernorm_epsilon": hf.layer_norm_epsilon,
        "fp16": case.model.dtype == torch.float16,
    }
    configuration = {
        "framework": "pytorch",
        "task": "text-generation",
        "model": {"type": "gpt3"},
        "pipeline": {"type": "gpt3-generation"},
        "megatron": {
            "checkpoint_tensor_model_parallel_size": case.tp,
            "tensor_model_parallel_size": case.tp,
            "world_size": case.tp,
        },
    }
    write_json(Path("checkpoint/config.json"), config)
    write_json(Path("checkpoint/configuration.json"), configuration)


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def describe(case: Case, measured: dict[str, float]) -> StateDict:
    real = ["the slicing of every tensor, by loading an unsharded torch_dist checkpoint"]
    assembled = ["the weights: random, never trained"]
    if case.format == "modelscope":
        assembled += [
            "ModelScope's key names, the torch.save call and both JSON files",
            "no ModelScope code ran: its layout is imitated with megatron-core's GPTModel",
        ]
    else:
        assembled += [
            "args: a subset of Megatron-LM's arguments",
            "the top-level dict, rng_state, folder names and latest_checkpointed_iteration.txt",
        ]
    if case.format == "torch_dist":
        real.append(f"every file in {case.folder}, through dist_checkpointing.save")
    elif case.format == "torch":
        real.append("the model state dicts, through state_dict_for_save_checkpoint")
        assembled.append("the torch.save call")
    if case.optimizer:
        real.append("the optimizer entries, with torch's AdamW in place of a fused Adam")
        assembled.append("the optimizer's one step: random gradients, learning rate 0")
    if case.te_names:
        assembled.append("Transformer Engine's naming, imitated with the local spec")
    if case.te_names and case.format == "torch":
        assembled.append("the _extra_state values")
    if case.llava:
        assembled.append("the sizes of the tower and the projector, which args do not record")
    method = "float32 Megatron forward on checkpoint/, read back from disk, against expected/model"
    if case.llava:
        method += "; language model only: expected/model has no vision side"
    return {
        "name": case.name,
        "format": case.format,
        "architecture": case.model.model_type,
        "dtype": str(case.model.dtype).removeprefix("torch."),
        "tp": case.tp,
        "pp": case.pp,
        "ep": case.ep,
        "expert_tp": case.expert_tp,
        "vpp": case.vpp,
        "world_size": case.world,
        "vocab_size": case.model.config["vocab_size"],
        "padded_vocab_size": case.model.padded_vocab(case.tp),
        "special": case.special,
        "versions": {name: version(name) for name in ("torch", "megatron-core", "transformers")},
        "written_by_megatron_core": real,
        "assembled": assembled,
        "equivalence": {"method": method, "tolerance": TOLERANCE} | measured,
    }
