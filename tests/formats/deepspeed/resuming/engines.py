"""One rank of the runs that drive an engine directly. What it records comes from memory, never from files."""

import argparse
import importlib
from functools import partial
from pathlib import Path

import peft
import torch
import torch.distributed as dist

from tests.corpus.generator import plain_models
from tests.corpus.generator.cpu import DTYPES, deepspeed
from tests.corpus.generator.models import LLAMA, MIXTRAL, Model
from tests.corpus.generator.truth import working_value

from .runs import MORE_STEPS, RUNS, STEPS

ARCHITECTURES = {
    "buffers": Model(plain_models.WithBuffers),
    "empties": Model(plain_models.WithEmpties),
    "aliases": Model(plain_models.WithAliases),
    "frozen": Model(plain_models.WithAliases),
    "lora": Model(plain_models.Plain),
    "moe": Model(plain_models.WithExperts),
    "pipeline": Model(plain_models.two_stage_pipeline),
    "autotp": LLAMA,
    "autoep": MIXTRAL,
}
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, eps=1e-5),
    "amsgrad": partial(torch.optim.AdamW, eps=1e-5, amsgrad=True),
    "NAdam": partial(torch.optim.NAdam, eps=1e-5),
    "RMSprop": partial(torch.optim.RMSprop, eps=1e-3, momentum=0.5, centered=True),
    "SGD": partial(torch.optim.SGD, momentum=0.8),
}
CLIENT_STATE = {"arguments": argparse.Namespace(data=Path("train"), dtype=torch.half), "seen": torch.arange(5)}
assert LLAMA.hf_class and MIXTRAL.hf_class  # imported here once, and not in every fork


def build(run, seed):
    """The resumed run starts from other values, except in a base that the checkpoint leaves out."""
    module = ARCHITECTURES[run.model].build(0 if run.model == "lora" else seed)
    if run.model == "buffers":
        del module.expanded  # torch cannot load into it
    if run.model == "frozen":
        module.embed.requires_grad_(False)  # with the head that is tied to it
        module.hidden.bias.requires_grad_(False)
    if run.model == "lora":
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=3, target_modules=["hidden", "head"], init_lora_weights=False)
        module = peft.get_peft_model(module, config)
    if run.model == "pipeline":
        module._synchronize_tied_weights()
    return module


def start(run, resumed):
    module, config = build(run, seed=1 + resumed), run.ds_config(resumed)
    make_optimizer = partial(OPTIMIZERS[run.optimizer], lr=0.02)
    schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 - step / 10)
    if run.model in ("autotp", "autoep"):  # `initialize` replaces their parameters
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.02, "eps": 1e-5, "torch_adam": True}}
        return deepspeed.initialize(model=module, config=config, lr_scheduler=schedule)[0]
    groups = [{"params": [], "name": "first", "weight_decay": 0.1}, {"params": [], "name": "second", "lr": 0.005}]
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            groups[parameter.dim() < 2 or "lora_B" in name]["params"].append(parameter)
    if run.model == "moe":
        utils = importlib.import_module("deepspeed.moe.utils")
        groups = utils.split_params_into_different_moe_groups_for_optimizer(groups)
    return deepspeed.initialize(model=module, config=config, optimizer=make_optimizer(groups), lr_scheduler=schedule)[0]


def train(run, engine, steps):
    """All ranks get the same batch, so that the mean gradient does not depend on their number."""
    for step in steps:
        torch.manual_seed(step)
        batch = ARCHITECTURES[run.model].batch(step, DTYPES[run.precision])
        if run.model == "pipeline":
            engine.train_batch(iter([(batch["input_ids"], batch["labels"])]))
            continue
        overflows = run.precision == "fp16" and step == 1  # so that the loss scale moves, and the counters differ
        engine.backward(engine(**batch)["loss"] * (1e8 if overflows else 1))
        engine.step()


def gathered(local, group):
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, local.detach().contiguous(), group)
    return torch.cat(parts)


def flat_groups(engine):
    """Each flat master, with its working copy and the ranks that share them."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() == 3:
        flats = zero.fp32_partitioned_groups_flat, zero.fp16_partitioned_groups_flat, zero.sub_group_process_groups
    elif hasattr(zero, "bf16_groups_flat"):
        flats = zero.fp32_groups_flat_partition, zero.bf16_groups_flat, zero.real_dp_process_group
    else:
        flats = zero.single_partition_of_fp32_groups, zero.bit16_groups_flat, zero.real_dp_process_group
    return zip(*flats, strict=True)


def state_of_parameter(engine, parameter):
    """A master and its state lie where the working copy lies in its own flat buffer."""
    is_striped = hasattr(parameter, "ds_id")
    view = parameter.ds_tensor if is_striped else parameter
    for master, working, group in flat_groups(engine):
        start = (view.data_ptr() - working.data_ptr()) // working.element_size()
        if 0 <= start < working.numel():
            span = slice(start, start + view.numel())
            for key, value in {"master": master, **engine.optimizer.optimizer.state[master]}.items():
                if value.shape != master.shape:
                    yield key, value.item()
                elif is_striped:
                    yield key, gathered(value[span], group)[: parameter.ds_numel]
                else:
                    yield key, gathered(value, group)[span]
            return
    raise LookupError("the parameter is in no flat buffer")


def read_state(engine):
    scaler = getattr(engine.optimizer, "loss_scaler", None) if engine.fp16_enabled() else None
    state = {
        "counters": (engine.global_steps, engine.skipped_steps),
        "scheduler": engine.lr_scheduler.state_dict(),
        "groups": [group | {"params": None} for group in engine.optimizer.optimizer.param_groups],
        "loss scaler": scaler and dict(vars(scaler)),
    }
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        state["value", name] = working_value(tensor)
        if tensor.requires_grad and state["value", name].numel():
            state |= {(key, name): value for key, value in state_of_parameter(engine, tensor)}
    return state


def go_on(run, engine, folder, client_state):
    """Record the state now and two steps later, under this rank's place among the model-parallel ones."""
    now = read_state(engine) | {"client": repr(client_state), "samples": engine.global_samples}
    engine.save_checkpoint(folder, client_state=CLIENT_STATE, exclude_frozen_parameters=run.model == "lora")
    train(run, engine, range(STEPS, STEPS + MORE_STEPS))
    place = dist.get_rank() % 2 if run.model in ("moe", "autoep") else engine.checkpoint_mp_rank
    torch.save({"place": place, "now": now, "later": read_state(engine)}, f"{folder}-{dist.get_rank()}.pt")


def save(*names):
    for run in (run for run in RUNS if run.name in names):
        engine = start(run, resumed=False)
        train(run, engine, range(STEPS))
        go_on(run, engine, f"{run.name}/saved", CLIENT_STATE)


def resume(*names):
    for run in (run for run in RUNS if run.name in names):
        engine = start(run, resumed=True)
        _, client_state = engine.load_checkpoint(f"{run.name}/resharded", load_module_strict=run.model != "lora")
        go_on(run, engine, f"{run.name}/resumed", {key: client_state[key] for key in CLIENT_STATE})
