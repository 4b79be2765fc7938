"""The three forms in which a rank keeps its experts: to the sequential one, and back."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from zero2hf.containers.pickles.records import as_int
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import ExpertForm
from zero2hf.tensors import LazyTensor, join, permute, reshape, select

_NUMBERED = re.compile(r"(.*\.experts)\.(linear_fc[12]\.(?:weight|bias))(\d+)")
_BLOCK = re.compile(r"(.*\.experts)\.weight([12])")


def form_of_key(key: str) -> ExpertForm:
    return "numbered" if _NUMBERED.fullmatch(key) else "blocks" if _BLOCK.fullmatch(key) else "sequential"


def grouped_form(args: Args, layer_spec: str) -> ExpertForm:
    """What --moe-grouped-gemm builds."""
    return "blocks" if layer_spec == "local" or args.get("moe_use_legacy_grouped_gemm") else "numbered"


def as_sequential(key: str, tensor: LazyTensor, args: Args, experts: int) -> Iterator[tuple[str, LazyTensor]]:
    """`experts` is how many a rank has."""
    if numbered := _NUMBERED.fullmatch(key):
        yield names.of_expert(numbered[1], int(numbered[3]), numbered[2]), tensor
    elif block := _BLOCK.fullmatch(key):
        # Whatever shape the block claims, its memory holds one (in, out) matrix after another.
        hidden = as_int(args["hidden_size"])
        width = tensor.numel // (experts * hidden)
        matrices = reshape(tensor, (experts, hidden, width) if block[2] == "1" else (experts, width, hidden))
        for number in range(experts):
            matrix = permute(select(matrices, number), 1, 0)
            yield names.of_expert(block[1], number, f"linear_fc{block[2]}.weight"), matrix
    else:
        yield key, tensor


def _block(matrices: list[LazyTensor], is_fc1: bool) -> LazyTensor:
    turned = join([permute(matrix, 1, 0) for matrix in matrices])
    hidden = matrices[0].shape[1]
    return reshape(turned, (hidden, turned.numel // hidden)) if is_fc1 else turned


def in_form(tensors: Mapping[str, LazyTensor], form: ExpertForm) -> dict[str, LazyTensor]:
    """A rank's tensors, whose experts come in their order. Raises `ValueError`."""
    result: dict[str, LazyTensor] = {}
    blocks: dict[str, list[LazyTensor]] = {}
    for name, tensor in tensors.items():
        if form == "sequential" or not (expert := names.EXPERT.fullmatch(name)):
            result[name] = tensor
        elif form == "numbered":
            result[f"{expert[1]}.{expert[3]}{expert[2]}"] = tensor
        elif linear := re.fullmatch(r"linear_fc([12])\.weight", expert[3]):
            blocks.setdefault(f"{expert[1]}.weight{linear[1]}", []).append(tensor)
        else:
            raise ValueError(f"the local layer spec's grouped experts have no place for {name}")
    return result | {name: _block(matrices, name.endswith("1")) for name, matrices in blocks.items()}
