"""Settings in which Megatron's model and transformers' would differ. Each is refused, unless the user accepts it."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from zero2hf.errors import ModelError
from zero2hf.formats.megatron.arguments import ZERO_CENTRED, Args
from zero2hf.formats.megatron.families.config_rules import RULES
from zero2hf.formats.megatron.families.family import Family
from zero2hf.formats.megatron.families.inventory import WITHOUT_EQUAL, unknown_settings
from zero2hf.formats.megatron.rope import INTERPOLATION, LLAMA3_FACTOR, YARN
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.text import some

Differences = dict[str, str]  # an argument, and what differs
ACCEPTED = "accepted_differences"  # in the arguments of an output, which goes back to the model that it was

# They say how to read the tensors, so a wrong one gives no similar model but noise.
_NEVER_ACCEPTED = {
    *("num_layers", "hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "num_experts"),
    *("multi_latent_attention", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "q_lora_rank", "kv_lora_rank"),
    *("untie_embeddings_and_output_weights", "swiglu", "normalization", "rotary_interleaved", ZERO_CENTRED),
    *("add_bias_linear", "add_qkv_bias", "qk_layernorm", "moe_ffn_hidden_size", "position_embedding_type"),
}
_OWN_SPECS = ("local", "megatron.core.models.gpt.gpt_layer_specs")


def accepted_by(options: ModelOptions) -> set[str]:
    """An argument may be spelled as its flag is."""
    return {name.strip("-").replace("-", "_") for name in options.accept_difference} - _NEVER_ACCEPTED


def how_to_accept(names: Collection[str]) -> str:
    """A sentence that follows another, or nothing if one of them cannot be accepted."""
    flags = " ".join(f"--accept-difference {name}" for name in names)
    return f" To go on with a model that differs in this, pass {flags}." if _NEVER_ACCEPTED.isdisjoint(names) else ""


def settle(found: Differences, problem: str, remedy: str, options: ModelOptions, notes: Notes) -> None:
    accepted = accepted_by(options)
    if refused := {name: text for name, text in found.items() if name not in accepted}:
        raise ModelError(f"{problem}: {some(refused.values(), 5)}.{remedy and ' '}{remedy}{how_to_accept(refused)}")
    for name, text in found.items():
        notes.warn(f"By --accept-difference {name}, the two models differ: {text}.")


def _clamps_before_bias(args: Args) -> bool:
    """Transformer Engine's grouped experts add the bias beforehand."""
    is_grouped = args.get("moe_grouped_gemm") and args.get("transformer_impl") != "local"
    needed = ("quick_geglu", "activation_func_clamp_value", "add_bias_linear", "bias_gelu_fusion")
    return all(map(args.get, needed)) and not is_grouped


def between_libraries(args: Args, family: Family) -> Differences:
    """What Megatron computes under `args`, and no config makes transformers compute."""
    found = {name: f"{name} is {args[name]!r} ({effect})" for name, effect in WITHOUT_EQUAL.items() if args.get(name)}
    spec = args.get("spec")
    if spec and str(spec[0] if isinstance(spec, list) else spec).startswith(_OWN_SPECS):
        del found["spec"]
    for name in unknown_settings(args):
        if name not in (*family.config.values(), *family.fixed_args):
            found[name] = f"{name} is {args[name]!r} (zero2hf does not know this argument)"
    if args.get("multi_latent_attention") and (epsilon := args["layernorm_epsilon"]) != 1e-6:
        found["layernorm_epsilon"] = f"latent norms have an epsilon of {epsilon}, and transformers 1e-06"
    if _clamps_before_bias(args):
        found["bias_gelu_fusion"] = "bias_gelu_fusion is True (the fused activation clamps before it adds the bias)"
    if "patch_tokenizer_type" in args and (factor := args.get(INTERPOLATION)):
        found[INTERPOLATION] = f"{INTERPOLATION} is {factor} (only some scripts of Pai-Megatron-Patch apply it)"
    for rule in family.rules:
        found |= RULES[rule].differences(args)
    waived = (*family.unchecked_args, *(args.get(ACCEPTED) or ()))
    return {name: text for name, text in found.items() if name not in waived}


def beyond_flags(args: Args) -> Iterator[tuple[str, str]]:
    """What `args` ask for, and no flags make Megatron-LM build."""
    if args.get("use_rope_scaling") and (factor := args["rope_scaling_factor"]) != LLAMA3_FACTOR:
        yield "rope_scaling_factor", f"its RoPE is scaled by {factor}, and Megatron-LM's always by {LLAMA3_FACTOR}"
    if factor := args.get(INTERPOLATION):
        yield INTERPOLATION, f"its RoPE is scaled linearly by {factor}, which Megatron-LM ignores before 0.19"
    if scaling := args.get("rope_scaling"):
        yield "rope_scaling", f"Megatron-LM has no flags for its RoPE scaling, {scaling}"
    for name, value in YARN.items() if args.get("rope_type") == "yarn" and args.get("multi_latent_attention") else ():
        if args[name] != value:
            yield name, f"its YaRN has a {name} of {args[name]}, and Megatron-LM's always {value}"
