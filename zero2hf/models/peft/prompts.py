"""Prompt learning saves the output of its encoder, not the encoder's weights."""

from __future__ import annotations

from collections.abc import Mapping

import peft
import torch

from zero2hf.errors import ModelError
from zero2hf.models.peft.checks import peft_config
from zero2hf.models.peft.configs import AdapterConfig
from zero2hf.tensors import FLOAT32, Computed, LazyTensor

_ENCODERS = {"PREFIX_TUNING": peft.PrefixEncoder, "P_TUNING": peft.PromptEncoder}


def prompt_embeddings(config: AdapterConfig, weights: Mapping[str, LazyTensor]) -> LazyTensor:
    if config.method not in (*_ENCODERS, "PROMPT_TUNING"):
        raise ModelError(
            f"{config.origin}: the method {config.method} is not supported for a prompt encoder. Use --raw."
        )
    if weights.keys() == {"embedding.weight"}:
        return weights["embedding.weight"]
    settings = peft_config(config, inference_mode=False)
    try:
        with torch.device("meta"):
            encoder = _ENCODERS[config.method](settings).eval()
        expected = {name: tuple(tensor.shape) for name, tensor in encoder.state_dict().items()}
    except (KeyError, TypeError, ValueError):
        expected = {}
    if expected != {name: tensor.shape for name, tensor in weights.items()}:
        raise ModelError(
            f"{config.origin} does not describe the prompt encoder in the checkpoint. Check --adapter-config."
        )
    tokens = expected["embedding.weight"][0]
    width = settings.token_dim * (2 * settings.num_layers if config.method == "PREFIX_TUNING" else 1)

    def encode(*values: torch.Tensor) -> torch.Tensor:
        encoder.load_state_dict({name: value.float() for name, value in zip(weights, values, strict=True)}, assign=True)
        with torch.no_grad():
            output: torch.Tensor = encoder(torch.arange(tokens)[None])
        return output

    return Computed(FLOAT32, (tokens, width), encode, *weights.values())
