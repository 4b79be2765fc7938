"""The training arguments that a checkpoint carries: as plain values, and normalized so that two sets compare."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from zero2hf.containers.pickles.records import Global, Instance, as_attributes, as_int, is_mapping, scalar
from zero2hf.containers.pickles.records import as_mapping as entries_of
from zero2hf.core.parallel import Layout
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming
from zero2hf.formats.megatron.rope import normalize_latent_rope, normalize_rope

Args = dict[str, Any]
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "use_shared_expert_gate": "moe_shared_expert_gate",  # ms-swift's
}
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
    fields = fields_of(value)
    args = {name: _plain(item) for name, item in fields.items() if isinstance(name, str)}
    if is_mapping(scaling := fields.get("rope_scaling")):  # ms-swift's, in the form of a transformers config
        args["rope_scaling"] = {str(key): _plain(item) for key, item in entries_of(scaling).items()}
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


ZERO_CENTRED = "layernorm_zero_centered_gamma"

# Each changes the model, most without changing a shape. Unless its family says otherwise, it must have this value.
NEUTRAL: Args = {
    **dict.fromkeys(("add_bias_linear", "add_qkv_bias", "qk_layernorm", "qk_l2_norm", "use_mup"), False),
    **dict.fromkeys(("swiglu", "geglu", "quick_geglu", "squared_relu", "use_rope_scaling"), False),
    **dict.fromkeys(("rotary_interleaved", "multi_latent_attention", "attention_output_gate"), False),
    **dict.fromkeys((ZERO_CENTRED, "apply_residual_connection_post_layernorm"), False),
    **dict.fromkeys(("moe_router_pre_softmax", "moe_router_enable_expert_bias", "moe_shared_expert_gate"), False),
    **dict.fromkeys(("rotary_seq_len_interpolation_factor", "no_rope_freq", "window_size", "window_attn_skip_freq")),
    **dict.fromkeys(("softmax_scale", "activation_func_clamp_value", "experimental_attention_variant", "rope_scaling")),
    **dict.fromkeys(("num_experts", "moe_shared_expert_intermediate_size", "moe_latent_size")),
    **dict.fromkeys(("moe_router_num_groups", "moe_router_group_topk", "moe_router_topk_limited_devices")),
    **dict.fromkeys(("moe_apply_probs_on_input", "moe_router_force_load_balancing"), False),
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": 1.0,
    "rotary_percent": 1.0,
    "softmax_type": "vanilla",
    "glu_linear_offset": 0.0,
}
_INTERLEAVED = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


def _normalize_attention(args: Args) -> None:
    if heads := args.get("num_attention_heads"):
        if not args.get("group_query_attention", True) or not args.get("num_query_groups"):
            args["num_query_groups"] = heads
        if not args.get("kv_channels") and args.get("hidden_size"):
            args["kv_channels"] = args["hidden_size"] // heads
    if args.get("add_bias_linear"):
        args["add_qkv_bias"] = False  # from here on it means: a bias there alone
    if args.get("multi_latent_attention"):
        args.pop("kv_channels", None)
        args.pop("num_query_groups", None)
        normalize_latent_rope(args)
    else:
        normalize_rope(args)


def _normalize_experts(args: Args) -> None:
    if not args.get("num_experts"):
        for name in [name for name in args if name.startswith("moe_")]:
            del args[name]
        return
    if not args.get("moe_ffn_hidden_size") and "ffn_hidden_size" in args:
        args["moe_ffn_hidden_size"] = args["ffn_hidden_size"]
    args["moe_router_topk_scaling_factor"] = args.get("moe_router_topk_scaling_factor") or 1.0
    if args.get("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]):
        args["moe_router_score_function"] = "sinkhorn"  # it weighs the experts in its own way, in inference too
    if args.get("moe_router_score_function") == "sigmoid":
        args["moe_router_pre_softmax"] = False
    if args.get("moe_router_group_topk") in (None, args.get("moe_router_num_groups")):
        args["moe_router_num_groups"] = args["moe_router_group_topk"] = None
    pattern = args.get("moe_layer_freq", 1)
    if isinstance(pattern, int):
        pattern = [int(layer % pattern == 0) for layer in range(args.get("num_layers", 0))]
    args["moe_layer_freq"] = 1 if all(pattern) else pattern


def normalize(saved: Args, where: Path) -> Args:
    """What the trainer computed: each setting spelled in one way, with derived defaults and without ignored values."""
    if name := next(filter(saved.get, _INTERLEAVED), None):
        raise CheckpointError(
            f"By {name} in {where}, the rows of the experts' gate and up projections alternate in blocks, "
            "which is not supported. Use Megatron's own tools for it."
        )
    args = dict(saved)
    if args.get("use_te_activation_func"):
        args["bias_gelu_fusion"] = True  # both are the tanh approximation
    with blaming(where):
        _normalize_attention(args)
        _normalize_experts(args)
    return args
