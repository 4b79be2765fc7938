"""accelerate's save_state, which saves no config."""

import os

import torch
from accelerate import Accelerator, DeepSpeedPlugin

from tests.corpus.generator.cpu import allow_accelerate_on_cpu

from . import common


def one_model():
    train({"pytorch_model": 2})


def two_models():
    train({"pytorch_model": 2, "pytorch_model_1": 3})


def train(stages):
    allow_accelerate_on_cpu()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugins = {
        tag: DeepSpeedPlugin(common.ds_config(stage) | {"gradient_accumulation_steps": 1})
        for tag, stage in stages.items()
    }
    accelerator = Accelerator(deepspeed_plugins=plugins)
    engines = {}
    for number, tag in enumerate(stages, 1):
        accelerator.state.select_deepspeed_plugin(tag)
        model = common.load_model()
        # The rates differ so that one model cannot pass for the other.
        optimizer = torch.optim.AdamW(model.parameters(), lr=common.LEARNING_RATE * number)
        engines[tag] = engine = accelerator.prepare(model, optimizer)[0]
        for batch in common.batches():
            engine.backward(engine(**batch).loss)
            engine.step()
    accelerator.save_state("state")
    for tag, engine in engines.items():
        common.record(engine, f"{tag}.pt")
