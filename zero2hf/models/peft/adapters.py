"""An adapter's tensors under the keys that PEFT would save them with."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zero2hf.core.checkpoint import Role, Weight
from zero2hf.core.model import Tensors
from zero2hf.errors import ModelError
from zero2hf.models.adapter_names import (
    MODULES_TO_SAVE,
    PEFT_PREFIX,
    PROMPT_ENCODER,
    TUNER_PREFIX,
    AdapterName,
    has_attribute,
    unwrapped,
)
from zero2hf.models.peft.configs import LORA_FAMILY, AdapterConfig
from zero2hf.models.training_names import SplitWeights
from zero2hf.tensors import FLOAT32, DType, LazyTensor, take

PROMPT_KEY = "prompt_embeddings"
_EMBEDDINGS = ("embed_tokens", "lm_head")  # PEFT saves their base weights when they are targets
FACTOR = re.compile(r"(.*\.lora_(?:embedding_)?)([AB])(\.weight)?")
_TOKENS = ".trainable_tokens_delta"
_NOT_SAVED = ("ranknum", "trainable_tokens_original")


@dataclass
class AdapterParts:
    """What goes into one adapter's file, under that file's keys."""

    name: str
    config: AdapterConfig
    tensors: dict[str, LazyTensor] = field(default_factory=dict)  # the method's own
    modules: dict[str, LazyTensor] = field(default_factory=dict)  # trained copies of whole modules
    borrowed: dict[str, bool] = field(default_factory=dict)  # base tensors to save too: is each indispensable?
    module_biases: dict[str, LazyTensor] = field(default_factory=dict)  # those of `modules`, under a second key
    buffers: set[str] = field(default_factory=set)
    tied_copies: set[str] = field(default_factory=set)
    is_copied: bool = False  # it was frozen, and `tensors` is all of the file that the trainer saved

    @property
    def targets(self) -> list[str]:
        """The modules that carry LoRA factors."""
        return sorted({base_name(key.rpartition(".lora_")[0]) for key in self.tensors if ".lora_" in key})

    @property
    def trained_tokens(self) -> dict[str, LazyTensor]:
        """The rows that replace some of a base tensor's, by that tensor's name."""
        keys = (key for key in self.tensors if key.endswith(_TOKENS))
        return {f"{base_name(key.removesuffix(_TOKENS))}.weight": self.tensors[key] for key in keys}

    @property
    def token_rows(self) -> dict[str, list[int]]:
        """The indices of `trained_tokens`."""
        document, trained = self.config.document, self.trained_tokens
        indices = document.get("trainable_token_indices") or document.get("token_indices") or []
        if not isinstance(indices, dict):
            return {name: list(indices) for name in trained}

        def rows_of(name: str) -> list[int]:
            tied = [name, *(other for other in trained if trained[other] is trained[name])]
            matches = (rows for each in tied for module, rows in indices.items() if each.endswith(f"{module}.weight"))
            return list(next(matches, []))

        return {name: rows_of(name) for name in trained}

    def share_tokens(self, ties: Iterable[Sequence[str]]) -> None:
        """Give tied weights the same trained tokens, as PEFT does when it loads a file, which holds them once."""
        trained = self.trained_tokens
        for tie in ties:
            if rows := next((trained[name] for name in tie if name in trained), None):
                others = (name.removesuffix(".weight") for name in tie if name not in trained)
                self.tensors |= {PEFT_PREFIX + module + _TOKENS: rows for module in others}

    @property
    def absent_factors(self) -> list[str]:
        """The keys of LoRA's factors whose partner is here, and which are not."""
        matches = filter(None, map(FACTOR.fullmatch, self.tensors))
        partners = (f"{match[1]}{'B' if match[2] == 'A' else 'A'}{match[3] or ''}" for match in matches)
        return [key for key in partners if key not in self.tensors]


def base_name(key: str) -> str:
    return unwrapped(key.removeprefix(PEFT_PREFIX))


def method_prefix(config: AdapterConfig) -> str | None:
    """How the attributes that hold the method's own tensors begin. `None` if PEFT does not know the method."""
    if config.is_prompt_learning:
        return PROMPT_ENCODER
    if config.method in LORA_FAMILY:
        return LORA_FAMILY[config.method]
    from zero2hf.models.peft.saving import attribute_prefix

    return attribute_prefix(config.method)


