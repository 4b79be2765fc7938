"""Write `case.json`, with the verdict on DeepSpeed's own converter."""

from __future__ import annotations

import importlib
import json
from pathlib import Path

import accelerate
import peft
import torch
import transformers
from safetensors.torch import load_file

from .case import STEPS, Case
from .cpu import SHIMS, deepspeed
from .engines import NVME_SHIM
from .models import Options


def describe(case: Case) -> None:
    libraries = [deepspeed, torch, transformers, peft, accelerate]
    libraries += map(importlib.import_module, case.needs)
    facts = {
        "special": case.special,
        "stock": None,
        "layout": case.layout,
        "zero_dir": case.zero_dir,
        "stage": case.stage,
        "world_size": case.world,
        "precision": case.precision,
        "steps": STEPS,
        "model": case.model.label,
        "adapters": case.adapters,
        "adapter_class": case.adapter_class if case.adapters else None,
        "adapter_injected_in_place": case.inject,
        "frozen_only_in_base": case.omits_frozen,
        "model_prefix": case.model_prefix,
        "resized_vocab": case.vocab,
        "quant_storage": case.quant_storage,
        "versions": {library.__name__: library.__version__ for library in libraries},
        "shims": SHIMS + ([NVME_SHIM] if case.layout == "nvme" else []),
        "ds_config": case.ds_config(),
    }
    write_json(facts | json.loads(Path("case.json").read_text()))


def write_json(facts: Options) -> None:
    Path("case.json").write_text(json.dumps(facts, indent=1) + "\n")


def stock_verdict(facts: Options) -> str:
    stock = importlib.import_module("deepspeed.utils.zero_to_fp32")
    try:
        found = stock.get_fp32_state_dict_from_zero_checkpoint(facts["zero_dir"])
    except Exception as error:
        return f"fails: {type(error).__name__}: {error}"
    truth = load_file("truth.safetensors")
    excused = facts["frozen"] if facts["frozen_only_in_base"] else []
    common = [name for name in truth if name in found]
    same_shape = [name for name in common if found[name].shape == truth[name].shape]
    problems = {
        "missing": [name for name in truth if name not in found and name not in excused],
        "unexpected": [name for name in found if name not in truth],
        "of wrong shape": [name for name in common if name not in same_shape],
        "with wrong values": [
            name for name in same_shape if not torch.equal(found[name].double(), truth[name].double())
        ],
    }
    parts = [
        f"{len(names)} of {len(truth)} tensors {what} (such as {names[0]})" for what, names in problems.items() if names
    ]
    return "wrong: " + "; ".join(parts) if parts else "correct"


def judge() -> None:
    facts = json.loads(Path("case.json").read_text())
    write_json(facts | {"stock": stock_verdict(facts)})
