"""One rank of each layout that a training framework writes: accelerate, Trainer and Lightning."""

from __future__ import annotations

import importlib
import os
from pathlib import Path
from typing import Any

import accelerate
import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from .case import LEARNING_RATE, STEPS, Case
from .cpu import allow_accelerate_on_cpu, deepspeed
from .models import Tensors
from .prepare import make_optimizer, trainable_model
from .truth import read_truth


def allocate_ranks_before_each_step() -> None:
    """AdaLoRA's allocator needs the gradients, which the engine's step clears."""
    step = deepspeed.DeepSpeedEngine.step

    def allocate_and_step(engine: Any, *args: Any, **kwargs: Any) -> None:
        engine.module.base_model.update_and_allocate(engine.global_steps)
        step(engine, *args, **kwargs)

    deepspeed.DeepSpeedEngine.step = allocate_and_step


def run_m4(case: Case) -> None:
    allow_accelerate_on_cpu()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugin = accelerate.DeepSpeedPlugin(case.ds_config(), zero3_init_flag=case.stage == 3)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    module = trainable_model(case)
    engine, _ = accelerator.prepare(module, make_optimizer(case, module))
    for step in range(STEPS):
        accelerator.backward(engine(**case.batch(step)).loss)
    accelerator.save_state(case.zero_dir)
    if accelerator.is_main_process:
        module.config.save_pretrained("checkpoint/unwrapped_model")
        for name in case.adapters:
            module.peft_config[name].save_pretrained("checkpoint/unwrapped_adapter")
    read_truth(engine).write()


def examples(case: Case) -> list[Tensors]:
    batches = (case.resized_model.batch(seed, case.dtype) for seed in range(STEPS * case.world))
    return [{key: value[row] for key, value in b.items()} for b in batches for row in range(2)]


def run_trainer(case: Case) -> None:
    allow_accelerate_on_cpu()
    if case.adapter_class == "AdaLoraConfig":
        allocate_ranks_before_each_step()
    arguments = transformers.TrainingArguments(
        output_dir="run",
        deepspeed=case.ds_config(),
        max_steps=STEPS,
        save_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=LEARNING_RATE,
        weight_decay=0.01,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        report_to="none",
        disable_tqdm=True,
        bf16=case.precision == "bf16",
        fp16=case.precision == "fp16",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(trainable_model(case), arguments, train_dataset=examples(case))
    trainer.train()
    read_truth(trainer.model_wrapped).write()
    dist.barrier()
    if dist.get_rank() == 0:
        Path(f"run/checkpoint-{STEPS}").rename("checkpoint")


def run_lightning(case: Case) -> None:
    lightning = importlib.import_module("pytorch_lightning")

    class Task(lightning.LightningModule):
        def __init__(self, learning_rate: float) -> None:
            super().__init__()
            self.save_hyperparameters()
            self.model = trainable_model(case)

        def training_step(self, batch: Tensors, index: int) -> Tensor:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return make_optimizer(case, self)

    class CpuStrategy(lightning.strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self) -> None:  # skips the check for a CUDA device
            lightning.strategies.DDPStrategy.setup_environment(self)

    lightning.strategies.deepspeed._validate_device_index_selection = lambda devices: None
    config = case.ds_config()
    del config["gradient_accumulation_steps"]
    strategy = CpuStrategy(config=config, process_group_backend="gloo")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=case.world,
        strategy=strategy,
        max_steps=STEPS,
        precision=f"{case.precision}-mixed",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Task(LEARNING_RATE), torch.utils.data.DataLoader(examples(case), batch_size=2))
    trainer.save_checkpoint("checkpoint")
    read_truth(strategy.deepspeed_engine).write()