def is_method_key(key: str, config: AdapterConfig) -> bool:
    """Whether a key of an adapter's file is the method's own, rather than a tensor of the base model."""
    if config.is_prompt_learning:
        return "." not in key
    prefix = method_prefix(config)
    return prefix is not None and has_attribute(key, [prefix, LORA_FAMILY["TRAINABLE_TOKENS"]])


def _lost(key: str, config: AdapterConfig) -> ModelError:
    return ModelError(
        f"{key} belongs to the adapter of {config.origin}, but was frozen, and neither the checkpoint nor the "
        "adapter's saved weights hold it. Use --raw for the tensors that were trained."
    )


def _add_by_name(adapter: AdapterParts, name: AdapterName, weight: Weight) -> None:
    if weight.tensor is None or name.attribute in _NOT_SAVED:
        return
    if name.attribute == "trainable_tokens_delta" and weight.tied_to:
        adapter.tied_copies.add(name.key)
    if name.attribute == MODULES_TO_SAVE and name.rest.endswith(".bias"):
        tail = f"{MODULES_TO_SAVE}.bias" if name.rest == ".bias" else name.tail
        adapter.module_biases[PEFT_PREFIX + name.owner + tail] = weight.tensor
    (adapter.modules if name.attribute == MODULES_TO_SAVE else adapter.tensors)[name.key] = weight.tensor


def _add_as_peft_saves(adapter: AdapterParts, weights: Mapping[AdapterName, Weight]) -> None:
    from zero2hf.models.peft.saving import saved_tensors

    tensors = {name: weight.tensor for name, weight in weights.items() if weight.tensor}
    adapter.tensors |= saved_tensors(adapter.name, adapter.config, tensors)


def _add_prompts(adapter: AdapterParts, weights: Mapping[AdapterName, Weight], saved: Mapping[str, LazyTensor]) -> None:
    config = adapter.config
    encoder = {name.rest[1:]: weight.tensor for name, weight in weights.items() if weight.tensor}
    if encoder.keys() == {"embedding.weight"} and config.method in ("PROMPT_TUNING", "PREFIX_TUNING"):
        adapter.tensors[PROMPT_KEY] = encoder["embedding.weight"]
        return
    from zero2hf.models.peft.saving import prompt_encoder_names, saved_prompts

    expected = prompt_encoder_names(config)
    if not encoder.keys() < expected:
        adapter.tensors |= saved_prompts(config, encoder)
    elif PROMPT_KEY in saved and saved[PROMPT_KEY].numel:  # CPT and cartridges freeze a part of the encoder
        adapter.tensors |= {key: tensor for key, tensor in saved.items() if is_method_key(key, config)}
    else:
        raise _lost(f"{PROMPT_ENCODER}.{min(expected - encoder.keys())}", config)


def _borrow(adapter: AdapterParts, weights: Mapping[AdapterName, Weight], parts: SplitWeights) -> None:
    """Note the base's tensors that PEFT saves with the adapter: trained biases, and embeddings that are targets."""
    document = adapter.config.document
    targets = {name.module for name in weights if name.attribute != MODULES_TO_SAVE}
    bias = str(document.get("bias") or "none")
    for name, wrapped in parts.wrapped.items():
        module, _, leaf = name.rpartition(".")
        if leaf == "bias" and (bias == "all" or (bias.endswith("_only") and module in targets)):
            adapter.borrowed[PEFT_PREFIX + wrapped] = True
    if not document.get("trainable_token_indices") and adapter.config.method != "TRAINABLE_TOKENS":
        for module in sorted(targets):
            if module.rpartition(".")[2] in _EMBEDDINGS and document.get("target_modules") != "all-linear":
                adapter.borrowed[f"{PEFT_PREFIX}{module}.base_layer.weight"] = False


def _add_frozen(adapter: AdapterParts, saved: Mapping[str, LazyTensor]) -> None:
    """Take from the trainer's file what DeepSpeed's lack: a frozen `lora_A`, or SHiRA's indices."""
    if not adapter.tensors.keys() - adapter.tied_copies <= saved.keys():
        return  # the file of some other adapter
    for key, tensor in saved.items():
        if is_method_key(key, adapter.config) and key not in adapter.tensors:
            if tensor.numel:
                adapter.tensors[key] = tensor
            elif not adapter.config.is_computed_on_load(key):
                raise _lost(key, adapter.config)


