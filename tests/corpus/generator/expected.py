"""Write `expected/` from the truth, with transformers and peft alone."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from .case import Case
from .models import Tensors
from .prepare import add_adapters, load_base

LOGITS_SEED = 999


def undo_autoep(truth: Tensors) -> Tensors:
    """Give the tensors of AutoEP's replacement layer the names that transformers uses."""
    restored = {}
    for name, value in truth.items():
        stem, _, leaf = name.rpartition(".")
        if leaf == "w1":
            restored[f"{stem}.gate_up_proj"] = torch.cat([value, truth[f"{stem}.w3"]], 1)
        elif leaf == "w2":
            restored[f"{stem}.down_proj"] = value
        elif leaf != "w3" and ".gate.gate." not in name:
            restored[name.replace(".router.gate.", ".gate.")] = value
    return restored


def model_truth(case: Case) -> Tensors:
    """The truth under the names of the bare transformers or PEFT model."""
    prefix = "base_model.model." if case.inject else ""
    truth = {
        prefix + name.removeprefix(case.model_prefix).replace("_orig_mod.", ""): value
        for name, value in load_file("truth.safetensors").items()
        if name.startswith(case.model_prefix)
    }
    return undo_autoep(truth) if case.layout == "autoep" else truth


def apply_rank_pattern(module: Any) -> None:
    """Zero the singular values that AdaLoRA's allocator dropped, as it does after each step."""
    pattern = json.loads(Path("checkpoint/adapter_config.json").read_text())["rank_pattern"]
    module.peft_config["default"].rank_pattern = pattern
    module.base_model.rankallocator.mask_using_rank_pattern(module.base_model.model, pattern)


def trained_model(case: Case) -> Any:
    """A fresh fp32 model that holds the truth."""
    module = add_adapters(case, load_base(case, torch.float32), inject=False)
    truth = model_truth(case)
    if case.quant_storage:  # the adapter on the unquantised base
        truth = module.state_dict() | {name: value for name, value in truth.items() if ".lora_" in name}
    module.load_state_dict(truth, strict=True)
    if case.adapter_class == "AdaLoraConfig":
        apply_rank_pattern(module)
    return module.eval()


def write_logits(case: Case) -> None:
    inputs = case.resized_model.batch(LOGITS_SEED, torch.float32)
    del inputs["labels"]
    module = trained_model(case)
    if len(case.adapters) > 1:
        module.base_model.set_adapter(list(case.adapters))
    with torch.no_grad():
        logits = module(**inputs).logits
    save_file(inputs | {"logits": logits.contiguous()}, "expected/logits.safetensors")


def write_expected(case: Case) -> None:
    module = trained_model(case)
    if not case.adapters:
        module.save_pretrained("expected/model")
    elif module.active_peft_config.is_prompt_learning:
        module.save_pretrained("expected/adapter")
        module.get_base_model().save_pretrained("expected/model")
    else:
        module.save_pretrained("expected/adapter")
        trained_model(case).unload().save_pretrained("expected/model")
        if len(case.adapters) == 1:
            trained_model(case).merge_and_unload().save_pretrained("expected/merged")
    write_logits(case)
