"""Trains tiny models with real FSDP1 and FSDP2 on CPU processes, and saves them in every way that zero2hf reads.

    python -m tests.formats.fsdp.training FOLDER torch|trainer

Beside each model's saves lies `gathered.safetensors`, which comes from the live parameters and not from a save.
"""

import contextlib
import json
import multiprocessing
import os
import sys
from pathlib import Path

import accelerate
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor, parallel
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification, Trainer
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from zero2hf.hooks import ConvertCallback

CPU = torch.device("cpu")
Fsdp1, Kind = fsdp.FullyShardedDataParallel, fsdp.StateDictType
# No size divides by four but the width, so chunks are uneven, and some of a LoRA factor's are empty.
SIZES = {
    "vocab_size": 21,
    "hidden_size": 8,
    "intermediate_size": 10,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def new_model(folder, model_class=LlamaForCausalLM, **settings):
    torch.manual_seed(0)
    model = model_class(LlamaConfig(**SIZES, num_hidden_layers=2, pad_token_id=0, initializer_range=0.3, **settings))
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "base")
    dist.barrier()
    return model


def shard(model, mesh):
    for module in (*(each for each in model.modules() if isinstance(each, LlamaDecoderLayer)), model):
        fsdp.fully_shard(module, mesh=mesh)
    return model


def train(model, optimizer=None, group=1):
    """One step, on data that differs between groups of `group` ranks."""
    optimizer = optimizer or torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.05)
    tokens = torch.randint(1, 21, (2, 6), generator=torch.Generator().manual_seed(dist.get_rank() // group))
    model(tokens).logits.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def gather(model, path):
    is_fsdp1 = isinstance(model, Fsdp1)
    with Fsdp1.summon_full_params(model, writeback=False) if is_fsdp1 else contextlib.nullcontext():
        whole = {
            name.replace("_fsdp_wrapped_module.", ""): (
                each.full_tensor() if isinstance(each, DTensor) else each
            ).clone()
            for name, each in model.named_parameters()
        }
    if dist.get_rank() == 0:
        save_file({name: each.detach().contiguous() for name, each in whole.items()}, path)


def save_rank(state, folder, name="pytorch_model_fsdp_0_rank{rank}.bin"):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / name.format(rank=dist.get_rank()))


def save_as_verl(model, optimizer, folder, step):
    for kind, state in (
        ("model", model.state_dict()),
        ("optim", optimizer.state_dict()),
        ("extra_state", {"lr_scheduler": {"last_epoch": step}}),
    ):
        save_rank(state, folder, kind + "_world_size_4_rank_{rank}.pt")
    if dist.get_rank() == 0:
        config = LlamaConfig.from_pretrained(folder.parents[2] / "base")
        config.save_pretrained(folder / "huggingface")
        (folder.parents[1] / "latest_checkpointed_iteration.txt").write_text(str(step))


def fsdp2(folder):
    model, optimizer = shard(new_model(folder), init_device_mesh("cpu", (4,))), None
    for step in (1, 2, 3):
        optimizer = train(model, optimizer)
        weights, moments = get_state_dict(model, optimizer)
        state = {"app": {"model": weights, "optim": moments}, "step": step, "rng_state": torch.get_rng_state()}
        dcp.save(state, checkpoint_id=folder / "run" / f"step-{step}")
        dcp.save(
            {"model": weights, "step": step}, checkpoint_id=folder / f"rank-metadata-{step}", use_collectives=False
        )
        gather(model, folder / ("gathered.safetensors" if step == 3 else f"gathered-{step}.safetensors"))
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), save_distributed=True))
    dcp.save(
        {"state_dict": {f"net.{name}": each for name, each in weights.items()}}, checkpoint_id=folder / "last.ckpt"
    )
    save_rank(weights, folder / "rank-files")
    if dist.get_rank() == 0:
        torch.save({"global_step": 3}, folder / "last.ckpt" / "meta.pt")


def partly_frozen(folder):
    model = new_model(folder)
    for frozen in (model.model.embed_tokens, model.model.layers[0]):
        frozen.requires_grad_(False)
    train(shard(model, init_device_mesh("cpu", (4,))))
    weights = get_model_state_dict(model, options=StateDictOptions(ignore_frozen_params=True))
    dcp.save(weights, checkpoint_id=folder / "dcp")
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), save_distributed=True))
    gather(model, folder / "gathered.safetensors")


def fsdp1(folder):
    policy = fsdp.wrap.ModuleWrapPolicy({LlamaDecoderLayer})
    model = Fsdp1(new_model(folder, tie_word_embeddings=True), auto_wrap_policy=policy, device_id=CPU)
    optimizer = train(model)
    with Fsdp1.state_dict_type(model, Kind.SHARDED_STATE_DICT):
        state = {"model": model.state_dict(), "optimizer": Fsdp1.optim_state_dict(model, optimizer)}
        dcp.save(state, checkpoint_id=folder / "dcp")
        save_rank(model.state_dict(), folder / "rank-files")
    with Fsdp1.state_dict_type(model, Kind.LOCAL_STATE_DICT):
        save_rank(model.state_dict(), folder / "local")
    with Fsdp1.state_dict_type(model, Kind.FULL_STATE_DICT):
        weights, moments = model.state_dict(), Fsdp1.optim_state_dict(model, optimizer)
    if dist.get_rank() == 0:
        save_rank(weights, folder / "full", "pytorch_model_fsdp.bin")
        torch.save({"model": weights, "optimizer": moments, "step": 1}, folder / "state.pt")
        wrapped = {f"net.{name}": each for name, each in weights.items()}
        save_rank(
            {"state_dict": wrapped, "optimizer_states": [moments], "global_step": 1}, folder / "run", "step=1.ckpt"
        )
    gather(model, folder / "gathered.safetensors")


