"""The runs that are resumed: seeded draws, and one of each special layout. `RESUME_DRAWS=200` draws more."""

import os
import random
from dataclasses import dataclass, field

DRAWS = int(os.environ.get("RESUME_DRAWS", "9"))
STEPS, MORE_STEPS = 3, 2
MODELS = ("buffers", "empties", "aliases", "frozen", "lora")
OPTIMIZERS = ("AdamW", "AdamW", "amsgrad", "SGD", "RMSprop", "NAdam")
FP32_GRADIENTS = {"data_types": {"grad_accum_dtype": "fp32"}}  # at stage 1 in bf16, BF16_Optimizer then runs
AUTOEP = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}


@dataclass(frozen=True)
class Run:
    name: str
    model: str
    stages: tuple[int, int]  # before and after
    worlds: tuple[int, int]
    precision: str = "bf16"
    optimizer: str = "AdamW"
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    new_zero: dict | None = None  # in place of `zero` when resuming

    @property
    def has_process_groups(self):
        """DeepSpeed keeps those for the life of a process."""
        return self.model in ("moe", "autoep", "autotp", "pipeline")

    def ds_config(self, resumed):
        zero = self.new_zero if resumed and self.new_zero is not None else self.zero
        small = {"reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000, "param_persistence_threshold": 20}
        precisions = {
            "bf16": {"bf16": {"enabled": True}},
            "fp16": {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}},
        }
        return {
            "train_micro_batch_size_per_gpu": 2,
            "communication_data_type": "fp32",
            "zero_allow_untested_optimizer": True,
            "zero_optimization": small | zero | {"stage": self.stages[resumed]},
            **precisions.get(self.precision, {}),
            **self.config,
        }


def draw(seed):
    """Nine draws in a row take every pair of stages."""
    dice = random.Random(seed)
    zero = {"sub_group_size": dice.choice([10**9, 250, 40])}
    zero |= {option: True for option in ("round_robin_gradients", "parameter_alignment") if dice.random() < 0.4}
    stages, worlds = (1 + seed % 3, 1 + seed // 3 % 3), tuple(dice.sample(range(1, 6), 2))
    model, precision = MODELS[seed % len(MODELS)], ("bf16", "fp16", "fp32")[(seed + seed // 3 + seed // 9) % 3]
    name = f"{seed}-{model}-{precision}-z{stages[0]}w{worlds[0]}-z{stages[1]}w{worlds[1]}"
    return Run(name, model, stages, worlds, precision, dice.choice(OPTIMIZERS), zero)


ROUND_ROBIN = {"round_robin_gradients": True}
RUNS = [
    *map(draw, range(DRAWS)),
    Run("round-robin", "frozen", (2, 1), (3, 2), zero=ROUND_ROBIN | {"parameter_alignment": True}),
    Run("from-bf16-optimizer", "frozen", (1, 3), (2, 3), zero=ROUND_ROBIN, config=FP32_GRADIENTS),
    Run("to-bf16-optimizer", "aliases", (2, 1), (3, 2), zero=ROUND_ROBIN, config=FP32_GRADIENTS),
    Run("another-config", "frozen", (3, 2), (2, 3), zero={"sub_group_size": 100}, new_zero=ROUND_ROBIN),
    Run("kept-in-fp32", "empties", (3, 3), (2, 3), config={"data_types": {"keep_in_fp32_modules": ["scale"]}}),
    Run("moe", "moe", (2, 1), (2, 4), "fp32"),
    Run("pipeline", "pipeline", (1, 1), (2, 4), "fp32"),
    Run("autotp", "autotp", (2, 3), (2, 4), "fp32", config={"tensor_parallel": {"autotp_size": 2}}),
    Run("autoep", "autoep", (3, 3), (2, 4), "fp32", zero={"sub_group_size": 400}, config={"expert_parallel": AUTOEP}),
]
