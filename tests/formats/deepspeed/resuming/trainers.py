"""One rank of a run under the Trainer, accelerate or Lightning. Each resumes from `source`, if there is one."""

import json
import os
import random
import re
from pathlib import Path

import accelerate
import peft
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.corpus.generator.cpu import allow_accelerate_on_cpu
from tests.corpus.generator.models import LLAMA_TIED, Model
from tests.corpus.generator.plain_models import Plain
from tests.corpus.generator.truth import read_truth
from tests.live.training.with_lightning import CpuStrategy

DOCS = Path(__file__).parents[4] / "docs" / "resuming.md"
PLAIN = Model(Plain)
assert LLAMA_TIED.hf_class


def ds_config(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000}
    return {"zero_optimization": zero, "train_micro_batch_size_per_gpu": 2, **more}


def examples(count):
    rows = torch.randint(4, 12, (count, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def record(name, **facts):
    Path(f"{name}-{dist.get_rank()}.json").write_text(json.dumps(facts))


def masters_of(engine):
    return {name: tensor.flatten().tolist() for name, tensor in read_truth(engine).tensors.items()}


def trainer(output, stage, micro_batch, accumulation, source=None, lora=False, fresh=False):
    allow_accelerate_on_cpu()
    arguments = TrainingArguments(
        output,
        deepspeed=ds_config(stage, train_micro_batch_size_per_gpu="auto", gradient_accumulation_steps="auto"),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=accumulation,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=0.02,
        weight_decay=0.1,
        optim="adamw_torch",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    model = LLAMA_TIED.build(seed=0 if lora or not source else 1)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules="all-linear")) if lora else model
    run, rates = Trainer(model, arguments, train_dataset=examples(48)), []

    class Rates(TrainerCallback):
        def on_step_begin(self, *_, **__):
            rates.append(run.model_wrapped.optimizer.param_groups[0]["lr"])

    if fresh:
        exec(re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1], {"trainer": run})
    run.add_callback(Rates())
    run.train(resume_from_checkpoint=source)
    record(output, losses=[entry["loss"] for entry in run.state.log_history if "loss" in entry], rates=rates)


def two_models(output, source=None):
    allow_accelerate_on_cpu()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    configs = {
        "actor": ds_config(2, gradient_accumulation_steps=1),
        "critic": ds_config(3, gradient_accumulation_steps=1),
    }
    plugins = {name: accelerate.DeepSpeedPlugin(config) for name, config in configs.items()}
    accelerator, engines = accelerate.Accelerator(deepspeed_plugins=plugins), []
    for number, name in enumerate(plugins):
        accelerator.state.select_deepspeed_plugin(name)
        model = PLAIN.build(seed=number + 2 * bool(source))
        engines.append(accelerator.prepare(model, torch.optim.AdamW(model.parameters()))[0])
    if source:
        accelerator.load_state(source)
    else:
        for engine in engines:
            engine.backward(engine(**PLAIN.batch(0, torch.float32))["loss"])
            engine.step()
        random.seed(dist.get_rank())
        accelerator.save_state(output)
    record(output, masters=list(map(masters_of, engines)), random=random.random())


class Task(pl.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.save_hyperparameters()
        self.model = PLAIN.build(seed)

    def training_step(self, batch, index):
        return self.model(**PLAIN.batch(self.global_step, torch.float32))["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-5)


def lightning(output, stage, source=None):
    pl.strategies.deepspeed._validate_device_index_selection = lambda devices: None
    strategy = CpuStrategy(config=ds_config(stage), process_group_backend="gloo")
    saving = pl.callbacks.ModelCheckpoint(output, "{step}", every_n_train_steps=2, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    run = pl.Trainer(
        accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, max_steps=4, callbacks=[saving], **quiet
    )
    run.fit(Task(seed=int(bool(source))), torch.utils.data.DataLoader(examples(48), batch_size=2), ckpt_path=source)
    record(output, masters=masters_of(strategy.deepspeed_engine))
