"""LoRA as a pipeline's `load_lora_weights` takes it: one file, with the adapter's config in its header."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path

from zero2hf.containers.hf_weights import LORA_FILE
from zero2hf.containers.safetensors_file import read_metadata
from zero2hf.core.model import Adapter, Document, Tensors
from zero2hf.filesystems.files import is_file, parse_json

_CONFIG_KEY = "lora_adapter_metadata"
_PEFT_PREFIX = "base_model.model."
_DENOISERS = ("transformer.", "unet.")
_UNET_MODULES = re.compile(r"\.(down_blocks|mid_block|up_blocks)\.")
_DIFFUSERS_MODULES = re.compile(r"\.(to_[qkv]|to_qkv|to_out\.0|add_[qkv]_proj|(ff|ffn|\w+_mlp)\.net\.\d)\.")
# The header becomes the arguments of `LoraConfig`, so an older PEFT fails on any setting that it does not know.
_BOOKKEEPING = frozenset(
    {"auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_type", "peft_version"}
    | {"megatron_core", "qalora_group_size", "runtime_config"}
)


def is_for_diffusers(adapter: Adapter) -> bool:
    """For an adapter whose model is unknown: whether PEFT's record or the names of its modules say so."""
    if library := (adapter.config.get("auto_mapping") or {}).get("parent_library"):
        return str(library).startswith("diffusers")
    return not adapter.config.get("task_type") and any(map(_DIFFUSERS_MODULES.search, adapter.tensors.values))


def component_of(class_name: str | None, keys: Iterable[str]) -> str:
    """What a pipeline calls the model, which is how the keys of its LoRA begin."""
    is_unet = "unet" in class_name.lower() if class_name else any(map(_UNET_MODULES.search, keys))
    return "unet" if is_unet else "transformer"


def lora_file(adapter: Adapter, component: str) -> Tensors | None:
    """`None` for an adapter of which `load_lora_weights` would refuse, or drop, a part."""
    source = adapter.tensors
    if adapter.config.get("peft_type") != "LORA" or not all(".lora_" in key for key in source.values):
        return None
    settings = {
        f"{component}.{key}": value
        for key, value in adapter.config.items()
        if key not in _BOOKKEEPING and (value or key == "lora_alpha")
    }
    keys = {key: f"{component}.{key.removeprefix(_PEFT_PREFIX)}" for key in source.values}
    return Tensors(
        {keys[key]: tensor for key, tensor in source.values.items()},
        dtypes={keys[key]: dtype for key, dtype in source.dtypes.items()},
        metadata={_CONFIG_KEY: json.dumps(settings, indent=2)},  # not sorted: the first pattern to match counts
    )


def saved_lora_config(folder: Path) -> Document | None:
    """The adapter's config, if a training script left its LoRA file in `folder` and recorded one there."""
    path = folder / LORA_FILE
    if not is_file(path) or not (text := read_metadata(path).get(_CONFIG_KEY)):
        return None
    settings = parse_json(path, text.encode())
    for prefix in (*_DENOISERS, ""):
        if f"{prefix}r" in settings:
            own = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
            return {"peft_type": "LORA"} | own
    return None
