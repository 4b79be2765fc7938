"""Runs megatron-core on a CPU, in forked ranks."""

from __future__ import annotations

import contextlib
import multiprocessing
import multiprocessing.connection
import queue
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models.common.embeddings import rotary_pos_embedding
from megatron.core.transformer import utils as transformer_utils
from megatron.core.transformer.moe import moe_utils

from .case import Case


class TorchWithCpuDevices:
    """The `torch` module, except that every device it names is the CPU."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def device(self, *args: Any) -> torch.device:
        return torch.device("cpu")

    def ones(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.ones(*args, **kwargs | {"device": "cpu"})


def run_megatron_on_cpu() -> None:
    """Redirect the few CUDA calls on Megatron's build, save, load and forward paths."""
    torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment,return-value]
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.is_current_stream_capturing = lambda: False
    vars(rotary_pos_embedding)["torch"] = vars(transformer_utils)["torch"] = TorchWithCpuDevices()
    torch.Tensor.cuda = lambda self, *args, **kwargs: self  # type: ignore[method-assign]
    tracker = tensor_parallel.get_cuda_rng_tracker()
    tracker.fork = lambda *args, **kwargs: contextlib.nullcontext()
    # Without Transformer Engine the router's GPU kernel is left undefined. None selects torch.mm.
    vars(moe_utils).setdefault("te_general_gemm", None)
    # Only for speed: 0.16 otherwise spawns a manager per rank, which imports __main__ again.
    vars(filesystem_async)["_results_queue"] = queue.Queue()


def launch(case: Case, work: Callable[..., None], *arguments: Any) -> None:
    """Run `work(case, *arguments)` in one forked process per rank of the case's layout."""

    def rank_main(rank: int, store: str) -> None:
        run_megatron_on_cpu()
        dist.init_process_group(
            "gloo",
            init_method=f"file://{store}/store",
            rank=rank,
            world_size=case.world,
            timeout=timedelta(minutes=2),
        )
        parallel_state.initialize_model_parallel(
            tensor_model_parallel_size=case.tp,
            pipeline_model_parallel_size=case.pp,
            virtual_pipeline_model_parallel_size=case.vpp,
            expert_model_parallel_size=case.ep,
            expert_tensor_parallel_size=case.expert_tp,
        )
        torch.manual_seed(0)
        work(case, *arguments)
        dist.barrier()

    with tempfile.TemporaryDirectory() as store:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=rank_main, args=(rank, store)) for rank in range(case.world)]
        for process in ranks:
            process.start()
        try:
            while any(p.exitcode is None for p in ranks) and not any(p.exitcode for p in ranks):
                multiprocessing.connection.wait([p.sentinel for p in ranks if p.is_alive()], 1)
        finally:
            for process in ranks:
                process.terminate()
                process.join()
    if any(process.exitcode for process in ranks):
        raise RuntimeError(f"{case.name}: a rank failed in {work.__name__}")
