"""What a case is: a model, a DeepSpeed configuration and a way to train and save."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist

from .cpu import DTYPES
from .models import LLAMA, Model, Options, Tensors

CURRENT = "0.20.3"
STEPS = 3
LEARNING_RATE = 0.02
MODEL_PREFIXES = {"lightning": "model.", "value-head": "pretrained_model.", "xtuner": "llm."}


@dataclass(frozen=True)
class Case:
    name: str
    special: str
    model: Model = LLAMA
    stage: int = 2
    world: int = 2
    precision: str = "bf16"
    layout: str = "engine"  # a key of build.LAYOUTS
    release: str = CURRENT  # of DeepSpeed
    transformers: str = "5"  # the start of its version
    zero: Options = field(default_factory=dict)  # added to "zero_optimization"
    config: Options = field(default_factory=dict)  # added to the DeepSpeed config
    groups: tuple[str, ...] = ()  # one more parameter group for each regular expression
    freeze: str | None = None  # regular expression, applied after the adapters are added
    unfreeze: str | None = None
    adapters: dict[str, Options] = field(default_factory=dict)  # name -> arguments of adapter_class
    adapter_class: str = "LoraConfig"
    inject: bool = False  # add_adapter in place, not get_peft_model
    compiled: str | None = None  # the submodule that torch.compile wraps, "" for the root
    save: Options = field(default_factory=dict)  # arguments of engine.save_checkpoint
    save_steps: tuple[int, ...] = (STEPS,)
    vocab: int | None = None  # resize the embeddings to this before training
    quant_storage: str | None = None  # load the base in 4 bits, packed into this dtype
    keep_base: bool = False  # keep the weights in base/ even if the checkpoint has its own
    fused_adam: bool = False  # DeepSpeed's optimizer, which is compiled on first use
    seed: int = 0

    @property
    def model_prefix(self) -> str:
        """What a wrapper puts before the names of the Hugging Face model."""
        return MODEL_PREFIXES.get(self.layout, "")

    @property
    def resized_model(self) -> Model:
        return replace(self.model, vocab=self.vocab or self.model.vocab)

    @property
    def needs(self) -> list[str]:
        """The further libraries that the case imports."""
        by_layout = {"lightning": ["pytorch_lightning"], "value-head": ["trl"]}
        return by_layout.get(self.layout, []) + (["bitsandbytes"] if self.quant_storage else [])

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def omits_frozen(self) -> bool:
        by_trainer = self.layout == "trainer" and bool(self.adapters) and not self.inject
        release = tuple(map(int, self.release.split(".")))
        by_release = self.stage == 3 and bool(self.freeze) and release < (0, 9, 1)
        return by_trainer or by_release or self.save.get("exclude_frozen_parameters", False)

    @property
    def zero_dir(self) -> str:
        return "checkpoint/accelerator_state" if self.layout == "m4" else "checkpoint"

    def ds_config(self) -> Options:
        zero = {"stage": self.stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
        if self.stage == 3:
            zero["stage3_param_persistence_threshold"] = 20
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "gradient_accumulation_steps": 1,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": zero | self.zero,
        }
        if self.precision == "bf16":
            config["bf16"] = {"enabled": True}
        if self.precision == "fp16":
            config["fp16"] = {"enabled": True, "initial_scale_power": 4}
        return json.loads(json.dumps(config | self.config))

    def batch(self, step: int) -> Tensors:
        tensor_parallel = self.config.get("tensor_parallel", {}).get("autotp_size", 1)
        return self.resized_model.batch(100 * step + dist.get_rank() // tensor_parallel, self.dtype)
