"""Asks PEFT what it saves of an adapter, and under which keys.

PEFT's saving looks only at a model's structure, so it is given an outline that is made from the checkpoint's
names. That needs neither the base model nor the method's initialisation, which may take hours.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING, PEFT_TYPE_TO_TUNER_MAPPING
from peft.tuners.tuners_utils import BaseTunerLayer

from zero2hf.models.adapter_names import DEFAULT, PEFT_PREFIX, TUNER_PREFIX, AdapterName
from zero2hf.models.peft.configs import AdapterConfig
from zero2hf.tensors import FLOAT32, Computed, DType, LazyTensor


def attribute_prefix(method: str) -> str | None:
    """How the attributes that a method adds to a layer begin. PEFT's `vera_lambda_` would omit `vera_A`."""
    prefix: str | None = PEFT_TYPE_TO_PREFIX_MAPPING.get(method)
    return prefix and prefix.removesuffix("lambda_")


class _Layer(torch.nn.Module, BaseTunerLayer):  # type: ignore[misc]
    """A layer with adapters, in the outline of a model."""


class _Outline(torch.nn.Module):
    """As much of a `PeftModel` as `get_peft_model_state_dict` looks at."""

    get_prompt_embedding_to_save = peft.PeftModel.get_prompt_embedding_to_save

    def __init__(self, adapter: str, settings: Any) -> None:
        super().__init__()
        self.adapter, self.peft_config = adapter, {adapter: settings}

    def add_attribute(self, owner: str, attribute: str) -> None:
        module: Any = self
        *parents, layer = owner.removesuffix(".").split(".")
        for name, kind in (*((parent, torch.nn.Module) for parent in parents), (layer, _Layer)):
            if name not in module._modules:
                module._modules[name] = kind()
            module = module._modules[name]
        module.__class__ = _Layer  # it may have been made as the parent of another layer
        module._modules[attribute] = torch.nn.Module()

    def saved(self, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = peft.get_peft_model_state_dict(
            self, state, self.adapter, save_embedding_layers=False
        )
        return tensors


class _Recorder(torch.overrides.TorchFunctionMode):
    """Follows what PEFT computes from one tensor as it saves, such as VB-LoRA's largest logits."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[torch.Tensor, LazyTensor]] = {}  # holding a tensor keeps its id unique

    def stand_in(self, tensor: LazyTensor) -> torch.Tensor:
        meta = torch.empty(tensor.shape, dtype=tensor.dtype.as_torch, device="meta")
        self._known[id(meta)] = meta, tensor
        return meta

    def lazy(self, meta: torch.Tensor) -> LazyTensor:
        return self._known[id(meta)][1]

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        def outputs(tensor: torch.Tensor) -> Any:
            return func(tensor, *args[1:], **(kwargs or {}))

        def replay(index: int, tensor: torch.Tensor) -> Any:
            return _as_tuple(outputs(tensor))[index]

        if not args or id(args[0]) not in self._known:
            return func(*args, **(kwargs or {}))
        result = outputs(args[0])
        for index, meta in enumerate(_as_tuple(result)):
            if isinstance(meta, torch.Tensor) and id(meta) not in self._known:
                computed = Computed(DType.of(meta.dtype), meta.shape, partial(replay, index), self.lazy(args[0]))
                self._known[id(meta)] = meta, computed
        return result


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _asking_peft(config: AdapterConfig, question: Callable[[], dict[str, LazyTensor]]) -> dict[str, LazyTensor]:
    try:
        return question()
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        problem = f"PEFT {peft.__version__} cannot save these tensors as {config.method} ({error!r:.200})"
        raise config.misfit(problem) from error


def saved_tensors(
    adapter: str, config: AdapterConfig, tensors: Mapping[AdapterName, LazyTensor]
) -> dict[str, LazyTensor]:
    """The file's content, for a method that adds its tensors to the model's layers."""
    outline, recorder, state = _Outline(adapter, config.for_peft()), _Recorder(), {}
    is_injected = all(name.owner for name in tensors)
    for name, tensor in tensors.items():
        owner = PEFT_PREFIX + name.owner if name.owner else TUNER_PREFIX
        outline.add_attribute(owner, name.attribute)
        state[owner + name.tail] = recorder.stand_in(tensor)
        if is_injected and config.document.get("save_projection"):  # only the layers hold the shared projections
            state.setdefault(TUNER_PREFIX + name.tail, state[owner + name.tail])

    def ask() -> dict[str, LazyTensor]:
        with recorder:
            return {key: recorder.lazy(meta) for key, meta in outline.saved(state).items()}

    return _asking_peft(config, ask)


def _prompt_encoder(config: AdapterConfig) -> Any:
    """An encoder on the meta device, made without the tokenizer, embeddings or files that initialise it."""
    kind = PEFT_TYPE_TO_TUNER_MAPPING[config.for_peft().peft_type]
    with torch.device("meta"):
        if "word_embeddings" not in inspect.signature(kind).parameters:
            return kind(config.for_peft(inference_mode=False)).eval()
        start = {"prompt_tuning_init": "RANDOM"} if "prompt_tuning_init" in config.document else {}
        settings = config.for_peft(inference_mode=True, **start)
        settings.token_dim = config.document.get("token_dim")  # CPT's config forgets it
        return kind(settings, None).eval()


def prompt_encoder_names(config: AdapterConfig) -> set[str]:
    try:
        return set(_prompt_encoder(config).state_dict())
    except (KeyError, TypeError, ValueError) as error:
        raise config.misfit(f"it describes no prompt encoder ({error!r:.200})") from error


def saved_prompts(config: AdapterConfig, weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The file's content for prompt learning, which saves the output of its encoder rather than the weights."""
    settings = config.for_peft(inference_mode=False)

    def save(*values: torch.Tensor) -> dict[str, torch.Tensor]:
        encoder = _prompt_encoder(config)
        encoder.load_state_dict({name: value.float() for name, value in zip(weights, values, strict=True)}, assign=True)
        outline: Any = _Outline(DEFAULT, settings)
        outline.prompt_encoder = {DEFAULT: encoder}
        outline.prompt_tokens = {
            DEFAULT: torch.arange(settings.num_virtual_tokens * settings.num_transformer_submodules)
        }
        with torch.no_grad():
            return {key: tensor.detach() for key, tensor in outline.saved({}).items()}

    def one(key: str, *values: torch.Tensor) -> torch.Tensor:
        return save(*values)[key]

    def ask() -> dict[str, LazyTensor]:
        trial = save(*(torch.empty(tensor.shape) for tensor in weights.values()))
        return {key: Computed(FLOAT32, each.shape, partial(one, key), *weights.values()) for key, each in trial.items()}

    return _asking_peft(config, ask)
