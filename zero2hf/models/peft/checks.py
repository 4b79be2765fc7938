"""Checks that an adapter's config describes its tensors. With the wrong one, it would load and be wrong."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from zero2hf.errors import ModelError
from zero2hf.models.peft.adapters import PROMPT_KEY, AdapterParts, base_name
from zero2hf.models.peft.configs import AdapterConfig
from zero2hf.models.peft.names import METHOD_ATTRIBUTES

if TYPE_CHECKING:
    from zero2hf.libraries.transformers.skeleton import Skeleton

_FACTOR = re.compile(r"(.*\.lora_(?:embedding_)?)([AB])(\.weight)?")


def misfit(config: AdapterConfig, problem: str) -> ModelError:
    return ModelError(
        f"{config.origin} does not fit the checkpoint's adapter: {problem}. "
        "Pass --adapter-config with the config that training used."
    )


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
    """What can be told without a model."""
    config, document = adapter.config, adapter.config.document
    if not document.get("peft_type"):
        raise misfit(config, "it has no peft_type")
    attributes = METHOD_ATTRIBUTES.get(config.method, "").replace("prompt_encoder", PROMPT_KEY)
    if attributes and not any(re.search(rf"(^|\.)({attributes})($|\.)", key) for key in adapter.tensors):
        raise misfit(config, f"it holds no tensor of the method {config.method}")
    if config.method != "LORA":
        return
    if not all(isinstance(document.get(key), (int, float)) for key in ("r", "lora_alpha")):
        raise misfit(config, "its r and lora_alpha are not both numbers")
    for key, tensor in adapter.tensors.items():
        if not (match := _FACTOR.fullmatch(key)):
            continue
        other = f"{match[1]}{'B' if match[2] == 'A' else 'A'}{match[3] or ''}"
        if other not in adapter.tensors:
            raise ModelError(f"The checkpoint holds {key} without {other}, which was frozen and left out. Use --raw.")
        if match[2] == "B" or document.get("target_parameters") or document.get("use_bdlora"):
            continue
        stem = key.rpartition(".lora_")[0]
        module = base_name(stem)
        if tensor.shape[0] != (rank := for_module(document, module, "rank_pattern", "r")):
            raise misfit(config, f"{module} has rank {tensor.shape[0]}, not {rank}")
        if bool(document.get("use_dora")) != (f"{stem}.lora_magnitude_vector" in adapter.tensors):
            raise misfit(config, f"use_dora does not match {module}")
        if not _is_target(module, document.get("target_modules")):
            raise misfit(config, f"{module} is not among its target_modules")
    saved = document.get("modules_to_save") or ()
    for name in map(base_name, adapter.modules if not document.get("ensure_weight_tying") else ()):
        if not any(f"{module}." in name for module in saved) and document.get("task_type") in (
            None,
            "CAUSAL_LM",
        ):
            raise misfit(config, f"{name} was trained whole, but is not among its modules_to_save")


def peft_config(config: AdapterConfig, **changes: Any) -> Any:
    import peft

    from zero2hf.libraries.transformers.skeleton import quietly

    try:
        with quietly():
            return peft.PeftConfig.from_peft_type(**{**config.document, **changes})
    except (KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"PEFT {peft.__version__} cannot read {config.origin}: {error!r:.200}. Check it, or upgrade PEFT."
        ) from error


def check_against_peft(adapter: AdapterParts, skeleton: Skeleton) -> bool:
    """Have PEFT wrap the model on the meta device, and compare keys and shapes. False if it cannot."""
    import peft
    import torch

    from zero2hf.libraries.transformers.skeleton import quietly

    config = adapter.config
    if PROMPT_KEY in adapter.tensors or config.method == "ADALORA":  # what they save depends on values
        return True
    plain_start = {"init_lora_weights": True} if config.changes_base else {}
    settings = peft_config(config, **plain_start)
    try:
        with quietly(), torch.device("meta"):
            model = peft.get_peft_model(skeleton.build(), settings)
            saved = peft.get_peft_model_state_dict(model, model.state_dict(), save_embedding_layers=False)
    except ValueError as error:
        raise misfit(config, f"PEFT says of {skeleton.name}: {str(error)[:200].rstrip('.')}") from error
    except (RuntimeError, AttributeError, NotImplementedError):  # its set-up needs real values
        return False
    ours = {
        key: tensor for key, tensor in (adapter.tensors | adapter.modules).items() if key not in adapter.tied_copies
    }
    for key, tensor in ours.items():
        if key not in saved:
            raise misfit(config, f"it has no place for {key}")
        if tuple(saved[key].shape) != tensor.shape:
            raise misfit(config, f"{key} has the shape {tensor.shape}, not {tuple(saved[key].shape)}")
    for key in saved.keys() - ours.keys():
        if base_name(key) not in skeleton.shapes:
            raise misfit(config, f"it expects {key}")
        adapter.borrowed.setdefault(key, True)
    return True
