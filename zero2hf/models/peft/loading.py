"""Puts adapters on a real model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zero2hf.core.model import Adapter
from zero2hf.errors import ModelError
from zero2hf.libraries.skeleton import Read
from zero2hf.models.peft.adapters import PROMPT_KEY


def with_adapters(model: Any, adapters: Sequence[Adapter], read: Read) -> Any:
    for index, adapter in enumerate(adapters):
        import peft

        config = peft.PeftConfig.from_peft_type(**adapter.config)
        if index == 0:
            model = peft.get_peft_model(model, config, adapter.name)
        else:
            model.add_adapter(adapter.name, config)
        state = read(adapter.tensors)
        report = peft.set_peft_model_state_dict(model, state, adapter.name)
        if unexpected := [key for key in report.unexpected_keys if key != PROMPT_KEY]:  # that one is loaded apart
            raise ModelError(f"PEFT did not load {unexpected[0]}. Use convert, and load its output.")
    return model
