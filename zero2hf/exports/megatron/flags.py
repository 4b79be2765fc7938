"""The command-line arguments with which Megatron-LM builds the model of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

from zero2hf.checkpoints.megatron.arguments import Args
from zero2hf.models.megatron.meaning import NEUTRAL, ZERO_CENTRED

_SPELLINGS = {"layernorm_epsilon": "--norm-epsilon", ZERO_CENTRED: "--apply-layernorm-1p"}
_ON_BY_DEFAULT = {"add_bias_linear": "--disable-bias-linear", "bias_gelu_fusion": "--no-bias-gelu-fusion"}
_DERIVED = ("vocab_size", "padded_vocab_size", "params_dtype", "add_position_embedding", "expert_tensor_parallel_size")
_DEFAULTS = NEUTRAL | {
    "moe_layer_freq": 1,
    "expert_model_parallel_size": 1,
    "original_max_position_embeddings": 4096,
    "beta_fast": 32,
    "beta_slow": 1,
}


def flags_of(args: Args) -> Iterator[str]:
    for name, value in args.items():
        flag = _SPELLINGS.get(name, "--" + name.replace("_", "-"))
        if name in _ON_BY_DEFAULT:
            yield from [] if value else [_ON_BY_DEFAULT[name]]
        elif name in _DERIVED or value is None or value is False or value == _DEFAULTS.get(name):
            continue
        elif value is True:
            yield flag
        elif isinstance(value, list):
            listed = ",".join(map(str, value))
            yield from (flag, listed if name == "window_size" else f"[{listed}]")
        else:
            yield from (flag, str(value))
