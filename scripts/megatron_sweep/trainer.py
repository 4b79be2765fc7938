"""Megatron-LM's own parser, validation, model builder, saver and loader, on a CPU. Its checkout must be on the path."""

# ruff: noqa: E402

import argparse
import contextlib
import inspect
import io
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import traceback
import types
from datetime import timedelta
from itertools import pairwise
from pathlib import Path

# Sets up the environment, so it comes before torch.
from tests.corpus.megatron_generator import cpu, models  # isort: split

# Imported by the trainer, but only used by BERT's tokenizer and by Triton's kernels.
for unused in ("six", "megatron.core.transformer.custom_layers.batch_invariant_kernels"):
    sys.modules[unused] = types.ModuleType(unused)
    vars(sys.modules[unused])["enable_batch_invariant_mode"] = None

import torch
import torch.distributed as dist
from gpt_builders import gpt_builder
from megatron.core import __version__, parallel_state, tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import grouped_gemm_util
from megatron.training import arguments, checkpointing, global_vars

# What a CPU cannot do otherwise. None of them changes the function that the model computes.
ON_CPU = (
    *("--use-cpu-initialization", "--no-gradient-accumulation-fusion", "--no-persist-layer-norm", "--no-rope-fusion"),
    *("--no-masked-softmax-fusion", "--no-save-optim", "--no-save-rng", "--no-one-logger"),
    *("--micro-batch-size", "1", "--distributed-backend", "gloo"),
)


def describe():
    """The release, the flags of each argument, and the arguments that the builder reads beside the config's fields."""
    flags = {}
    for action in arguments.add_megatron_arguments(argparse.ArgumentParser(add_help=False))._actions:
        flags.setdefault(action.dest, []).extend(action.option_strings)
    source = inspect.getsource(sys.modules["gpt_builders"]) + inspect.getsource(
        arguments.core_transformer_config_from_args
    )
    return {"release": __version__, "flags": flags, "read": sorted(set(re.findall(r"\bargs\.(\w+)", source)))}


def _grouped_matmul(rows, matrices, counts, trans_b=False):
    return torch.cat([part @ matrix for part, matrix in zip(rows.split(counts.tolist()), matrices, strict=True)])


def _without_cuda():
    cpu.run_megatron_on_cpu()
    torch.cuda.get_device_properties = lambda device=None: types.SimpleNamespace(major=9, minor=0)
    torch.cuda.empty_cache = torch.cuda.get_rng_state = lambda: None
    create, start = torch.tensor, DotProductAttention.__init__
    torch.tensor = lambda *values, **options: create(*values, **options | {"device": "cpu"})
    # Latent attention passes two widths that only Transformer Engine's kernel takes.
    DotProductAttention.__init__ = lambda *values, k_channels=0, v_channels=0, **options: start(*values, **options)
    multi_latent_attention.HAVE_TE = False
    grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None
    grouped_gemm_util.ops = types.SimpleNamespace(gmm=_grouped_matmul)


def _initialize(flags, rank, ranks, store):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), CUDA_DEVICE_MAX_CONNECTIONS="1")
    sys.argv = ["pretrain_gpt.py", *ON_CPU, *flags]
    args = arguments.validate_args(arguments.parse_args())
    args.model_type = ModelType.encoder_or_decoder
    global_vars.set_global_variables(args)
    dist.init_process_group("gloo", f"file://{store}", timedelta(minutes=2), ranks, rank)
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
    )
    return args


def _build(args):
    chunks = []
    for stage in range(args.virtual_pipeline_model_parallel_size or 1):
        stage = stage if args.virtual_pipeline_model_parallel_size else None
        first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage)
        last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage)
        chunks.append(gpt_builder(args, first, last, stage).eval())
        for parameter in chunks[-1].parameters():  # as the trainer's Float16Module does
            parameter.data = parameter.data.to(args.params_dtype)
    return chunks


def _scramble(chunks):
    """Norms and biases start as ones and zeros, which would hide a mix-up. Ranks get the same noise."""
    for chunk in chunks:
        for name, tensor in (*chunk.named_parameters(), *chunk.named_buffers()):
            if tensor.ndim == 1 and name.endswith(("weight", "bias", "offset")):
                tensor.data += 0.2 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(len(name)))


def _drafted(model, tokens):
    """The hidden states of the first multi-token prediction layer, for all but the last token."""
    length = tokens.shape[1]
    positions, mask = torch.arange(length)[None], torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    with torch.no_grad():
        rope = {} if model.config.multi_latent_attention else {"rotary_pos_emb": model.rotary_pos_emb(length)}
        hidden = model.decoder(model.embedding(tokens, positions), mask, **rope)
        return model.mtp.layers[0](tokens, positions, hidden, mask, embedding=model.embedding, **rope)[0][:-1, 0]


def _logits(chunks, tokens):
    """In float32, over all rows of the output layer."""
    for chunk in chunks:
        chunk.float()
        chunk.config.params_dtype = torch.float32
        for module in chunk.modules():
            module.input_in_float16 = False  # the softmax would round its result
        chunk.mtp_process, chunk.config.mtp_num_layers = False, None  # those layers only add a loss
    logits = models.forward(types.SimpleNamespace(llava=False), chunks, tokens)
    return None if logits is None else tensor_parallel.gather_from_tensor_model_parallel_region(logits)


def _work(flags, tokens, rank, ranks, folder):
    _without_cuda()
    args = _initialize(flags, rank, ranks, folder / "store")
    torch.manual_seed(0)
    chunks = _build(args)
    if args.load:
        with contextlib.redirect_stdout(io.StringIO()) as said:
            checkpointing.load_checkpoint(chunks, None, None)
        assert "load_return" not in said.getvalue(), f"It fell back to a lenient load: {said.getvalue()}"
    else:
        _scramble(chunks)
    if args.save:
        checkpointing.save_checkpoint(10, chunks, None, None, 0)
    logits = _logits(chunks, tokens)
    if rank == ranks - 1:
        result = {"logits": logits, "dropout": (args.hidden_dropout, args.attention_dropout)}
        torch.save(result | ({"mtp": _drafted(chunks[0], tokens)} if args.mtp_num_layers else {}), folder / "result.pt")
    dist.barrier()


def _rank_main(flags, tokens, rank, ranks, folder):
    with (folder / f"{rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        try:
            _work(flags, tokens, rank, ranks, folder)
        except BaseException:
            traceback.print_exc()
            sys.exit(1)


def _size(flags, kind):
    flag = f"--{kind}-model-parallel-size"
    return int(dict(pairwise(flags)).get(flag, 1))


def run(flags, tokens):
    """Build the model of `flags`, obey their --load and --save, and return its `logits` and `dropout`."""
    ranks = _size(flags, "tensor") * _size(flags, "pipeline") * _size(flags, "expert")
    with tempfile.TemporaryDirectory() as name:
        folder, fork = Path(name), multiprocessing.get_context("fork")
        processes = [fork.Process(target=_rank_main, args=(flags, tokens, n, ranks, folder)) for n in range(ranks)]
        for process in processes:
            process.start()
        while any(p.is_alive() for p in processes) and not any(p.exitcode for p in processes):
            multiprocessing.connection.wait([p.sentinel for p in processes if p.is_alive()], 1)
        for process in processes:
            process.terminate()
            process.join()
        if failed := [rank for rank, process in enumerate(processes) if process.exitcode == 1]:
            raise RuntimeError((folder / f"{failed[0]}.log").read_text()[-1500:])
        return torch.load(folder / "result.pt")
