"""Shims that let older DeepSpeed releases run on a CPU with today's torch. None touches saving."""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import os
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist
from torch import Tensor


def stub_module(name: str, **attributes: Any) -> None:
    module = types.ModuleType(name)
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    vars(module).update(attributes)
    sys.modules[name] = module


class NoDevice:
    """Stands in for a CUDA stream or event: on a CPU there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., bool]:
        return lambda *args, **kwargs: True


class CpuDevices(torch.overrides.TorchFunctionMode):
    """Turns each CUDA device that is spelled out by name into the CPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.device and str(args[0]).startswith("cuda"):
            args = ("cpu",)
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


def redirect_cuda_to_cpu() -> None:
    """Let releases that call torch.cuda directly run on CPU tensors."""
    cuda, device = torch.cuda, torch.device("cpu")
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = NoDevice
    cuda.stream = lambda stream: contextlib.nullcontext()
    cuda.current_device = lambda: device
    cuda.get_device_capability = lambda device=None: (0, 0)
    cuda.memory_stats = lambda device=None: {"num_alloc_retries": 0}
    cuda.FloatTensor, cuda.ByteTensor = torch.FloatTensor, torch.ByteTensor
    for name in (
        "set_device",
        "synchronize",
        "empty_cache",
        "memory_allocated",
        "max_memory_allocated",
        "memory_reserved",
        "max_memory_reserved",
        "reset_peak_memory_stats",
    ):
        setattr(cuda, name, lambda *args, **kwargs: 0)
    cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *args: None
    Tensor.cuda = Tensor.pin_memory = lambda self, *args, **kwargs: self
    Tensor.is_cuda = property(lambda self: True)


def relax_collectives() -> None:
    """gloo gathers through views, which autograd refuses for the tensors old releases pass."""
    gather = dist.all_gather_into_tensor

    def gather_detached(output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kw: Any) -> Any:
        return gather(output_tensor.detach(), input_tensor.detach(), *args, **kw)

    dist.all_gather_into_tensor = gather_detached
    Tensor.record_stream = lambda self, stream: None


def import_old_deepspeed(source: Path) -> tuple[Any, list[str]]:
    """Import a source checkout of an older release; none of the shims touches saving."""
    release = tuple(map(int, (source / "version.txt").read_text().split(".")))
    shims = ["removed torch and numpy names are stubbed so that the release imports"]
    numpy.BUFSIZE = 8192
    stub_module("torch._six", inf=float("inf"))
    stub_module("deepspeed.elasticity.elastic_agent", DSElasticAgent=None)
    temporary = {}
    if release < (0, 14):
        shims.append("Intel's CPU extensions are stubbed and gloo replaces oneCCL")
        relax_collectives()
        for name in ("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch"):
            stub_module(name)
            temporary[name] = None
    if release < (0, 11):
        shims.append("pydantic.v1 stands in for pydantic")
        temporary["pydantic"] = importlib.import_module("pydantic")
        sys.modules["pydantic"] = importlib.import_module("pydantic.v1")
    if release < (0, 9, 3):
        shims.append("torch.cuda calls are redirected to the CPU")
        redirect_cuda_to_cpu()
    sys.path.insert(0, str(source))
    previous = Path.cwd()
    os.chdir(source)  # a checkout reads version.txt from the working folder
    try:
        module = importlib.import_module("deepspeed")
    finally:
        os.chdir(previous)
    for name, original in temporary.items():
        del sys.modules[name]
        if original is not None:
            sys.modules[name] = original
    if (0, 9, 3) <= release < (0, 12):
        accelerator = type(module.accelerator.get_accelerator())
        accelerator.Event = accelerator.Stream = NoDevice
        accelerator.current_stream = accelerator.default_stream = NoDevice
        accelerator.stream = lambda self, stream: contextlib.nullcontext()
    if (0, 8) <= release < (0, 12):
        accelerator = module.accelerator.get_accelerator()
        accelerator.is_available = lambda: True
        accelerator.memory_stats = lambda: {"num_alloc_retries": 0}
    if release < (0, 8):
        CpuDevices().__enter__()
    return module, shims
