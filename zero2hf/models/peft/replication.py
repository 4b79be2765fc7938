"""LoRA's `layer_replication`: the model that is trained repeats some of its base's layers.

An exported model always has the repeated layers, so an adapter beside it no longer asks for them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from zero2hf.core.model import Document
from zero2hf.tensors import LazyTensor

_IN_LAYER = re.compile(r"((?:.*?\.)??(?:layers|layer|h)\.)(\d+)(\..+)")  # the lists that PEFT can replicate
_DEPTH_KEYS = ("num_hidden_layers", "n_layer")


def _sources(adapter_config: Document) -> list[int]:
    """For each layer of the trained model, the base's layer that it repeats."""
    return [layer for start, end in adapter_config.get("layer_replication") or () for layer in range(start, end)]


def replicated_config(adapter_config: Document, model_config: Document) -> Document:
    """The trained model's config, from its own or from its base's."""
    sources = _sources(adapter_config)
    if not sources:
        return model_config
    changes: Document = {key: len(sources) for key in _DEPTH_KEYS if key in model_config}
    kinds = model_config.get("layer_types") or ()
    if max(sources) < len(kinds):  # PEFT leaves this list as the base has it
        changes["layer_types"] = [kinds[layer] for layer in sources]
    return model_config | changes


def replicated_layers(adapter_config: Document, base: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The base's tensors under the numbers of the trained model's layers."""
    sources = _sources(adapter_config)
    tensors = {}
    for name, tensor in base.items():
        if sources and (match := _IN_LAYER.fullmatch(name)):
            places = [place for place, layer in enumerate(sources) if layer == int(match[2])]
            tensors.update({f"{match[1]}{place}{match[3]}": tensor for place in places})
        else:
            tensors[name] = tensor
    return tensors
