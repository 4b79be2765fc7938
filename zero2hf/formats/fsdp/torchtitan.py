"""torchtitan's own models under transformers' names: Llama 3, Qwen3 and Qwen3-MoE."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from zero2hf.core.checkpoint import without_wrappers
from zero2hf.core.model import Document
from zero2hf.engine.compare import same_values
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import read_json
from zero2hf.tensors import Constant, LazyTensor, permute, reshape, select

# Whether the family rotates neighbouring pairs of a head's rows, where transformers rotates its two halves.
_INTERLEAVED = {"llama": True, "mistral": True, "qwen3": False, "qwen3_moe": False}
_OUTER = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "lm_head": "lm_head",
}
_IN_LAYER = {
    **{f"attention.w{letter}": f"self_attn.{letter}_proj" for letter in "qkvo"},
    **{f"attention.qkv_linear.w{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.w2": "mlp.down_proj",
    "moe.router.gate": "mlp.gate",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_HEADS = {"self_attn.q_proj": "num_attention_heads", "self_attn.k_proj": "num_key_value_heads"}
_LAYER = re.compile(r"layers\.(\d+)\.(.+)")
_EXPERTS = re.compile(r"moe\.(?:experts|routed_experts\.inner_experts)\.(w[123])(?:_[A-Z]{3})?")
_EXPERT_BIAS = re.compile(r"moe\.expert_bias(_E)?")
_COMPUTED = re.compile(r"freqs_cis|rope_cache|rope\.cache|layers\.\d+\.moe\.tokens_per_expert(_E)?")


def has_its_names(names: Collection[str]) -> bool:
    plain = set(map(without_wrappers, names))
    return "layers.0.attention_norm.weight" in plain and "layers.0.attention.wo.weight" in plain


def _halves_apart(name: str, tensor: LazyTensor, heads: object, origin: Path) -> LazyTensor:
    """Within each head, the even rows and then the odd ones."""
    rows = tensor.shape[0] if tensor.shape else 0
    if not isinstance(heads, int) or heads < 1 or not rows or rows % (2 * heads):
        raise ModelError(
            f"The {rows} rows of {name} do not make the {heads!s:.20} heads that {origin} gives. "
            "Give --config the config of the model that was trained."
        )
    pairs = reshape(tensor, (heads, rows // heads // 2, 2, tensor.numel // rows))
    return reshape(permute(pairs, 0, 2, 1, 3), tensor.shape)


def _translated(name: str, tensor: LazyTensor, config: Document, origin: Path) -> Iterator[tuple[str, LazyTensor]]:
    """What has no counterpart keeps its name, so that matching the model accounts for it."""
    module, _, leaf = name.rpartition(".")
    if not (layer := _LAYER.fullmatch(name)):
        yield f"{_OUTER[module]}.{leaf}" if module in _OUTER else name, tensor
        return
    prefix, inner = f"model.layers.{layer[1]}.", layer[2]
    if (experts := _EXPERTS.fullmatch(inner)) and len(tensor.shape) == 3:
        projection = _IN_LAYER[f"feed_forward.{experts[1]}"].removeprefix("mlp.")
        for expert in range(tensor.shape[0]):
            yield f"{prefix}mlp.experts.{expert}.{projection}.weight", select(tensor, expert)
    elif _EXPERT_BIAS.fullmatch(inner):
        if not same_values(tensor, Constant(tensor.dtype, tensor.shape)):
            raise ModelError(
                f"{name} is not zero, and transformers' {config['model_type']} has no such bias, so it would route "
                "tokens to other experts than training did. Keep the checkpoint, or use --raw for the bare state dict."
            )
    elif own := _IN_LAYER.get(inner.rpartition(".")[0]):
        if own in _HEADS and _INTERLEAVED[config["model_type"]]:
            tensor = _halves_apart(name, tensor, config.get(_HEADS[own]) or config.get("num_attention_heads"), origin)
        yield f"{prefix}{own}.{leaf}", tensor
    else:
        yield prefix + inner, tensor


def to_transformers(tensors: Mapping[str, LazyTensor], origin: Path, tag: Path) -> dict[str, LazyTensor]:
    """No file records the family or the number of heads, so both come from the config at `origin`."""
    config = read_json(origin)
    if "auto_map" in config and str(config.get("model_type")) not in _INTERLEAVED:  # its own code has these names
        return dict(tensors)
    if str(config.get("model_type")) not in _INTERLEAVED:
        raise ModelError(
            f"{tag} has torchtitan's names, which are known for the model types {', '.join(_INTERLEAVED)}, but "
            f"{origin} says {config.get('model_type')!s:.50}. Give --config such a model's, or use --raw."
        )
    plain = {without_wrappers(name): tensor for name, tensor in tensors.items()}
    kept = (item for item in plain.items() if not _COMPUTED.fullmatch(item[0]))
    return dict(pair for name, tensor in kept for pair in _translated(name, tensor, config, origin))
