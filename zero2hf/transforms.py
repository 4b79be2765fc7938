"""What happens to a model between its source and its target. Rounding happens here and nowhere else, last."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from zero2hf.core.model import Model, Tensors
from zero2hf.tensors import DType, LazyTensor, cast

_ROUTING_BIASES = (".expert_bias", ".e_score_correction_bias")  # Megatron's name, and transformers'


def all_in(names: Iterable[str], dtype: DType | None) -> dict[str, DType]:
    """`dtype` for each of `names` but the routers' biases, which every library keeps in float32."""
    return {name: dtype for name in names if not name.endswith(_ROUTING_BIASES)} if dtype else {}


def rounded(tensors: Tensors) -> dict[str, LazyTensor]:
    """Each tensor in the dtype that is intended for it."""
    return {name: cast(each, tensors.dtypes.get(name, each.dtype)) for name, each in tensors.values.items()}


def cast_model(model: Model) -> Model:
    def cast_part(tensors: Tensors) -> Tensors:
        return replace(tensors, values=rounded(tensors), dtypes={})

    adapters = [
        replace(
            adapter,
            tensors=cast_part(adapter.tensors),
            other_forms={name: cast_part(form) for name, form in adapter.other_forms.items()},
        )
        for adapter in model.adapters
    ]
    return replace(
        model,
        weights=model.weights and cast_part(model.weights),
        components={folder: cast_part(part) for folder, part in model.components.items()},
        adapters=adapters,
        extras=cast_part(model.extras),
    )
