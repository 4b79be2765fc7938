"""Tensors that a model seems to lack, as far as can be told without a family."""

from __future__ import annotations

from collections.abc import Iterator

from zero2hf.errors import CheckpointError
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.state import State
from zero2hf.text import some

# With these, layers differ in more than having experts or not.
_HETEROGENEOUS = (
    "heterogeneous_layers_config_path",
    "hybrid_override_pattern",
    "hybrid_layer_pattern",
    "linear_attention_freq",
)


def _lacking_in_layers(state: State) -> Iterator[str]:
    layers: dict[int, set[str]] = {}
    for layer in filter(None, map(names.LAYER.fullmatch, state.tensors)):
        layers.setdefault(int(layer[1]), set()).add(layer[2])
    kinds: dict[bool, list[int]] = {}
    for number, held in layers.items():
        kinds.setdefault(any(".experts." in name for name in held), []).append(number)
    experts = state.args.get("num_experts")
    for numbers in kinds.values():
        expected = {name for number in numbers for name in layers[number]}
        parts = {(expert[1], expert[3]) for expert in map(names.EXPERT.fullmatch, expected) if expert}
        if isinstance(experts, int) and experts <= len(state.tensors):
            expected.update(names.of_expert(block, n, rest) for block, rest in parts for n in range(experts))
        yield from (names.in_layer(number, name) for number in numbers for name in sorted(expected - layers[number]))


def require_no_gaps(state: State, where: object) -> None:
    ends = ["decoder.final_layernorm.weight"]
    ends += [names.OUTPUT] if state.args.get("untie_embeddings_and_output_weights") else []
    lacking = [name for name in ends if name not in state.tensors]
    lacking += [] if any(map(state.args.get, _HETEROGENEOUS)) else _lacking_in_layers(state)
    if lacking:
        raise CheckpointError(
            f"{where} has no {some(lacking)}, which its arguments and its other layers call for. Use another step: "
            "Megatron's trainer may load per-rank files all the same, and leave it random."
        )
