"""Trains a draw on this rank. It leaves the step in `run/checkpoint-3`, and the live model's record in `live.pt`."""

from pathlib import Path

import peft
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from tests.corpus.generator.cpu import allow_accelerate_on_cpu, deepspeed
from tests.corpus.generator.truth import working_value

from .architectures import ARCHITECTURES, tokenizer

STEPS = 3
STEP = Path("run", f"checkpoint-{STEPS}")
LEARNING_RATE = 0.03


def _deepspeed_config(draw):
    zero = {"stage": draw.stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
        "bf16": {"enabled": draw.precision == "bf16"},
    }


def _with_trainer(draw):
    allow_accelerate_on_cpu()
    arguments = TrainingArguments(  # before the model, which stage 3 then partitions as it loads
        output_dir="run",
        deepspeed=_deepspeed_config(draw),
        max_steps=STEPS,
        per_device_train_batch_size=2,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        bf16=draw.precision == "bf16",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
    )
    trainer = Trainer(draw.build(), arguments, lambda rows: draw.batch(), train_dataset=range(4 * STEPS))
    trainer.train()
    return trainer.model_wrapped


def _with_engine(draw):
    """A loop of one's own, which saves the configs and leaves the weights to DeepSpeed."""
    model = draw.build().train()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=LEARNING_RATE)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=_deepspeed_config(draw))[0]
    for _ in range(STEPS):
        engine.backward(engine(**draw.batch()).loss)
        engine.step()
    engine.save_checkpoint(STEP, exclude_frozen_parameters=draw.saver == "engine without frozen")
    if dist.get_rank() == 0:
        model.config.save_pretrained(STEP)
        for name, config in getattr(model, "peft_config", {}).items():
            config.save_pretrained(STEP if name == "default" else STEP / name)
    return engine


def train(draw):
    engine = _with_trainer(draw) if draw.saver == "trainer" else _with_engine(draw)
    model = engine.module
    logits = draw.logits(model)
    assert logits.isfinite().all(), "training diverged"
    frozen = {name: working_value(each) for name, each in model.named_parameters() if not each.requires_grad}
    if dist.get_rank() == 0:
        tokenizer(draw.vocabulary).save_pretrained(STEP)
        torch.save({"logits": logits, "frozen": frozen}, "live.pt")
        if draw.wrapping == "backbone":  # no trainer saves this config
            backbone: peft.PeftModel = model.get_submodule(ARCHITECTURES[draw.architecture].backbone)
            backbone.peft_config["default"].save_pretrained("given")
