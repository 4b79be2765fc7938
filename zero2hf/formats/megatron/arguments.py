"""The training arguments that a checkpoint carries, as plain values under today's names."""

from __future__ import annotations

from typing import Any

from zero2hf.containers.pickles.records import Global, Instance, as_attributes, as_int, is_mapping, scalar
from zero2hf.containers.pickles.records import as_mapping as entries_of
from zero2hf.core.parallel import Layout

Args = dict[str, Any]
_RENAMED = {"norm_epsilon": "layernorm_epsilon", "apply_layernorm_1p": "layernorm_zero_centered_gamma"}
OPAQUE = "<an object>"  # equal to no value that a family expects


def _plain(value: Any, nested: bool = False) -> Any:
    if isinstance(value, (list, tuple)) and not nested:
        return [_plain(item, nested=True) for item in value]
    if isinstance(value, Global):
        return value.name
    return value if value is None or scalar(value) is not None else OPAQUE


def fields_of(value: Any) -> dict[Any, Any]:
    return entries_of(value) if value is None or is_mapping(value) else as_attributes(value)


def read_arguments(value: Any) -> Args:
    args = {name: _plain(item) for name, item in fields_of(value).items() if isinstance(name, str)}
    for old, new in _RENAMED.items():
        if old in args and not args.get(new):
            args[new] = args[old]
    if args.get("use_rotary_position_embeddings"):
        args["position_embedding_type"] = "rope"
    return args


def layout_of(args: Args) -> Layout:
    return Layout(*(as_int(args.get(f"{n}_model_parallel_size") or 1) for n in ("tensor", "pipeline", "expert")))


def expert_tp_of(args: Args) -> int:
    return as_int((args.get("num_experts") and args.get("expert_tensor_parallel_size")) or layout_of(args).tp)


def as_namespace(fields: dict[str, Any]) -> Instance:
    return Instance(Global("argparse", "Namespace"), (), by_new=True, states=[fields])


def as_saved(args: Args) -> dict[str, Any]:
    """The other way from `read_arguments`."""
    values = dict(args)
    if "params_dtype" in values:
        values["params_dtype"] = Global("torch", values["params_dtype"])
    if values.get("window_size"):
        values["window_size"] = tuple(values["window_size"])
    return values
