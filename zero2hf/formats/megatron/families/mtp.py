"""Multi-token prediction layers. DeepSeek-V3 and GLM-4.5 store them as further layers, which servers load."""

from __future__ import annotations

import re
from collections.abc import Iterable

from zero2hf.core.model import Document
from zero2hf.engine.compare import same_values
from zero2hf.formats.base import Named
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.families.family import Family

COUNT = "num_nextn_predict_layers"
MODEL_TYPES = ("deepseek_v3", "glm4_moe")
_LAYER = re.compile(r"mtp\.layers\.(\d+)\.(?:(transformer_layer|mtp_model_layer)\.)?(.+)")
_HF_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_SHARED = ("embed_tokens.weight", "shared_head.head.weight")
_OWN = {
    "enorm.weight": "enorm.weight",
    "hnorm.weight": "hnorm.weight",
    "eh_proj.weight": "eh_proj.weight",
    "final_layernorm.weight": "shared_head.norm.weight",
}


def promised_by(config: Document) -> int:
    count = config.get(COUNT, config.get("num_mtp_layers"))
    return count if isinstance(count, int) else 0


def count_in(tensors: Iterable[str]) -> int:
    return len({match[1] for match in map(_LAYER.fullmatch, tensors) if match})


def _in_decoder(match: re.Match[str], layers: int) -> str:
    return names.in_layer(layers + int(match[1]), match[3])


def is_known(name: str, family: Family) -> bool:
    match = _LAYER.fullmatch(name) if family.model_type in MODEL_TYPES else None
    return bool(match and (family.parts_of(_in_decoder(match, 0)) if match[2] else match[3] in _OWN))


def parts_of(name: str, family: Family, args: Args) -> list[str]:
    """The Hugging Face tensors that a known one holds."""
    match = _LAYER.fullmatch(name)
    assert match
    if match[2]:
        return family.parts_of(_in_decoder(match, args["num_layers"]))
    return [f"model.layers.{args['num_layers'] + int(match[1])}.{_OWN[match[3]]}"]


def unfused(tensors: Named, family: Family, args: Args) -> tuple[Named, dict[str, str]]:
    """The tensors under Hugging Face's names, and Megatron's name for each. Raises `ValueError`."""
    values: Named = {}
    origins: dict[str, str] = {}
    for name, tensor in tensors.items():
        match = _LAYER.fullmatch(name)
        assert match
        parts = family.split(_in_decoder(match, args["num_layers"]), tensor, args) if match[2] else [tensor]
        for target, part in zip(parts_of(name, family, args), parts, strict=True):
            values[target], origins[target] = part, name
    for number in range(count_in(tensors)):
        if lacking := [name for own in _OWN if (name := f"mtp.layers.{number}.{own}") not in tensors]:
            raise ValueError(f"{lacking[0]} is missing")
    return values, origins


def shared_copies(count: int, args: Args) -> dict[str, str]:
    """Each such layer repeats the embedding and the output layer: its names for them, and the model's."""
    head = "lm_head.weight" if args["untie_embeddings_and_output_weights"] else "model.embed_tokens.weight"
    shared = dict(zip(_SHARED, ("model.embed_tokens.weight", head), strict=True))
    layers = range(args["num_layers"], args["num_layers"] + count)
    return {f"model.layers.{layer}.{name}": source for layer in layers for name, source in shared.items()}


def holders(tensors: Iterable[str], family: Family, config: Document) -> dict[str, str | None]:
    """The Hugging Face tensors of such layers, each with the Megatron tensor that holds it; `None` for a copy."""
    count = promised_by(config) if family.model_type in MODEL_TYPES else 0
    first = config.get("num_hidden_layers")
    found: dict[str, str | None] = {}
    own: dict[str, str | None] = {theirs: ours for ours, theirs in _OWN.items()} | dict.fromkeys(_SHARED)
    for match in filter(None, map(_HF_LAYER.fullmatch, tensors)):
        if isinstance(first, int) and 0 <= (number := int(match[1]) - first) < count:
            if layer := names.LAYER.fullmatch(family.holder_of(match[0]) or ""):
                found[match[0]] = f"mtp.layers.{number}.transformer_layer.{layer[2]}"
            elif match[2] in own:
                found[match[0]] = own[match[2]] and f"mtp.layers.{number}.{own[match[2]]}"
    return found


def fused(tensors: Named, held: dict[str, str | None], model: Named, family: Family, args: Args) -> Named:
    """The other way from `unfused`, for a Megatron `model` that lacks them yet. Raises `ValueError` and `KeyError`."""
    result = {}
    for holder in dict.fromkeys(filter(None, held.values())):
        result[holder] = family.fuse(holder, [tensors[name] for name in parts_of(holder, family, args)], args)
    last = names.in_layer(args["num_layers"] - 1, "")  # Megatron builds each like this one
    layer = {name.removeprefix(last): tensor for name, tensor in model.items() if name.startswith(last)}
    for number in range(count_in(result)):
        own = {f"mtp.layers.{number}.{name}" for name in _OWN}
        if lacking := sorted(own - result.keys()):
            raise KeyError(lacking[0])
        for rest, like in layer.items():
            if result[f"mtp.layers.{number}.transformer_layer.{rest}"].shape != like.shape:
                raise ValueError(f"{rest} has another shape than in the last layer")
    for name, shared in shared_copies(count_in(result), args).items():
        if name in tensors and not same_values(tensors[name], tensors[shared]):
            raise ValueError(f"{name} differs from {shared}, which Megatron uses in its place")
    return result
