"""The checkpoint to be written: its format and layout, checked against the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from zero2hf.checkpoints.megatron import names
from zero2hf.checkpoints.megatron.arguments import Args, as_namespace
from zero2hf.checkpoints.megatron.folders import Layout
from zero2hf.errors import UsageError
from zero2hf.models.megatron.from_hf import MegatronModel
from zero2hf.models.megatron.vocabulary import DIVISOR
from zero2hf.tensors import Constant, LazyTensor, join
from zero2hf.text import some

_WIDTHS = ("ffn_hidden_size", "moe_ffn_hidden_size", "moe_shared_expert_intermediate_size")


@dataclass(frozen=True)
class Target:
    format: str
    layout: Layout
    layer_spec: str
    args: Args
    tensors: dict[str, LazyTensor]

    @property
    def common(self) -> dict[str, Any]:
        """What the trainer reads besides the weights."""
        return {"args": as_namespace(self.args), "checkpoint_version": 3.0, "iteration": 0}


def _require_divisor(flag: str, size: int, amounts: Mapping[str, int]) -> None:
    if name := next((name for name, amount in amounts.items() if amount % size), None):
        fitting = (n for n in range(1, min(amounts.values()) + 1) if not any(a % n for a in amounts.values()))
        raise UsageError(
            f"{flag} {size} does not divide the model's {name} of {amounts[name]}. Use one of: {some(fitting, 16)}."
        )


def _require_fit(args: Args, layout: Layout, layer_spec: str) -> None:
    cut = {name: args[name] for name in ("num_attention_heads", *_WIDTHS) if args.get(name)}
    if not args["multi_latent_attention"]:
        groups = args["num_query_groups"]
        if layout.tp % groups:
            cut["num_query_groups"] = groups
        else:  # Megatron then cuts inside a group
            cut["number of QKV rows"] = (args["num_attention_heads"] + 2 * groups) * args["kv_channels"]
    elif layer_spec == "local":
        cut["latent width"] = args["kv_lora_rank"] + args["qk_pos_emb_head_dim"]
        cut |= {"q_lora_rank": args["q_lora_rank"]} if args["q_lora_rank"] else {}
    _require_divisor("--tp", layout.tp, cut)
    _require_divisor("--pp", layout.pp, {"num_layers": args["num_layers"]})
    if layout.ep > 1 and not args["num_experts"]:
        raise UsageError("The model has no experts, so --ep must be 1.")
    _require_divisor("--ep", layout.ep, {"num_experts": args["num_experts"] or 1})


def _padded(tensor: LazyTensor, rows: int) -> LazyTensor:
    missing = rows - tensor.shape[0]
    return join([tensor, Constant(tensor.dtype, (missing, *tensor.shape[1:]))]) if missing else tensor


def plan_target(model: MegatronModel, file_format: str, layout: Layout, layer_spec: str, rows: int | None) -> Target:
    _require_fit(model.args, layout, layer_spec)
    tokens, step = model.args["vocab_size"], DIVISOR * layout.tp
    usual = -(-tokens // step) * step
    rows = rows or usual
    if rows < tokens or rows % layout.tp:
        raise UsageError(
            f"--padded-vocab-size {rows} must be a multiple of --tp {layout.tp}, and at least the model's {tokens}."
        )
    heads = model.args["num_attention_heads"]
    args = model.args | {
        "group_query_attention": model.args.get("num_query_groups", heads) != heads,
        "padded_vocab_size": rows,
        # Megatron pads the tokenizer's size, which may be below the config's. This brings any size to `rows`.
        "make_vocab_size_divisible_by": rows // layout.tp,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.tp,
        "add_position_embedding": True,
        "transformer_impl": "local" if layer_spec == "local" else "transformer_engine",
        "ckpt_format": file_format,
        "params_dtype": model.dtype.name,
        "bf16": model.dtype.name == "bfloat16",
        "fp16": model.dtype.name == "float16",
    }
    tensors = {name: _padded(t, rows) if name in names.VOCABULARY else t for name, t in model.tensors.items()}
    return Target(file_format, layout, layer_spec, args, tensors)


def stateful_modules(stored_names: list[str], layer_spec: str) -> Iterator[str]:
    """The modules whose `_extra_state` a model asks for. Transformer Engine's norms and attention have one too."""
    for name in stored_names:
        module, _, kind = name.rpartition(".")
        leaf = module.rpartition(".")[2]
        if kind == "weight" and (leaf.startswith("linear_") or (layer_spec == "te" and leaf.endswith("layernorm"))):
            yield module
        if kind == "weight" and leaf == "linear_proj" and layer_spec == "te":
            yield module.removesuffix(leaf) + "core_attention"
