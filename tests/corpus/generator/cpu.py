"""DeepSpeed on a CPU, over gloo.

Importing this module sets the environment, so import it before torch and transformers, and take
`deepspeed` from it. `DEEPSPEED_SRC` may name the source folder of an older release.
"""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", TORCHDYNAMO_DISABLE="1")

import torch

from .old_releases import import_old_deepspeed

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def import_deepspeed() -> tuple[Any, list[str]]:
    """The module, and a description of each shim that an old release needed."""
    if source := os.environ.get("DEEPSPEED_SRC"):
        module, shims = import_old_deepspeed(Path(source).resolve())
    else:
        module, shims = importlib.import_module("deepspeed"), []
    if hasattr(module, "accelerator"):
        accelerator = module.accelerator.get_accelerator()
        accelerator._communication_backend_name = "gloo"
        accelerator.device_name = lambda index=None: "cpu"
        accelerator.current_device_name = lambda: "cpu"
        accelerator.is_fp16_supported = accelerator.is_bf16_supported = lambda: True
        accelerator.supported_dtypes = lambda: list(DTYPES.values())
        accelerator.pin_memory = lambda tensor, *args, **kwargs: tensor
    if backend := sys.modules.get("deepspeed.comm.torch"):
        backend.build_shm_op = lambda: None  # plain gloo, nothing to compile
    return module, shims


deepspeed, SHIMS = import_deepspeed()


def allow_accelerate_on_cpu() -> None:
    """accelerate and Trainer look for a GPU before they set up several DeepSpeed ranks."""
    import accelerate
    import transformers.training_args

    answer = ("gloo", accelerate.DistributedType.MULTI_CPU)
    accelerate.PartialState._prepare_backend = lambda *args, **kwargs: answer
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
