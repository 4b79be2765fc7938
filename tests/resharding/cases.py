"""The jobs that `job.py` runs and the tests judge."""

from typing import NamedTuple

_LINEAR = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class Case(NamedTuple):
    source: str  # a function of `job.py`
    model: str
    options: dict  # of `LiveResharding` and `reshard` alike
    lora: dict | None = None
    is_counted: bool = True  # its traffic is watched


# Merged weights are compared in fp32 too, where another order of summing would show.
CASES = {
    "fsdp": Case("fsdp", "qwen2_few_groups", {"tp": 4, "dtype": "bf16"}),
    "hsdp": Case("hsdp", "llama_biased", {"tp": 2, "pp": 2}),
    "fsdp_experts": Case("fsdp", "qwen3_moe", {"tp": 4, "ep": 4, "dtype": "fp16"}),
    "fsdp_over_tp": Case("fsdp_over_tp", "llama", {"tp": 4}),
    "fsdp_lora": Case("fsdp", "llama", {"tp": 4, "dtype": "bf16"}, {"target_modules": _LINEAR}),
    "fsdp_dora": Case("hsdp", "gpt2", {"tp": 2}, {"use_dora": True, "fan_in_fan_out": True}, is_counted=False),
    "fsdp_expert_lora": Case(
        "fsdp",
        "qwen3_moe",
        {"tp": 2},
        {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        is_counted=False,
    ),
    "zero": Case("zero", "qwen2", {"tp": 4}),
    "zero_masters": Case("zero", "mixtral", {"tp": 2, "dtype": "fp32"}, is_counted=False),
    "zero_lora": Case(
        "zero",
        "llama",
        {"tp": 4, "dtype": "fp32"},
        {"target_modules": [*_LINEAR, "embed_tokens"], "use_dora": True, "modules_to_save": ["lm_head"]},
        is_counted=False,
    ),
}
