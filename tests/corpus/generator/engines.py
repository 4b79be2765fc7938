"""One rank of each layout that drives a DeepSpeed engine directly."""

from __future__ import annotations

import importlib
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .case import STEPS, Case
from .cpu import deepspeed
from .old_releases import NoDevice
from .prepare import make_optimizer, trainable_model
from .truth import read_truth

NVME_SHIM = "the smallest tensor that DeepSpeed swaps to disk is lowered from 1 MiB to aio's block_size"


def start_engine(case: Case, module: nn.Module, **options: Any) -> Any:
    optimizer = None if "optimizer" in case.config else make_optimizer(case, module)
    parameters = None if optimizer else module.parameters()
    return deepspeed.initialize(
        model=module, optimizer=optimizer, model_parameters=parameters, config_params=case.ds_config(), **options
    )[0]


def train(case: Case, engine: Any) -> Any:
    for step in range(engine.global_steps + 1, STEPS + 1):
        engine.backward(engine(**case.batch(step))["loss"])
        engine.step()
        if step in case.save_steps:
            engine.save_checkpoint("checkpoint", **case.save)
    return engine


def train_engine(case: Case, module: nn.Module) -> Any:
    return train(case, start_engine(case, module))


def run_engine(case: Case) -> None:
    read_truth(train_engine(case, trainable_model(case))).write()


def run_from_scratch(case: Case) -> None:
    """With the norms at ones, as transformers initialises them."""
    module = trainable_model(case)
    for name, parameter in module.named_parameters():
        if "norm" in name:
            parameter.data.fill_(1)
    read_truth(train_engine(case, module)).write()


def run_resumed(case: Case) -> None:
    first = start_engine(case, trainable_model(case))
    first.backward(first(**case.batch(1))["loss"])
    first.step()
    first.save_checkpoint("checkpoint")
    engine = start_engine(case, trainable_model(case))
    engine.load_checkpoint("checkpoint", load_optimizer_states=False)
    read_truth(train(case, engine)).write()


def run_skipping(case: Case) -> None:
    halving = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
    engine = start_engine(case, trainable_model(case), lr_scheduler=halving)
    engine.backward(engine(**case.batch(1))["loss"] * torch.inf)
    engine.step()
    assert engine.skipped_steps == 1
    read_truth(train(case, engine)).write()


def run_ulysses(case: Case) -> None:
    """With the mpu that `UlyssesSPAttentionHF.register_with_transformers` returns. It names the files."""
    mpu = importlib.import_module("deepspeed.runtime.sequence_parallel.parallel_state_sp")
    mpu.initialize_sequence_parallel(case.config["sequence_parallel_size"])
    read_truth(train(case, start_engine(case, trainable_model(case), mpu=mpu))).write()


def run_mics(case: Case) -> None:
    def gather_each(outputs: list[Tensor], inputs: list[Tensor], group: Any, **_: Any) -> NoDevice:
        for output, local in zip(outputs, inputs, strict=True):
            dist.all_gather_into_tensor(output.detach(), local.detach(), group)
        return NoDevice()

    deepspeed.comm.all_gather_coalesced = gather_each  # gloo cannot coalesce
    torch.manual_seed(case.seed)
    with deepspeed.zero.MiCS_Init(config_dict_or_path=case.ds_config()):
        module = case.model.architecture()
    read_truth(train_engine(case, module)).write()


def run_nvme(case: Case) -> None:
    importlib.import_module("deepspeed.runtime.swap_tensor.optimizer_utils").MIN_AIO_BYTES = 0
    run_engine(case)


def run_moe(case: Case) -> None:
    module = trainable_model(case)
    truth = read_truth(train_engine(case, module))
    for index, peer in enumerate(truth.from_all_ranks()[: module.moe.ep_size]):
        for name, value in peer.tensors.items():
            if match := re.fullmatch(r"(.*\.deepspeed_experts\.)(\d+)(\..*)", name):
                expert = index * module.moe.num_local_experts + int(match[2])
                truth.tensors[f"{match[1]}{expert}{match[3]}"] = value
    truth.write()


def run_autoep(case: Case) -> None:
    truth = read_truth(train_engine(case, trainable_model(case)))
    peers = truth.from_all_ranks()[: case.config["expert_parallel"]["autoep_size"]]
    for name in truth.tensors:
        if re.search(r"\.experts\.w[123]$", name):
            truth.tensors[name] = torch.cat([peer.tensors[name] for peer in peers])
    truth.write()


def run_pipeline(case: Case) -> None:
    module = trainable_model(case)
    module._synchronize_tied_weights()
    engine = start_engine(case, module)
    for step in range(STEPS):
        batch = case.model.batch(100 * step + engine.grid.data_parallel_id, case.dtype)
        engine.train_batch(iter([(batch["input_ids"], batch["labels"])]))
    engine.save_checkpoint("checkpoint")
    truth = read_truth(engine)
    for peer in truth.from_all_ranks():
        for name, value in peer.tensors.items():
            assert torch.equal(truth.tensors.setdefault(name, value), value), name
    truth.write()


def convert_to_universal(case: Case) -> None:
    tool = importlib.import_module("deepspeed.checkpoint.ds_to_universal")
    source = f"checkpoint/global_step{STEPS}"
    sys.argv = [
        "ds_to_universal",
        "--input_folder",
        source,
        "--output_folder",
        f"{source}_universal",
        "--num_extract_workers",
        "1",
        "--num_merge_workers",
        "1",
        "--inject_missing_state",
    ]
    tool.main(tool.parse_arguments())
    shutil.rmtree(source)
    Path("checkpoint/latest").unlink()
