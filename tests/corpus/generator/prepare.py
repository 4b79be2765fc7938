"""Build the module and the optimizer that a case trains."""

from __future__ import annotations

import copy
import importlib
import re
from typing import Any

import peft
import torch
import transformers
from torch import nn

from .case import LEARNING_RATE, Case
from .models import Options


def quantization(case: Case) -> Options:
    """More arguments for from_pretrained."""
    if not case.quant_storage:
        return {}
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=case.dtype,
        bnb_4bit_quant_storage=case.quant_storage,
        bnb_4bit_use_double_quant=True,
    )
    return {"quantization_config": config}


def load_base(case: Case, dtype: torch.dtype, **options: Any) -> Any:
    module = case.model.hf_class.from_pretrained("base", dtype=dtype, **options)
    if case.vocab:
        torch.manual_seed(case.seed + 2)
        module.resize_token_embeddings(case.vocab, mean_resizing=False)
    return module


def add_adapters(case: Case, module: Any, inject: bool) -> Any:
    for index, (name, options) in enumerate(case.adapters.items()):
        config = getattr(peft, case.adapter_class)(**copy.deepcopy(options))
        if inject:
            module.add_adapter(config, name)
        elif index == 0:
            module = peft.get_peft_model(module, config, name)
        else:
            module.add_adapter(name, config)
    return module


def compile_wrapper(module: nn.Module) -> nn.Module:
    """The wrapper class that torch.compile returns, with compilation turned off."""
    return torch._dynamo.OptimizedModule(module, torch._dynamo.eval_frame.DisableContext())


def trainable_model(case: Case) -> Any:
    if case.model.is_hf:
        module = load_base(case, case.dtype, **quantization(case)).train()
    else:
        module = case.model.build(case.seed)
    torch.manual_seed(case.seed + 1)
    module = add_adapters(case, module, case.inject)
    if len(case.adapters) > 1:
        module.base_model.set_adapter(list(case.adapters))
    for name, parameter in module.named_parameters():
        if case.freeze and re.search(case.freeze, name):
            parameter.requires_grad_(False)
        if case.unfreeze and re.search(case.unfreeze, name):
            parameter.requires_grad_(True)
    if case.compiled == "":
        return compile_wrapper(module)
    if case.compiled:
        module.set_submodule(case.compiled, compile_wrapper(module.get_submodule(case.compiled)))
    return module


def make_optimizer(case: Case, module: nn.Module) -> torch.optim.Optimizer:
    members: list[list[nn.Parameter]] = [[] for _ in range(len(case.groups) + 1)]
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            hits = (i for i, pattern in enumerate(case.groups, 1) if re.search(pattern, name))
            members[next(hits, 0)].append(parameter)
    groups = [{"params": group, "name": f"group{i}"} for i, group in enumerate(members) if group]
    if case.layout == "moe":
        utils = importlib.import_module("deepspeed.moe.utils")
        groups = utils.split_params_into_different_moe_groups_for_optimizer(groups)
    if case.fused_adam:
        return importlib.import_module("deepspeed.ops.adam").FusedAdam(groups, lr=LEARNING_RATE)
    return torch.optim.AdamW(groups, lr=LEARNING_RATE)
