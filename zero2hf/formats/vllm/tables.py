"""The state dict that vLLM builds from a config, and the Hugging Face tensors that make each entry.

Of the names that share a parameter, vLLM keeps the first in sort order. That explains the odd ones.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from zero2hf.errors import ModelError

VERSION = "0.32.0"

Split = Literal["copy", "rows", "columns", "qkv", "one", "first"]  # "first": rank 0 has it, and the others zeros


class Entry(NamedTuple):
    """The parts are cut one by one, and then joined by rows. With `{expert}` in them, that is done for each."""

    split: Split
    parts: tuple[str, ...] = ()
    width: str = "num_attention_heads"  # what the user knows the cut axis as
    is_float32: bool = False  # whatever the model's dtype
    is_stacked: bool = False  # its one part holds all experts, with matrices as `(in, out)`


Entries = dict[str, Entry]


@dataclass(frozen=True)
class ModelTable:
    """How vLLM builds the models of one type."""

    architecture: str  # transformers' class for the same model
    layer: Callable[[Any, int], Entries]  # from a config and a layer's number
    layers: str = "model.layers"
    embedding: str = "model.embed_tokens.weight"
    embedding_key: str | None = None  # where vLLM has another name for it
    others: tuple[str, ...] = ("model.norm.weight",)  # outside the layers, and never cut
    ends_everywhere: bool = False  # every stage builds the embedding, the final norm and the head
    shares_tied: bool = True
    transposed: bool = False
    reads_head_dim: bool = True
    experts: str | None = None  # the config's name for their number
    needs_expert_per_rank: bool = False  # even without expert parallelism
    needs_experts_per_stage: bool = False
    # Settings that vLLM takes for granted, and those that transformers does.
    assumed: Mapping[str, object] = field(default_factory=dict)
    spelled_out: Mapping[str, object] = field(default_factory=dict)
    corrections: Callable[[Any], Mapping[str, object]] = lambda config: {}  # of settings that only vLLM heeds


def _copies(*names: str) -> Entries:
    return {name: Entry("copy", (name,)) for name in names}


def _scales(attention: str) -> Entries:
    return {f"{attention}._{name}_scale": Entry("one") for name in ("q", "k", "v", "prob")}


def _linear(name: str, split: Split, *parts: str, bias: bool = False, width: str = "num_attention_heads") -> Entries:
    """Every rank holds the whole bias of a layer that is cut by columns."""
    splits: dict[str, Split] = {"weight": split}
    if bias:
        splits["bias"] = "copy" if split == "columns" else split
    return {
        f"{name}.{kind}": Entry(how, tuple(f"{part}.{kind}" for part in parts or [name]), width)
        for kind, how in splits.items()
    }


def _mlp(name: str = "mlp", source: str = "mlp", width: str = "intermediate_size", bias: bool = False) -> Entries:
    return {
        **_linear(f"{name}.gate_up_proj", "rows", f"{source}.gate_proj", f"{source}.up_proj", bias=bias, width=width),
        **_linear(f"{name}.down_proj", "columns", f"{source}.down_proj", bias=bias, width=width),
    }


def _experts(block: str, width: str, names: str = "gate_proj up_proj down_proj") -> Entries:
    gate, up, down = (f"{block}.experts.{{expert}}.{name}.weight" for name in names.split())
    return {
        f"{block}.experts.routed_experts.w13_weight": Entry("rows", (gate, up), width),
        f"{block}.experts.routed_experts.w2_weight": Entry("columns", (down,), width),
    }


_NORMS = _copies("input_layernorm.weight", "post_attention_layernorm.weight")
_SHARED = "mlp.experts._shared_experts._layer"
_EXPERTS = _experts("mlp", "moe_intermediate_size")
_QK_NORMS = _copies("self_attn.q_norm.weight", "self_attn.k_norm.weight")
_SHARED_EXPERTS = _mlp(_SHARED, "mlp.shared_experts", "width of shared experts")
_ROUTING_BIAS = Entry("copy", ("mlp.gate.e_score_correction_bias",), is_float32=True)
_INNER_ROUTER = _linear("mlp.experts.gate", "copy", "mlp.gate")


def _attention(qkv_bias: bool = False, output_bias: bool = False, module: str = "self_attn") -> Entries:
    return {
        **_NORMS,
        **_linear(f"{module}.qkv_proj", "qkv", *(f"self_attn.{name}_proj" for name in "qkv"), bias=qkv_bias),
        **_linear(f"{module}.o_proj", "columns", "self_attn.o_proj", bias=output_bias),
        **_scales(f"{module}.attn"),
    }


def _gpt2(config: Any, layer: int) -> Entries:
    return {
        **_copies("ln_1.weight", "ln_1.bias", "ln_2.weight", "ln_2.bias"),
        **_linear("attn.c_attn", "qkv", bias=True),
        **_linear("attn.c_proj", "columns", bias=True),
        **_scales("attn.attn"),
        **_linear("mlp.c_fc", "rows", bias=True, width="n_inner"),
        **_linear("mlp.c_proj", "columns", bias=True, width="n_inner"),
    }


def _llama(config: Any, layer: int) -> Entries:
    bias = getattr(config, "attention_bias", False) or getattr(config, "bias", False)
    return _attention(getattr(config, "qkv_bias", bias), bias) | _mlp(bias=getattr(config, "mlp_bias", False))


def _qwen2(config: Any, layer: int) -> Entries:
    return _attention(qkv_bias=True) | _mlp()


def _qwen3_attention(config: Any) -> Entries:
    return _attention(config.attention_bias) | _QK_NORMS


def _qwen3(config: Any, layer: int) -> Entries:
    return _qwen3_attention(config) | _mlp()


def _mixtral(config: Any, layer: int) -> Entries:
    experts = _experts("block_sparse_moe", "intermediate_size", "w1 w3 w2")
    return _attention() | _copies("block_sparse_moe.gate.weight") | experts


def _is_sparse_qwen(config: Any, layer: int) -> bool:
    listed = layer in (config.mlp_only_layers or ())
    return not listed and config.num_experts > 0 and (layer + 1) % config.decoder_sparse_step == 0


def _qwen2_moe(config: Any, layer: int) -> Entries:
    sparse = {
        **_copies("mlp.gate.weight"),
        **_EXPERTS,
        **_mlp(_SHARED, "mlp.shared_expert", "shared_expert_intermediate_size"),
        **_linear(f"{_SHARED}.expert_gate", "copy", "mlp.shared_expert_gate"),
    }
    return _attention(qkv_bias=True) | (sparse if _is_sparse_qwen(config, layer) else _mlp())


def _qwen3_moe(config: Any, layer: int) -> Entries:
    return _qwen3_attention(config) | (_INNER_ROUTER | _EXPERTS if _is_sparse_qwen(config, layer) else _mlp())


def _deepseek(config: Any, layer: int) -> Entries:
    inner, latent = "self_attn.mla_attn", "self_attn.kv_a_proj_with_mqa"
    if config.q_lora_rank is None:
        query = _linear(latent, "copy") | _linear(f"{inner}.q_proj", "rows", "self_attn.q_proj")
    else:
        query = {
            **_linear("self_attn.fused_qkv_a_proj", "copy", "self_attn.q_a_proj", latent),
            **_linear(f"{inner}.q_a_layernorm", "copy", "self_attn.q_a_layernorm"),
            **_linear(f"{inner}.q_b_proj", "rows", "self_attn.q_b_proj"),
        }
    sparse = _INNER_ROUTER.copy()
    if config.model_type == "deepseek_v3":
        sparse["mlp.experts.gate.e_score_correction_bias"] = _ROUTING_BIAS
    sparse |= _EXPERTS | _SHARED_EXPERTS
    return {
        **_NORMS,
        **query,
        **_copies("self_attn.kv_a_layernorm.weight"),
        **_linear("self_attn.kv_b_proj", "rows"),
        **_linear(f"{inner}.o_proj", "columns", "self_attn.o_proj"),
        **_scales(f"{inner}.mla_attn"),
        **(sparse if layer >= config.first_k_dense_replace else _mlp()),
    }


def _deepseek_v2_groups(config: Any) -> Mapping[str, object]:
    """vLLM limits the routing to groups whatever the method, and needs their number."""
    return {"n_group": 1, "topk_group": 1} if config.topk_method == "greedy" else {}


def _glm4_moe(config: Any, layer: int) -> Entries:
    sparse = {
        "mlp.gate.weight": Entry("copy", ("mlp.gate.weight",), is_float32=True),
        "mlp.experts.routed_experts.e_score_correction_bias": _ROUTING_BIAS,
        **_EXPERTS,
        **_SHARED_EXPERTS,
    }
    attention = _attention(config.attention_bias) | (_QK_NORMS if config.use_qk_norm else {})
    return attention | (sparse if layer >= config.first_k_dense_replace else _mlp())


def _gpt_oss(config: Any, layer: int) -> Entries:
    if (config.layer_types[layer] == "sliding_attention") != (layer % 2 == 0):
        raise ModelError(
            f"vLLM {VERSION} gives GPT-OSS a window in every other layer from the first, whatever layer_types says. "
            "Check --config, or keep this model in transformers."
        )
    experts: dict[str, tuple[Split, str]] = {
        "w13_weight": ("rows", "gate_up_proj"),
        "w13_bias": ("rows", "gate_up_proj_bias"),
        "w2_weight": ("columns", "down_proj"),
        "w2_bias": ("first", "down_proj_bias"),
    }
    entries = _attention(qkv_bias=True, output_bias=True, module="attn") | _linear("mlp.router", "copy", bias=True)
    entries["attn.sinks"] = Entry("rows", ("self_attn.sinks",))
    for key, (split, part) in experts.items():
        width = "intermediate_size" if split == "columns" else "gate and up width"
        entries[f"mlp.experts.routed_experts.{key}"] = Entry(split, (f"mlp.experts.{part}",), width, is_stacked=True)
    return entries


def _olmoe(config: Any, layer: int) -> Entries:
    return _attention() | _QK_NORMS | _copies("mlp.gate.weight") | _experts("mlp", "intermediate_size")


def _nemotron(config: Any, layer: int) -> Entries:
    return {
        **_attention(config.attention_bias, config.attention_bias),
        **_copies("input_layernorm.bias", "post_attention_layernorm.bias"),
        **_linear("mlp.up_proj", "rows", bias=config.mlp_bias, width="intermediate_size"),
        **_linear("mlp.down_proj", "columns", bias=config.mlp_bias, width="intermediate_size"),
    }


MODEL_TABLES = {
    "gpt2": ModelTable(
        "GPT2LMHeadModel",
        _gpt2,
        layers="transformer.h",
        embedding="transformer.wte.weight",
        others=("transformer.wpe.weight", "transformer.ln_f.weight", "transformer.ln_f.bias"),
        ends_everywhere=True,
        transposed=True,
        reads_head_dim=False,
        assumed={
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "reorder_and_upcast_attn": False,
        },
    ),
    "llama": ModelTable("LlamaForCausalLM", _llama),
    "mistral": ModelTable("MistralForCausalLM", _llama),
    "qwen2": ModelTable("Qwen2ForCausalLM", _qwen2, reads_head_dim=False),
    "qwen3": ModelTable("Qwen3ForCausalLM", _qwen3),
    "mixtral": ModelTable("MixtralForCausalLM", _mixtral, ends_everywhere=True, experts="num_local_experts"),
    "qwen2_moe": ModelTable(
        "Qwen2MoeForCausalLM",
        _qwen2_moe,
        ends_everywhere=True,
        reads_head_dim=False,
        experts="num_experts",
        needs_expert_per_rank=True,
    ),
    "qwen3_moe": ModelTable(
        "Qwen3MoeForCausalLM",
        _qwen3_moe,
        ends_everywhere=True,
        experts="num_experts",
        needs_expert_per_rank=True,
        needs_experts_per_stage=True,
    ),
    "deepseek_v3": ModelTable(
        "DeepseekV3ForCausalLM",
        _deepseek,
        shares_tied=False,
        experts="n_routed_experts",
        assumed={"rope_interleave": True},
        spelled_out={"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    ),
    "deepseek_v2": ModelTable(
        "DeepseekV2ForCausalLM",
        _deepseek,
        shares_tied=False,
        experts="n_routed_experts",
        assumed={"norm_topk_prob": False, "scoring_func": "softmax"},
        corrections=_deepseek_v2_groups,
    ),
    "glm4_moe": ModelTable(
        "Glm4MoeForCausalLM", _glm4_moe, shares_tied=False, experts="n_routed_experts", needs_experts_per_stage=True
    ),
    "gpt_oss": ModelTable(
        "GptOssForCausalLM",
        _gpt_oss,
        embedding_key="model.embedding.weight",
        ends_everywhere=True,
        shares_tied=False,
        experts="num_local_experts",
        assumed={"rms_norm_eps": 1e-5, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    ),
    "olmoe": ModelTable(
        "OlmoeForCausalLM",
        _olmoe,
        ends_everywhere=True,
        shares_tied=False,
        reads_head_dim=False,
        experts="num_experts",
        assumed={"rms_norm_eps": 1e-5, "norm_topk_prob": False, "clip_qkv": None},
    ),
    "nemotron": ModelTable("NemotronForCausalLM", _nemotron, others=("model.norm.weight", "model.norm.bias")),
}
