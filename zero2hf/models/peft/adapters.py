"""An adapter's tensors under the keys that PEFT would save them with."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from zero2hf.containers.hf_weights import ADAPTER_ENTRIES, find_entry, read_weights
from zero2hf.core.checkpoint import Role, Weight
from zero2hf.core.model import Tensors
from zero2hf.errors import ModelError
from zero2hf.models.peft.configs import AdapterConfig
from zero2hf.models.peft.names import PEFT_PREFIX, AdapterName, unwrapped
from zero2hf.models.training_names import SplitWeights
from zero2hf.tensors import FLOAT32, DType, LazyTensor, take

PROMPT_KEY = "prompt_embeddings"
_EMBEDDINGS = ("embed_tokens", "lm_head")  # PEFT saves their base weights when they are targets
_NOT_SAVED = ("ranknum", "trainable_tokens_original")
_METHOD_KEY = re.compile(r"(^|\.)(lora_|ia3_|vera_|lokr_|hada_|trainable_tokens_|prompt_)")


@dataclass
class AdapterParts:
    """Keys are those of PEFT's file."""

    name: str
    config: AdapterConfig
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # the method's own
    modules: dict[str, LazyTensor] = field(default_factory=dict)  # trained copies of whole modules
    borrowed: dict[str, bool] = field(default_factory=dict)  # base tensors to save too: is each indispensable?
    buffers: set[str] = field(default_factory=set)
    tied_copies: set[str] = field(default_factory=set)

    @property
    def targets(self) -> list[str]:
        """The modules that carry LoRA factors."""
        return sorted({base_name(key.rpartition(".lora_")[0]) for key in self.tensors if ".lora_" in key})

    def whole(self, parts: SplitWeights) -> list[LazyTensor]:
        """The whole tensors of the base model that it replaces on loading."""
        tensors = parts.tensors
        return [*self.modules.values(), *(tensors[name] for name in map(base_name, self.borrowed) if name in tensors)]


def base_name(key: str) -> str:
    return unwrapped(key.removeprefix(PEFT_PREFIX))


def _lost(key: str, config: AdapterConfig) -> ModelError:
    return ModelError(
        f"{key} belongs to the adapter of {config.origin}, but was frozen, and neither the checkpoint nor the "
        "adapter's saved weights hold it. Use --raw, or give --base a model that has it."
    )


def _own_tensors(adapter: AdapterParts, weights: Mapping[AdapterName, Weight]) -> None:
    for parsed, weight in weights.items():
        key = PEFT_PREFIX + parsed.key
        if weight.tensor is None or parsed.attribute in _NOT_SAVED:
            continue
        if parsed.attribute in ("vera_A", "vera_B"):  # shared by all layers
            key = f"base_model.{parsed.attribute}"
        elif parsed.attribute == "trainable_tokens_delta" and weight.tied_to:
            adapter.tied_copies.add(key)
        (adapter.modules if parsed.attribute == "modules_to_save" else adapter.tensors)[key] = weight.tensor
        if weight.role is Role.BUFFER:
            adapter.buffers.add(key)


def _borrow(adapter: AdapterParts, weights: Mapping[AdapterName, Weight], parts: SplitWeights) -> None:
    document = adapter.config.document
    targets = {parsed.module for parsed in weights if parsed.attribute != "modules_to_save"}
    bias = str(document.get("bias") or "none")
    for name, wrapped in parts.wrapped.items():
        if name.endswith(".bias") and (bias == "all" or (bias.endswith("_only") and name[:-5] in targets)):
            adapter.borrowed[PEFT_PREFIX + wrapped] = True
    if not document.get("trainable_token_indices") and adapter.config.method != "TRAINABLE_TOKENS":
        for module in sorted(targets):
            if module.rpartition(".")[2] in _EMBEDDINGS and document.get("target_modules") != "all-linear":
                adapter.borrowed[f"{PEFT_PREFIX}{module}.base_layer.weight"] = False


