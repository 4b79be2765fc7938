"""Which `_extra_state` entries the output needs, and what the source has for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from zero2hf.containers.torch_records import as_tensor, is_tensor
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.state import Passthrough, State

_OF_OUTPUT = f"output_layer{names.EXTRA_STATE}"


def _expected(stored_names: Iterable[str], layer_spec: str) -> Iterator[str]:
    """The modules whose state a model asks for. Transformer Engine's norms and attention have one too."""
    for name in stored_names:
        module, _, kind = name.rpartition(".")
        leaf = module.rpartition(".")[2]
        is_linear = leaf.startswith("linear_") or leaf == "eh_proj"
        if kind == "weight" and (is_linear or (layer_spec == "te" and leaf.endswith("norm"))):
            yield module + names.EXTRA_STATE
        if kind == "weight" and leaf == "linear_proj" and layer_spec == "te":
            yield f"{module.removesuffix(leaf)}core_attention{names.EXTRA_STATE}"


def _is_empty(value: object) -> bool:
    return value is None or (is_tensor(value) and 0 in as_tensor(value).shape)


class ExtraStates:
    """Transformer Engine keeps FP8 scales there. It reduces them over TP ranks, so any rank's stand for all."""

    def __init__(self, state: State, stored_names: Iterable[str], layer_spec: str, per_rank: bool) -> None:
        self._found = state.read_extra_states()
        self._used: set[str] = set()
        expected = list(_expected(stored_names, layer_spec))
        own = [key for key in self._found if ".experts." not in key] if layer_spec == state.layer_spec else []
        # A rank's file is loaded strictly, so it gets just the keys that the same layer spec saved before.
        others = [key for key in expected if ".experts." in key or not (own and per_rank)]
        keys = dict.fromkeys((*own, *others))
        if not per_rank:
            keys.pop(_OF_OUTPUT, None)
        elif not own or state.format != "torch":
            keys[_OF_OUTPUT] = None
        self.keys = list(keys)

    def of(self, key: str, rank: tuple[int, int] = (0, 0)) -> Passthrough:
        by_rank = self._found.get(key, {})
        self._used.add(key)
        nearest = min(by_rank, key=lambda had: (had[1] != rank[1], had[0] != rank[0], had), default=None)
        return by_rank[nearest] if nearest else Passthrough(None)

    def left_behind(self) -> list[str]:
        unused = ((key, values.values()) for key, values in self._found.items() if key not in self._used)
        return [key for key, values in unused if not all(_is_empty(carried.value) for carried in values)]
