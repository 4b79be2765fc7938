"""Real training on two CPU ranks, with the hooks.

usage: python -m tests.hooks.training ROOT SCENARIO...

Each scenario is written to ROOT/SCENARIO, with `problem.txt` if it failed.
"""

from tests.corpus.generator.cpu import allow_accelerate_on_cpu, deepspeed  # isort: skip

import json
import os
import shutil
import sys
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.corpus.generator.forks import in_forks, run_ranks
from tests.live.training import common
from tests.live.training.with_lightning import CpuStrategy, Task
from tests.training_runs import wait_until
from zero2hf.hooks import ConvertCallback, LightningConvertCallback, convert_in_background, wait_for_conversions

# Holds the background process until training says so, and notes its priority.
HOLD = ["sh", "-c", "nice >>niceness; for i in $(seq 1500); do [ -e go ] && exit; sleep 0.1; done; exit 1"]


def report(result):
    steps = [[step.step, step.status, step.error] for step in result.steps]
    Path(f"result-{dist.get_rank()}.json").write_text(json.dumps(steps))


class Pace(TrainerCallback):
    """Steps 2 and 3 are saved and deleted while the background process is still at step 1."""

    def on_save(self, args, state, control, **kwargs):
        if state.global_step == 1:
            wait_until(Path("niceness").exists)
        if state.global_step == common.STEPS and state.is_world_process_zero:
            Path("go").touch()


def trainer_with(*callbacks, **options):
    allow_accelerate_on_cpu()
    arguments = TrainingArguments(**common.trainer_options(3) | options)
    data = {"train_dataset": common.examples(), "eval_dataset": common.examples()[:4]}
    tokenizer = common.load_tokenizer()
    return Trainer(common.load_model(), arguments, callbacks=list(callbacks), processing_class=tokenizer, **data)


def trainer():
    callback = ConvertCallback("models/{step}", dtype=torch.float32, then=HOLD)
    run = trainer_with(callback, Pace(), save_steps=1, save_total_limit=1)
    run.train()
    report(callback.result)
    common.record(run.model_wrapped)


def final():
    """The final model is converted as the process exits."""
    run = trainer_with(ConvertCallback(dtype="fp32"), max_steps=3, save_steps=1, save_total_limit=2)
    run.train()
    run.save_model()
    run.save_state()
    common.record(run.model_wrapped)


def best():
    """The highest loss counts as the best, so that an early step is loaded at the end."""
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    callback = ConvertCallback("model", only_last=True, dtype="fp32")
    run = trainer_with(callback, metric_for_best_model="loss", save_total_limit=1, **options)
    run.train()
    run.save_model("run/best")
    wait_for_conversions()
    report(callback.result)
    common.record(run.model_wrapped)


def no_steps():
    run = trainer_with(ConvertCallback("models/{step}", dtype="fp32"), max_steps=1, save_strategy="no")
    run.train()
    run.save_model()
    report(wait_for_conversions())
    common.record(run.model_wrapped)


def steps_of(engine):
    for batch in list(common.batches())[:3]:
        engine.train()
        engine.backward(engine(**batch).loss)
        engine.step()
        yield engine.global_steps


def loop():
    """It never waits. Its second save loses a rank."""
    model = common.load_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=common.LEARNING_RATE)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=common.ds_config(2))[0]
    for step in steps_of(engine):
        engine.save_checkpoint("run")
        if step == 2 and dist.get_rank() == 0:
            max(Path("run/global_step2").glob("*optim_states.pt")).unlink()
        convert_in_background("run", config="base", dtype="fp32")
        common.record(engine, f"live-{step}.pt")


def accelerate():
    allow_accelerate_on_cpu()
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugin = DeepSpeedPlugin(common.ds_config(3) | {"gradient_accumulation_steps": 1})
    accelerator, model = Accelerator(deepspeed_plugins=plugin), common.load_model()
    engine = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=common.LEARNING_RATE))[0]
    for step in steps_of(engine):
        accelerator.save_state(f"run/step_{step}")
        convert_in_background(f"run/step_{step}", "final", only_last=True, config="base", dtype="fp32")
    report(wait_for_conversions())
    common.record(engine)


def lightning():
    pl.strategies.deepspeed._validate_device_index_selection = lambda devices: None
    strategy = CpuStrategy(config=common.ds_config(2), process_group_backend="gloo")
    callback = LightningConvertCallback(config="base", dtype="fp32")
    saver = pl.callbacks.ModelCheckpoint("run", "{step}", every_n_train_steps=2, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    hardware = {"accelerator": "cpu", "devices": 2, "strategy": strategy, "precision": "bf16-true"}
    run = pl.Trainer(max_steps=common.STEPS, callbacks=[callback, saver], **hardware, **quiet)
    run.fit(Task(common.LEARNING_RATE), torch.utils.data.DataLoader(common.examples(), batch_size=2))
    report(callback.result)
    common.record(strategy.deepspeed_engine, submodule="language_model")


def main(root, scenarios):
    in_forks(common.write_tiny_base, cwd=root)
    for scenario in scenarios:
        shutil.copytree(root / "base", root / scenario / "base")
        try:
            run_ranks(globals()[scenario], 2, cwd=root / scenario)
        except ChildProcessError as error:
            (root / scenario / "problem.txt").write_text(str(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
