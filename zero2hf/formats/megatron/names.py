"""What Megatron calls a tensor.

Within zero2hf a tensor has the name that the local layer spec gives it on a single rank. The language model of a
multimodal one goes without its prefix.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from zero2hf.errors import CheckpointError
from zero2hf.tensors import LazyTensor

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
OUTPUT_BIAS = "output_layer.bias"
UNJOINED = ".tp_rank_"  # and a number: one rank's slice of a tensor for which there is no rule
EXTRA_STATE = "._extra_state"
LANGUAGE = "language_model."
VISION = ("vision_model.", "vision_projection.")
LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
ANY_LAYER = re.compile(r"((?:vision_model\.)?decoder\.layers)\.(\d+)\.(.+)")
EXPERT = re.compile(r"(.*\.experts)\.local_experts\.(\d+)\.(.+)")

# Transformer Engine folds a norm into the linear module that follows it.
_FOLDED = {
    "input_layernorm": "self_attention.linear_qkv",
    "pre_mlp_layernorm": "mlp.linear_fc1",
    "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
    "self_attention.kv_layernorm": "self_attention.linear_kv_up_proj",
}
_NORM = re.compile(rf"(.*)\.({'|'.join(map(re.escape, _FOLDED))})\.(weight|bias)")


def layers_in(names: Iterable[str]) -> set[int]:
    return {int(match[1]) for match in map(LAYER.fullmatch, names) if match}


def vocabulary_in(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """Those with a row for each token. A critic or reward model has another head in place of the output layer."""
    rows = tensors[EMBEDDING].shape[:1] if EMBEDDING in tensors else None
    return [name for name in (EMBEDDING, OUTPUT, OUTPUT_BIAS) if name in tensors and tensors[name].shape[:1] == rows]


def in_layer(layer: int, rest: str) -> str:
    return f"decoder.layers.{layer}.{rest}"


def of_expert(experts: str, number: int, rest: str) -> str:
    return f"{experts}.local_experts.{number}.{rest}"


def with_prefix(name: str, multimodal: bool) -> str:
    return LANGUAGE + name if multimodal and not name.startswith(VISION) else name


def without_prefix(key: str, multimodal: bool) -> str:
    if multimodal and not key.startswith((LANGUAGE, *VISION)):
        raise CheckpointError(
            f"{key} belongs neither to the language model nor to the vision tower or its projector, so no rule says "
            "how it is spread over ranks. Use the tools of the code that saved it."
        )
    return key.removeprefix(LANGUAGE)


def unfolded(name: str) -> str:
    for norm, linear in _FOLDED.items():
        name = name.replace(f".{linear}.layer_norm_", f".{norm}.")
    return name


def folded(name: str) -> str:
    """Transformer Engine's name for a norm that it folds."""
    norm = _NORM.fullmatch(name)
    return f"{norm[1]}.{_FOLDED[norm[2]]}.layer_norm_{norm[3]}" if norm else name


def folds(name: str, names: Collection[str], local_keys: bool = False) -> bool:
    """Whether Transformer Engine folds one of `names`; with `local_keys`, the local spec in its `torch_dist` keys.

    That spec borrows the folded names even before experts, and none under latent attention.
    """
    if not (norm := _NORM.fullmatch(name)):
        return False
    if local_keys:
        return "." not in norm[2] and f"{norm[1]}.self_attention.linear_qkv.weight" in names
    return f"{norm[1]}.{_FOLDED[norm[2]]}.weight" in names
