"""Runs that transformers' Trainer really trains, in this process: their logs are the oracle for metrics."""

import json
import shutil

import peft
import torch
import transformers

STEPS = (2, 4, 6, 8, 10)
KINDS = {
    "plain": {},
    "other": {"seed": 1},
    "nan": {"overshoot": (5, 1e20)},
    "nan without evaluation": {"overshoot": (5, 1e20), "eval_strategy": "no"},
    "nan unfiltered": {"overshoot": (5, 1e20), "eval_strategy": "no", "logging_nan_inf_filter": False},
    "exploded": {"overshoot": (4, 100.0)},
    "by quirk": {"metric_for_best_model": "quirk", "greater_is_better": True},
    "lora": {"lora": True},
}


class _Overshoot(transformers.TrainerCallback):
    """Changes the learning rate from one step on."""

    def __init__(self, step, rate):
        self.step, self.rate = step, rate

    def on_step_begin(self, args, state, control, optimizer, **_):
        for group in optimizer.param_groups if state.global_step + 1 >= self.step else ():
            group["lr"] = self.rate


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def train(folder, model=None, overshoot=None, lora=False, seed=0, **arguments):
    """It learns which tokens occur and then learns its examples by heart, so a step in the middle is the best."""
    model = model or tiny_llama()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    tokens = torch.randint(0, 12, (20, 8), generator=torch.Generator().manual_seed(seed))
    examples = [{"input_ids": row, "labels": row} for row in tokens]

    def metrics(prediction):
        right = (prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]).mean()
        return {"accuracy": right, "wer": 1 - right, "quirk": prediction.predictions.std()}

    settings = {"max_steps": STEPS[-1], "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "logging_steps": 1}
    settings |= {"learning_rate": 0.02, "lr_scheduler_type": "constant", "per_device_eval_batch_size": 16}
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            str(folder), use_cpu=True, report_to=[], disable_tqdm=True, **settings | arguments
        ),
        train_dataset=examples[:4],
        eval_dataset=examples[4:],
        compute_metrics=metrics,
        callbacks=[_Overshoot(*overshoot)] if overshoot else [],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer


class Originals:
    """Trains each kind of run when it is first asked for."""

    def __init__(self, root):
        self.root = root

    def folder_of(self, kind):
        if not (folder := self.root / kind).exists():
            tiny_llama().save_pretrained(base := self.root / "alice" / "base")
            train(folder, transformers.LlamaForCausalLM.from_pretrained(base), **KINDS[kind])
        return folder


def logged(folder, name):
    """A metric by step, straight from the newest step's file."""
    history = json.loads((folder / f"checkpoint-{STEPS[-1]}/trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[name] for entry in history if name in entry}


def best_step(folder, name="eval_loss", extreme=min):
    values = logged(folder, name)
    return extreme(STEPS, key=values.__getitem__)


def with_logs(run, source):
    """ZeRO's checkpoints with the logs of the Trainer's run in `source`. Their weights stay finite, as ZeRO's do."""
    for step in STEPS:
        shutil.copy(source / f"checkpoint-{step}/trainer_state.json", run.save(step).step(step))
    return run


def numbers_in(folder):
    return sorted(int(path.name.rpartition("-")[2]) for path in folder.glob("checkpoint-*"))
