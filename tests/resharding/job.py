"""Trains tiny models with real FSDP2 and ZeRO-3 on four CPU processes, and reshards them live.

    python -m tests.resharding.job FOLDER

Each case leaves a checkpoint, and what its passes gave, before and after an optimizer step.
"""

import gc
import json
import sys
from pathlib import Path

from tests.corpus.generator.cpu import deepspeed  # isort: split

import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import zero2hf
from tests.corpus.generator.forks import run_ranks
from tests.formats.megatron.support import MODELS, TOKENS, VARIANTS
from tests.resharding import compositions, mistakes
from tests.resharding.cases import CASES
from tests.resharding.probes import PROCESSES, record, traffic


def new_model(name, lora=None):
    model_type, settings = (MODELS | VARIANTS)[name]
    settings = settings | {"n_layer" if name == "gpt2" else "num_hidden_layers": 2, "mlp_only_layers": []}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    config.architectures = [type(model).__name__]
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=7, task_type="CAUSAL_LM", **lora))
    for parameter in model.parameters():
        parameter.data.normal_(std=0.15)
    return model


def trained(model):
    return [each for each in model.parameters() if each.requires_grad]


class Fsdp:
    def __init__(self, model, mesh):
        layers = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
        self.model, self.optimizer = model, torch.optim.AdamW(trained(model), 0.01)

    def step(self):
        self.model(TOKENS, labels=TOKENS).loss.backward()
        self.optimizer.step()

    def save(self, folder):
        dcp.save({"model": self.model.state_dict()}, checkpoint_id=folder)

    def local(self):
        return {name: each.to_local() for name, each in self.model.state_dict().items()}


class Zero:
    def __init__(self, model, **settings):
        stage = {"stage": 3, "stage3_param_persistence_threshold": 100, "reduce_bucket_size": 10**5, **settings}
        config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": stage}
        config |= {"zero_force_ds_cpu_optimizer": False}
        optimizer = torch.optim.AdamW(trained(model), 0.01)
        self.model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(self):
        self.model.backward(self.model(TOKENS, labels=TOKENS).loss)
        self.model.step()

    def save(self, folder):
        self.model.save_checkpoint(folder)

    def local(self):
        return {name: each.ds_tensor.data for name, each in self.model.named_parameters()}


def fsdp(model):
    return Fsdp(model, init_device_mesh("cpu", (PROCESSES,)))


def hsdp(model):
    return Fsdp(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def fsdp_over_tp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
    plan = {f"mlp.{name}_proj": parallel.ColwiseParallel() for name in ("gate", "up")}
    for layer in model.model.layers:
        parallel.parallelize_module(layer, mesh["tp"], plan | {"mlp.down_proj": parallel.RowwiseParallel()})
    return Fsdp(model, mesh["fsdp"])


zero = Zero


def run_case(case, folder):
    model = new_model(case.model, case.lora)
    if dist.get_rank() == 0:
        for config in (model.config, *([model.peft_config["default"]] if case.lora else [])):
            for when in ("before", "after"):
                config.save_pretrained(folder / when)
    dist.barrier()
    job = globals()[case.source](model)
    with zero2hf.LiveResharding(job.model, bucket_size=4096, **case.options) as live:
        record(live, folder, "before")
        job.save(folder / "before")
        job.step()
        with torch.no_grad():  # leaves FSDP's root whole
            job.model(TOKENS)
        # As training may have them, and as they must not reach a merge.
        torch.set_float32_matmul_precision("medium")
        with torch.autocast("cpu"), torch.inference_mode(case.source == "zero"):
            record(live, folder, "after")
        assert torch.get_float32_matmul_precision() == "medium"
        torch.set_float32_matmul_precision("highest")
        job.save(folder / "after")
        if case.is_counted:
            local = job.local()
            adapter = [local.pop(name) for name in list(local) if ".lora_" in name]
            traffic(live, list(local.values()), folder, adapter)


def run_all(root):
    for name, case in CASES.items():
        run_case(case, root / name)
    outcomes = mistakes.run_all(new_model, fsdp, hsdp, zero) | {"compositions": compositions.run_all()}
    (root / f"outcomes_{dist.get_rank()}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    for case in CASES.values():  # imported once, not in each process
        new_model(case.model)
    import zero2hf.pipeline.live

    gc.freeze()
    run_ranks(run_all, PROCESSES, Path(sys.argv[1]), timeout=900)