def _rescue(adapter: AdapterParts, parts: SplitWeights) -> None:
    """Take from the trainer's own adapter file what was frozen, and so left out of the checkpoint.

    A frozen `lora_A`, or embeddings that were resized before training, exist nowhere else.
    """
    entry = find_entry(adapter.config.origin.parent, ADAPTER_ENTRIES) if adapter.config.in_checkpoint else None
    saved = read_weights(entry) if entry else {}
    same_adapter = adapter.tensors.keys() - adapter.tied_copies <= saved.keys()
    for key, tensor in saved.items():
        name = base_name(key)
        if key in adapter.tensors or key in adapter.modules or ".modules_to_save." in key:
            continue
        if _METHOD_KEY.search(key):
            if same_adapter and not tensor.numel:
                raise _lost(key, adapter.config)
            if same_adapter:
                adapter.tensors[key] = tensor
            continue
        if ".original_module." not in key:
            adapter.borrowed[key] = ".base_layer." not in key
        if tensor.numel and not (name in parts.base and parts.base[name].tensor):
            parts.base[name] = Weight(tensor, Role.FROZEN, tensor.dtype)
            parts.wrapped[name] = key.removeprefix(PEFT_PREFIX)


def gather_adapter(name: str, config: AdapterConfig, parts: SplitWeights, rescue: bool) -> AdapterParts:
    adapter, weights = AdapterParts(name, config), parts.adapters[name]
    if any(parsed.attribute == "prompt_encoder" for parsed in weights):
        from zero2hf.models.peft.prompts import prompt_embeddings

        encoder = {parsed.rest[1:]: w.tensor for parsed, w in weights.items() if not parsed.owner and w.tensor}
        adapter.tensors[PROMPT_KEY] = prompt_embeddings(config, encoder)
        weights = {parsed: weight for parsed, weight in weights.items() if parsed.attribute != "prompt_encoder"}
        _own_tensors(adapter, weights)
        adapter.modules = {key.replace(PEFT_PREFIX, "base_model.", 1): t for key, t in adapter.modules.items()}
        return adapter
    _own_tensors(adapter, weights)
    _borrow(adapter, weights, parts)
    if rescue:
        _rescue(adapter, parts)
    for parsed, weight in weights.items():
        key = PEFT_PREFIX + parsed.key
        if weight.tensor is None and parsed.attribute not in _NOT_SAVED and key not in adapter.tensors:
            raise _lost(key, config)
    return adapter


def _prune_adalora(tensors: dict[str, LazyTensor], document: dict[str, Any], name: str) -> None:
    """Training masks the ranks that it gives up; PEFT saves only those that are left."""
    for pattern, kept in (document.get("rank_pattern") or {}).items():
        module = PEFT_PREFIX + pattern.removesuffix(f".{name}").removesuffix(".lora_E")
        ranks = [index for index, keep in enumerate(kept) if keep]
        for key, axis in ((f"{module}.lora_A", 0), (f"{module}.lora_B", 1), (f"{module}.lora_E", 0)):
            if key in tensors and tensors[key].shape[axis] == len(kept):
                tensors[key] = take(tensors[key], axis, ranks)


def adapter_tensors(
    adapter: AdapterParts, base: Mapping[str, LazyTensor], dtype: DType, forced: DType | None
) -> Tensors:
    """`base` has the base model's tensors under their training names."""
    own = {key: tensor for key, tensor in adapter.tensors.items() if key not in adapter.tied_copies}
    if adapter.config.method == "ADALORA":
        _prune_adalora(own, adapter.config.document, adapter.name)
    whole = dict(adapter.modules)
    for key, indispensable in adapter.borrowed.items():
        if base_name(key) in base:
            whole.setdefault(key, base[base_name(key)])
        elif indispensable:
            raise _lost(key, adapter.config)
    dtypes = dict.fromkeys(own, forced or FLOAT32) | dict.fromkeys(whole, forced or dtype)
    return Tensors(own | whole, adapter.buffers, dtypes=dtypes)
