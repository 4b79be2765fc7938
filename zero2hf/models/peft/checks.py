"""Checks that an adapter's config describes its tensors. With the wrong one, it would load and be wrong."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from zero2hf.errors import ModelError
from zero2hf.models.adapter_names import MODULES_TO_SAVE
from zero2hf.models.peft.adapters import FACTOR, AdapterParts, base_name, is_method_key

if TYPE_CHECKING:
    from zero2hf.libraries.skeleton import Skeleton


def for_module(document: dict[str, Any], module: str, patterns: str, default: str) -> Any:
    """A setting that `rank_pattern` or `alpha_pattern` may override: the first key to match a tail wins."""
    overrides = document.get(patterns) or {}
    return next(
        (value for key, value in overrides.items() if re.fullmatch(rf"(.*\.)?({key})", module)),
        document[default],
    )


def _is_target(module: str, targets: Any) -> bool:
    if isinstance(targets, str):
        return targets == "all-linear" or re.fullmatch(targets, module) is not None
    return not targets or any(module == target or module.endswith(f".{target}") for target in targets)


def check_by_names(adapter: AdapterParts) -> None:
    """The checks that need no model."""
    config, document = adapter.config, adapter.config.document
    if not document.get("peft_type"):
        raise config.misfit("it has no peft_type")
    if not any(is_method_key(key, config) for key in adapter.tensors):
        raise config.misfit(f"it holds no tensor of the method {config.method}")
    if config.method != "LORA":
        return
    if not all(isinstance(document.get(key), (int, float)) for key in ("r", "lora_alpha")):
        raise config.misfit("its r and lora_alpha are not both numbers")
    if absent := [key for key in adapter.absent_factors if not config.is_computed_on_load(key)]:
        raise ModelError(f"{absent[0]} was frozen and left out, and is in no file. Use --raw for what was trained.")
    for key, tensor in adapter.tensors.items():
        match = FACTOR.fullmatch(key)
        if not match or match[2] == "B" or document.get("target_parameters") or document.get("use_bdlora"):
            continue
        stem = key.rpartition(".lora_")[0]
        module = base_name(stem)
        if tensor.shape[0] != (rank := for_module(document, module, "rank_pattern", "r")):
            raise config.misfit(f"{module} has rank {tensor.shape[0]}, not {rank}")
        if bool(document.get("use_dora")) != (f"{stem}.lora_magnitude_vector" in adapter.tensors):
            raise config.misfit(f"use_dora does not match {module}")
        if not _is_target(module, document.get("target_modules")):
            raise config.misfit(f"{module} is not among its target_modules")
    saved = document.get("modules_to_save") or ()
    for name in map(base_name, adapter.modules if not document.get("ensure_weight_tying") else ()):
        if not any(f"{module}." in name for module in saved) and document.get("task_type") in (
            None,
            "CAUSAL_LM",
        ):
            raise config.misfit(f"{name} was trained whole, but is not among its modules_to_save")


def _can_be_wrapped(adapter: AdapterParts) -> bool:
    """False where PEFT would load other files to set the method up, or where what it saves depends on values."""
    config = adapter.config
    loads_files = config.method == "XLORA" or config.document.get("shadow_model", "mirror") != "mirror"
    return not (loads_files or config.is_prompt_learning or config.method == "ADALORA")


def check_against_peft(adapter: AdapterParts, skeleton: Skeleton) -> None:
    """Have PEFT wrap the model on the meta device, and compare keys and shapes."""
    import peft
    import torch

    from zero2hf.libraries.transformers.skeleton import quietly

    if not _can_be_wrapped(adapter):
        return
    config = adapter.config
    changes: dict[str, Any] = {"init_lora_weights": True} if config.changes_base else {}
    if config.document.get("layer_replication"):  # the skeleton has the repeated layers already
        changes["layer_replication"] = None
    settings = config.for_peft(**changes)
    try:
        with quietly(), torch.device("meta"):
            model = peft.get_peft_model(skeleton.build(), settings)
            saved = peft.get_peft_model_state_dict(model, model.state_dict(), save_embedding_layers=False)
    except ValueError as error:
        raise config.misfit(f"PEFT says of {skeleton.name}: {str(error)[:200].rstrip('.')}") from error
    except (RuntimeError, AttributeError, NotImplementedError, TypeError):  # its set-up needs real values
        return
    # MonteCLoRA fills its part of a layer only once there are real values.
    unfilled = tuple(
        f"{name}." for name, module in model.named_modules() if isinstance(module, torch.nn.ModuleDict) and not module
    )
    ours = adapter.tensors | adapter.modules
    for key in sorted(ours.keys() - adapter.tied_copies):
        if key not in saved and not key.startswith(unfilled):
            raise config.misfit(f"it has no place for {key}")
        if key in saved and tuple(saved[key].shape) != ours[key].shape:
            raise config.misfit(f"{key} has the shape {ours[key].shape}, not {tuple(saved[key].shape)}")
    for key in sorted(saved.keys() - ours.keys()):
        if base_name(key) in skeleton.shapes:
            adapter.borrowed.setdefault(key, True)
        elif f".{MODULES_TO_SAVE}." not in key and not config.is_computed_on_load(key):
            raise config.misfit(f"it expects {key} (if training dropped layers, pass the model's own --config instead)")