def _add_frozen_base(adapter: AdapterParts, saved: Mapping[str, LazyTensor], parts: SplitWeights) -> None:
    """Take from the trainer's file the base's tensors that exist nowhere else, such as resized embeddings."""
    for key, tensor in saved.items():
        if is_method_key(key, adapter.config) or key in adapter.modules or f".{MODULES_TO_SAVE}." in key:
            continue
        if ".original_module." not in key:
            adapter.borrowed[key] = ".base_layer." not in key
        name = base_name(key)
        if tensor.numel and not (name in parts.base and parts.base[name].tensor):
            parts.base[name] = Weight(tensor, Role.FROZEN, tensor.dtype)
            parts.wrapped[name] = key.removeprefix(PEFT_PREFIX)


def _embeddings_in(copies: Sequence[AdapterParts]) -> dict[str, LazyTensor]:
    """PEFT may save resized embeddings only with a model's first adapter."""
    return {
        key: tensor
        for copy in copies
        if not copy.config.document.get(MODULES_TO_SAVE)
        for key, tensor in copy.tensors.items()
        if key.endswith(tuple(f".{module}.weight" for module in _EMBEDDINGS))
    }


def _require_whole(adapter: AdapterParts, weights: Mapping[AdapterName, Weight], has_file: bool) -> None:
    config = adapter.config
    for name, weight in weights.items():
        is_needed = name.attribute not in _NOT_SAVED and not config.is_computed_on_load(name.key)
        if is_needed and weight.tensor is None and name.key not in adapter.tensors:
            raise _lost(name.key, config)
    if config.document.get("mask_type", "random") != "random" and not has_file:  # loading can only draw random ones
        raise _lost("shira_indices", config)


def gather_adapter(
    name: str, config: AdapterConfig, parts: SplitWeights, rescue: bool, copies: Sequence[AdapterParts]
) -> AdapterParts:
    """With `rescue`, base tensors that the checkpoint lacks are added to `parts` from the trainer's files."""
    adapter, weights = AdapterParts(name, config), parts.adapters[name]
    saved = config.weights_beside() if config.in_checkpoint else {}
    own = {parsed: weight for parsed, weight in weights.items() if parsed.attribute != MODULES_TO_SAVE}
    for parsed, weight in weights.items():
        if parsed not in own or config.method in LORA_FAMILY:
            _add_by_name(adapter, parsed, weight)
    if config.is_prompt_learning:
        _add_prompts(adapter, own, saved)
        adapter.modules = {key.replace(PEFT_PREFIX, TUNER_PREFIX, 1): each for key, each in adapter.modules.items()}
        return adapter
    if config.method not in LORA_FAMILY:
        _add_as_peft_saves(adapter, own)
    _borrow(adapter, weights, parts)
    _add_frozen(adapter, saved)
    if rescue:
        _add_frozen_base(adapter, _embeddings_in(copies) | saved, parts)
    _require_whole(adapter, weights, has_file=bool(saved))
    buffers = {weight.tensor for weight in weights.values() if weight.role is Role.BUFFER}
    adapter.buffers = {key for key, tensor in (adapter.tensors | adapter.modules).items() if tensor in buffers}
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
    """All of the adapter's file. `base` has the base model's tensors under their training names."""
    if adapter.is_copied:
        return Tensors(adapter.tensors, dtypes=dict.fromkeys(adapter.tensors, forced) if forced else {})
    own = {key: tensor for key, tensor in adapter.tensors.items() if key not in adapter.tied_copies}
    if adapter.config.method == "ADALORA":
        _prune_adalora(own, adapter.config.document, adapter.name)
    whole = dict(adapter.modules)
    if adapter.config.document.get("bias") == "all":  # PEFT saves a trained module's bias under both its names
        whole |= adapter.module_biases
    for key, indispensable in adapter.borrowed.items():
        if base_name(key) in base:
            whole.setdefault(key, base[base_name(key)])
        elif indispensable:
            raise _lost(key, adapter.config)
    dtypes = dict.fromkeys(own, forced or FLOAT32) | dict.fromkeys(whole, forced or dtype)
    tensors = own | whole
    floats = {key: dtypes[key] for key, tensor in tensors.items() if tensor.dtype.castable}
    return Tensors(tensors, adapter.buffers, dtypes=floats)
