"""The model's settings as Megatron-Bridge and NeMo 2 save them: in a YAML file, under megatron-core's names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from zero2hf.filesystems.files import blaming, damaged, is_file, read_small
from zero2hf.formats.megatron.arguments import OPAQUE, Args, read_arguments

NEMO_WEIGHTS = "weights"
_BRIDGE_FILE = "run_config.yaml"
_NEMO_FILE = "context/model.yaml"
# A field of the model's config, and the argument of Megatron-LM that sets it.
_ARGUMENT_OF = {
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
_GATED = {"silu": "swiglu", "gelu": "geglu", "quick_gelu": "quick_geglu"}
_STOCK_SPECS = (
    *("default_layer_spec", "local_layer_spec", "transformer_engine_layer_spec", "transformer_engine_full_layer_spec"),
    *("get_gpt_decoder_block_spec", "get_gpt_layer_with_transformer_engine_spec", "get_gpt_layer_local_spec"),
)
_STOCK_PROVIDERS = ("megatron.", "nemo.collections.")
# Their Llama 3.1 classes scale RoPE after building the model, by these fields.
_LLAMA3_FIELDS = {
    "scale_factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "old_context_len": "original_max_position_embeddings",
}
# Without these a file leaves them to its class's defaults, which are unknown here.
_ESSENTIAL = ("num_layers", "num_attention_heads", "activation_func", "gated_linear_unit", "rotary_base")


def args_of_config(fields: dict[str, Any], activation: str) -> Args:
    """A `TransformerConfig`'s fields, and any of its `GPTModel`'s, under the names of Megatron-LM's arguments."""
    args = {_ARGUMENT_OF.get(name, name): value for name, value in read_arguments(fields).items()}
    args.pop("activation_func", None)
    is_gated = bool(args.pop("gated_linear_unit", False))
    args |= {name: is_gated and activation == function for function, name in _GATED.items()}
    args["squared_relu"] = activation == "squared_relu"
    is_fused = activation == "gelu" and args.get("bias_activation_fusion", False)
    args["bias_gelu_fusion"] = bool(is_fused) or activation == "openai_gelu"  # either is the tanh approximation
    if activation not in (_GATED if is_gated else ("gelu", "openai_gelu", "squared_relu")):
        args["spec"] = [f"with the activation {activation}"]
    if args.get("position_embedding_type") == "yarn":
        args |= {name: args.pop(f"yarn_{name}", None) for name in ("rotary_scaling_factor", "mscale", "mscale_all_dim")}
    args["untie_embeddings_and_output_weights"] = not args.pop("share_embeddings_and_output_weights", True)
    heads = args["num_attention_heads"]
    args["group_query_attention"] = (args.get("num_query_groups") or heads) != heads
    return args


def _read_yaml(path: Path) -> Any:
    import yaml  # type: ignore[import-untyped, unused-ignore]

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        """Builds plain values only, and takes an object with a Python tag for an opaque one."""

    Loader.add_constructor("tag:yaml.org,2002:python/tuple", Loader.construct_sequence)
    Loader.add_multi_constructor("", lambda *_: OPAQUE)
    try:
        return yaml.load(read_small(path), Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise damaged(path, f"it is not YAML ({error!s:.200})") from error


def _target(value: Any) -> str:
    """The dotted name of the class or function that an entry stands for."""
    return str(value.get("_target_") if isinstance(value, dict) else value)


def _last_name(value: Any) -> str:
    return _target(value).rpartition(".")[2]


def _args_of(model: dict[str, Any], tokenizer: Any) -> Args:
    fields = (model.get("transformer") or {}) | model  # where newer releases of Bridge keep the `TransformerConfig`
    fields = {name: value for name, value in fields.items() if not name.startswith("_") and name != "transformer"}
    if any(name not in fields for name in _ESSENTIAL):
        return {}
    spec, dtype = fields.pop("transformer_layer_spec", None), fields.pop("params_dtype", None)
    llama3 = {key: fields.pop(name) for name, key in _LLAMA3_FIELDS.items() if name in fields}
    args = args_of_config(fields, _last_name(fields["activation_func"]))
    if "factor" in llama3:
        args["rope_scaling"] = {"rope_type": "llama3", **llama3}
    if not _target(model).startswith(_STOCK_PROVIDERS):
        args["spec"] = [_target(model)]
    if spec is not None and _last_name(spec) not in _STOCK_SPECS:
        args["spec"] = [_target(spec)]
    if "local" in _last_name(spec):
        args["transformer_impl"] = "local"
    if dtype is not None:
        args["params_dtype"] = _last_name(dtype)
    if not args.get("max_position_embeddings"):
        args["max_position_embeddings"] = args.get("seq_length")
    if isinstance(tokenizer, dict) and isinstance(name := tokenizer.get("tokenizer_model"), str):
        args |= {"tokenizer_model": name, "tokenizer_type": tokenizer.get("tokenizer_type")}
    return args


def read_run_config(folder: Path, tp: int) -> Args:
    """The arguments of the save in `folder`; none if it has no such file, or one that leaves much unsaid.

    `tp` is what the tensors show. NeMo keeps it with the strategy, and not with the model.
    """
    if is_file(path := folder / _BRIDGE_FILE):
        with blaming(path):
            document = _read_yaml(path)
            args = _args_of(document["model"], document.get("tokenizer"))
        return args and args | {"trainer": "Megatron-Bridge"}
    if folder.name == NEMO_WEIGHTS and is_file(path := folder.parent / _NEMO_FILE):
        with blaming(path):
            args = _args_of(_read_yaml(path)["config"], None)
        return args and args | {"trainer": "NeMo", "tensor_model_parallel_size": tp}
    return {}