def hsdp(folder):
    model, optimizer = shard(new_model(folder), init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))), None
    for step in (1, 2, 3):
        optimizer = train(model, optimizer)
        for role in ("actor", "critic"):
            save_as_verl(model, optimizer, folder / "verl" / f"global_step_{step}" / role, step)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder / "dcp")
    gather(model, folder / "gathered.safetensors")


def tensor_parallel(folder):
    model, mesh = new_model(folder), init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
    plan = {f"self_attn.{letter}_proj": parallel.ColwiseParallel() for letter in "qkv"}
    plan |= {f"mlp.{name}_proj": parallel.ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallel.parallelize_module(layer, mesh["tp"], plan)
    train(shard(model, mesh["fsdp"]), group=2)
    dcp.save({"model": get_model_state_dict(model)}, checkpoint_id=folder / "dcp")
    save_rank(model.state_dict(), folder / "rank-files")
    gather(model, folder / "gathered.safetensors")
    # How transformers shards a fused gate and up projection: each rank has a piece of both halves.
    fused = distribute_tensor(
        torch.arange(48.0).view(16, 3), init_device_mesh("cpu", (4,)), [_StridedShard(0, split_factor=2)]
    )
    save_rank({"mlp.fused": fused}, folder / "fused")


def lora(folder):
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["q_proj", "up_proj"], task_type="SEQ_CLS")
    model = peft.get_peft_model(new_model(folder, LlamaForSequenceClassification), config)
    optimizer = train(shard(model, init_device_mesh("cpu", (4,))))
    train(model, optimizer)
    dcp.save({"model": get_model_state_dict(model)}, checkpoint_id=folder / "whole" / "pytorch_model_fsdp_0")
    dcp.save({"model": peft.get_peft_model_state_dict(model)}, checkpoint_id=folder / "alone" / "pytorch_model_fsdp_0")
    actor = folder / "verl" / "global_step_2" / "actor"
    save_as_verl(model, optimizer, actor, 2)
    if dist.get_rank() == 0:
        config.save_pretrained(folder / "settings" / "lora")
        (actor / "lora_train_meta.json").write_text(json.dumps({"r": 3, "lora_alpha": 7, "task_type": "SEQ_CLS"}))
    gather(model, folder / "gathered.safetensors")


def trainer(folder, version, kind):
    """accelerate turns FSDP on only where it believes that there are several GPUs."""
    accelerate.PartialState._prepare_backend = lambda *_, **__: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = lambda self: setattr(self, "device", CPU)
    accelerate.PartialState.wait_for_everyone = lambda self: dist.barrier()
    arguments = transformers.TrainingArguments(
        output_dir=folder / "run",
        fsdp=True,
        fsdp_config={"version": version, "state_dict_type": kind, "sync_module_states": False},
        max_steps=3,
        save_steps=1,
        per_device_train_batch_size=1,
        learning_rate=0.05,
        optim="adamw_torch",
        report_to="none",
        dataloader_pin_memory=False,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(1, 19).view(6, 3)]
    callback = ConvertCallback(folder / "exports" / "{step}", config=folder / "base")
    job = Trainer(new_model(folder), arguments, train_dataset=rows, callbacks=[callback])
    job.train()
    assert callback.result.ok, callback.result
    gather(job.model_wrapped, folder / "gathered.safetensors")


def run_rank(rank, size, store, jobs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    # Offloading would free the only copy of what is on the CPU already.
    fsdp._flat_param.FlatParamHandle.to_cpu = contextlib.nullcontext
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    for job, *arguments in jobs:
        job(*arguments)
    dist.barrier()


def main(root, which):
    os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    sys.modules.setdefault("deepspeed", None)  # accelerate would spend seconds on importing it
    torch.set_num_threads(1)
    root.mkdir(parents=True, exist_ok=True)
    groups = [(4, [(job, root / job.__name__) for job in (fsdp2, partly_frozen, fsdp1, hsdp, tensor_parallel, lora)])]
    if which == "trainer":
        kinds = {1: "FULL_STATE_DICT", 2: "SHARDED_STATE_DICT"}
        groups = [(2, [(trainer, root / f"trainer{version}", version, kind)]) for version, kind in kinds.items()]
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=run_rank, args=(rank, size, root / f"{which}{number}.store", jobs)
        )
        for number, (size, jobs) in enumerate(groups)
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    while running := [process for process in ranks if process.exitcode is None]:
        running[0].join(0.1)
        if any(process.exitcode for process in ranks):  # the others would wait for it
            for process in running:
                process.kill()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2])
