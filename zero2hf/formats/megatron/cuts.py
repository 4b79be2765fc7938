"""How Megatron cuts each kind of tensor over tensor-parallel ranks: joining the slices, and making them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from zero2hf.formats.megatron import names
from zero2hf.tensors import LazyTensor, join, narrow


class CutRule(Enum):
    """How a tensor is spread over tensor-parallel ranks."""

    COPIED = "copied"
    ROWS = "rows"
    COLUMNS = "columns"
    FC1 = "fc1"  # by rows; where the MLP is gated, each half apart
    LATENT = "latent"  # by rows, or copied, as the layer spec has it


_NAMES = {
    CutRule.ROWS: (
        r"(word_embeddings|output_layer|linear_qkv|linear_q_proj|_up_proj|eh_proj)\.(weight|bias)",
        r"core_attention\.softmax_offset",
        r"^(vision_model\.embedder|vision_projection\.encoder)\.(weight|bias)",
    ),
    CutRule.FC1: (r"linear_fc1\.(weight|bias)",),
    CutRule.COLUMNS: (r"(linear_proj|linear_fc2)\.weight",),
    CutRule.LATENT: (r"linear_(q|kv)_down_proj\.weight",),
    CutRule.COPIED: (
        r"(linear_proj|linear_fc2)\.bias|(norm|router|position_embeddings|fc[12]_latent_proj)\.(weight|bias)",
        r"router\.expert_bias|shared_experts\.gate_weight",
        r"^vision_model\.(class_token|mask_token|position_embeddings|(conv1|ln_pre|ln_post)\.(weight|bias))",
    ),
}
_PATTERNS = {rule: re.compile(f"(?:{'|'.join(patterns)})$") for rule, patterns in _NAMES.items()}


def rule_of(name: str, tensors: Mapping[str, LazyTensor]) -> CutRule | None:
    if name in (names.OUTPUT, names.OUTPUT_BIAS) and name not in names.vocabulary_in(tensors):
        return CutRule.COPIED if tensors[name].shape[:1] == (1,) else None  # one value cannot be cut
    return next((rule for rule, pattern in _PATTERNS.items() if pattern.search(name)), None)


class Cut(NamedTuple):
    """A rank holds its equal share of each of `sections` equal sections of an axis."""

    axis: int
    sections: int = 1

    def length(self, tensor: LazyTensor) -> int:
        return tensor.shape[self.axis] // self.sections

    def joined(self, slices: Sequence[LazyTensor]) -> LazyTensor:
        if self.sections == 1:
            return join(slices, self.axis)
        length = self.length(slices[0])
        starts = range(0, self.sections * length, length)
        return join([narrow(each, self.axis, start, length) for start in starts for each in slices], self.axis)

    def sliced(self, tensor: LazyTensor, rank: int, ranks: int) -> LazyTensor:
        length = self.length(tensor) // ranks
        starts = ((section * ranks + rank) * length for section in range(self.sections))
        return join([narrow(tensor, self.axis, start, length) for start in starts], self.axis)


def fc1_sections(name: str, tensors: Mapping[str, LazyTensor]) -> int:
    """The shapes tell, whole or sliced: the arguments speak only of the language model."""
    mlp = name.rpartition("linear_fc1.")[0]
    fc2 = tensors.get(f"{mlp}linear_fc2.weight")
    if fc2 is None or tensors[name].shape[:1] not in ((fc2.shape[-1],), (2 * fc2.shape[-1],)):
        raise ValueError(f"the shape of {name} fits no {mlp}linear_fc2.weight, so it is not known whether it is gated")
    return tensors[name].shape[0] // fc2.shape[-1]


def cut_of(name: str, tensors: Mapping[str, LazyTensor], whole_latents: bool) -> Cut | None:
    """`None` for a tensor that every rank has whole. Raises `ValueError` where there is no rule."""
    rule = rule_of(name, tensors)
    if rule is CutRule.COPIED or (rule is CutRule.LATENT and whole_latents):
        return None
    cut = Cut(0, fc1_sections(name, tensors)) if rule is CutRule.FC1 else Cut(int(rule is CutRule.COLUMNS))
    if rule is None or len(tensors[name].shape) <= cut.axis:
        raise ValueError(f"no rule says how {name} is cut over tensor-parallel ranks")
    return cut
