"""What a LoRA adapter does to each tensor of its base, as one function for each training name."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from zero2hf.errors import ModelError
from zero2hf.models.peft import lora_math
from zero2hf.models.peft.adapters import AdapterParts, base_name
from zero2hf.models.peft.checks import for_module
from zero2hf.tensors import LazyTensor

if TYPE_CHECKING:
    from zero2hf.models.matching.match import Fit

Patch = Callable[[LazyTensor], LazyTensor]

# Settings whose effect on the merged weights is implemented here, or nil. Any other that is set, such as
# aLoRA's or a variant newer than this list, stops the merge.
_UNDERSTOOD = frozenset(
    {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias", "bias"}
    | {"fan_in_fan_out", "target_modules", "target_parameters", "exclude_modules", "modules_to_save"}
    | {"layers_to_transform", "layers_pattern", "trainable_token_indices", "ensure_weight_tying"}
    | {"init_lora_weights", "loftq_config", "eva_config", "corda_config", "lora_ga_config", "astra_config"}
    | {"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"}
    | {"inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"}
    | {"layer_replication", "monteclora_config", "velora_config"}
    | {"lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"}  # ms-swift's
)
_FIRST_FACTOR = re.compile(r"(.*)\.lora_(A\.weight|embedding_A)")


def require_mergeable(adapter: AdapterParts) -> None:
    config = adapter.config
    unknown = sorted(key for key, value in config.document.items() if value and key not in _UNDERSTOOD)
    if config.method != "LORA" or unknown:
        what = unknown[0] if config.method == "LORA" else f"the method {config.method}"
        raise ModelError(
            f"{config.origin} uses {what}, which cannot be merged. Leave out --merge-lora to get the adapter."
        )
    if absent := adapter.absent_factors:
        raise ModelError(f"{absent[0]} was frozen and left out. Leave out --merge-lora to get the adapter.")


class _Merge:
    def __init__(self, adapter: AdapterParts, fit: Fit | None) -> None:
        self.adapter, self.document, self.fit = adapter, adapter.config.document, fit
        self.stems = [match[1] for match in map(_FIRST_FACTOR.fullmatch, adapter.tensors) if match]

    def _module(self, name: str) -> Any | None:
        """The model's module that owns the tensor `name`."""
        own = self.fit.model_name(name) if self.fit else None
        return self.fit.skeleton.model.get_submodule(own.rpartition(".")[0]) if self.fit and own else None

    def _scale(self, name: str) -> float:
        rank = for_module(self.document, name, "rank_pattern", "r")
        alpha: float = for_module(self.document, name, "alpha_pattern", "lora_alpha")
        return float(alpha / (math.sqrt(rank) if self.document.get("use_rslora") else rank))

    def _targeted_parameter(self, stem: str) -> str | None:
        """With `target_parameters`, only a wrapper's depth tells its parameter: the first is innermost."""
        module, targets = base_name(stem), self.document.get("target_parameters")
        if not targets:
            return None
        if self.fit is None:
            raise ModelError(
                f"{self.adapter.config.origin} uses target_parameters, whose merge needs the model's class. "
                "Pass --import or --trust-remote-code, or leave out --merge-lora."
            )
        try:
            parameters = self.fit.skeleton.model.get_submodule(module).named_parameters(recurse=False)
        except AttributeError:
            return None
        names = [f"{module}.{name}" for name, _ in parameters]
        chosen = [name for name in names if any(f".{name}".endswith(f".{target}") for target in targets)]
        wrappers = sorted((other for other in self.stems if base_name(other) == module), key=len, reverse=True)
        if chosen and len(chosen) != len(wrappers):
            raise self.adapter.config.misfit(f"its target_parameters do not match the factors of {module}")
        return chosen[wrappers.index(stem)] if chosen else None

    def _is_transposed(self, name: str, weight: LazyTensor, a: LazyTensor, b: LazyTensor) -> bool:
        """Whether a weight is stored as (in, out). Its shape tells, unless it is square."""
        if len(a.shape) > 2:
            return False
        if a.shape[1] != b.shape[0]:
            return weight.shape[-1] != a.shape[1]
        module = self._module(name)
        if len(weight.shape) == 3:
            release = tuple(map(int, re.findall(r"\d+", str(self.document.get("peft_version")))[:2]))
            if not getattr(module, "is_transposed", False) and release < (0, 22):
                raise ValueError("older releases of PEFT oriented square experts differently")
            return bool(getattr(module, "is_transposed", False))
        return type(module).__name__ == "Conv1D" if module else bool(self.document.get("fan_in_fan_out"))

    def _apply(self, stem: str, name: str, scale: float, is_parameter: bool, weight: LazyTensor) -> LazyTensor:
        tensors = self.adapter.tensors
        embedding = f"{stem}.lora_embedding_A" in tensors
        a, b = (tensors[f"{stem}.lora_embedding_{f}" if embedding else f"{stem}.lora_{f}.weight"] for f in "AB")
        as_stored = is_parameter and len(weight.shape) == 2  # whatever kind of layer owns it
        transposed = embedding or (not as_stored and self._is_transposed(name, weight, a, b))
        if len(weight.shape) == 3 and len(a.shape) == 2:
            return lora_math.add_expert_updates(weight, a, b, scale, transposed)
        merged = lora_math.add_update(weight, a, b, scale, transposed)
        magnitude = tensors.get(f"{stem}.lora_magnitude_vector")
        return lora_math.normalise(merged, magnitude, transposed) if magnitude else merged

    def patches(self) -> dict[str, Patch]:
        tensors = self.adapter.tensors
        patches: dict[str, Patch] = {}
        for stem in self.stems:
            module, parameter = base_name(stem), self._targeted_parameter(stem)
            name, scale = parameter or f"{module}.weight", self._scale(parameter or module)
            patches[name] = partial(self._apply, stem, name, scale, parameter is not None)
            if update := tensors.get(f"{stem}.lora_B.bias"):
                patches[f"{module}.bias"] = partial(lora_math.add_scaled, update=update, scale=scale)
        replace_rows = cache(lora_math.replace_rows)  # tied modules share their tokens, and stay tied
        trained_tokens = self.adapter.trained_tokens
        for name, indices in self.adapter.token_rows.items():
            patches[name] = partial(replace_rows, indices=tuple(indices), rows=trained_tokens[name])
        for key, trained in self.adapter.modules.items():
            patches[base_name(key)] = partial(lambda trained, _: trained, trained)
        return patches


def merge_patches(adapter: AdapterParts, fit: Fit | None) -> dict[str, Patch]:
    return _Merge(adapter, fit).patches()


def apply_patch(patch: Patch, name: str, tensor: LazyTensor | None, adapter: AdapterParts) -> LazyTensor:
    if tensor is None and name.endswith(".bias") and adapter.config.document.get("lora_bias"):
        raise ModelError(
            f"{adapter.config.origin} uses lora_bias, and the model has no {name} to merge that into. "
            "Leave out --merge-lora to get the adapter."
        )
    try:
        if tensor is None:
            raise ValueError("the base model has no such tensor")
        return patch(tensor)
    except ValueError as error:
        raise ModelError(
            f"The adapter of {adapter.config.origin} cannot be merged into {name}: {error}. "
            "Check --base, or leave out --merge-lora to get the adapter."
        ) from error
