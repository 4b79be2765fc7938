"""Real megatron-core, serving one job for each line of JSON on stdin.

A job builds the model that `flags` describe, loads their checkpoint strictly, and writes to `folder` its logits for
the tokens there and its own saves, `torch/` and `torch_dist/`. `changes` overrides arguments.
With `live`, it first does what `live_oracle.py` does, on `dp` replicas.
"""

import dataclasses
import gc
import json
import logging
import os
import sys
import traceback
from pathlib import Path

# Sets up the environment, so it comes before torch.
from tests.corpus.megatron_generator import cpu, models, naming  # isort: split

import torch
import torch.distributed as dist
import transformers
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import grouped_gemm_util

from tests.corpus.megatron_generator.case import Case
from tests.corpus.megatron_generator.cases import CASES
from tests.formats.megatron import live_oracle, trainer_args


class AnyWidthAttention(DotProductAttention):
    """Latent attention passes two widths that only Transformer Engine's kernel takes. This one reads the tensors."""

    def __init__(self, *arguments, k_channels=None, v_channels=None, **options):
        super().__init__(*arguments, **options)


def build(layout, args):
    config, chunks = trainer_args.config_of(args), []
    for chunk in range(layout.vpp or 1):
        position = chunk * layout.pp + parallel_state.get_pipeline_model_parallel_rank()
        stage = chunk if layout.vpp else None
        spec = get_gpt_decoder_block_spec(config, False, normalization=args.normalization, vp_stage=stage)
        for layer in spec.layer_specs:
            layer.submodules.self_attention.submodules.core_attention = AnyWidthAttention
        is_last = position == layout.pp * (layout.vpp or 1) - 1
        model = GPTModel(
            config,
            spec,
            args.padded_vocab_size,
            args.max_position_embeddings,
            pre_process=position == 0,
            post_process=is_last,
            parallel_output=False,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            rotary_base=args.rotary_base,
            rotary_percent=args.rotary_percent,
            rope_scaling=args.use_rope_scaling,
            mtp_block_spec=get_gpt_mtp_block_spec(config, spec, False, stage)
            if args.mtp_num_layers and is_last
            else None,
            vp_stage=stage,
        )
        chunks.append(model.eval())
    return chunks


def load(layout, args, chunks):
    tracked = Path(args.load, "latest_checkpointed_iteration.txt").read_text()
    folder = Path(args.load, tracked if tracked == "release" else f"iter_{int(tracked):07}")
    if args.ckpt_format == "torch":
        state = torch.load(folder.joinpath(*naming.rank_file(layout).parts[-2:]), weights_only=False)
    else:
        state = dist_checkpointing.load(models.sharded(chunks), str(folder), strict="raise_all")
    assert state["args"].padded_vocab_size == args.padded_vocab_size
    for key, chunk in zip(models.chunk_keys(chunks), chunks, strict=True):
        chunk.load_state_dict(state[key])


def save(layout, args, chunks, folder, rounded):
    for parameter in (parameter for chunk in chunks for parameter in chunk.parameters() if rounded):
        parameter.data = parameter.data.bfloat16()
    common = {"args": args, "iteration": 10, "checkpoint_version": 3.0}
    keyed = dict(zip(models.chunk_keys(chunks), chunks, strict=True))
    if 0 in (parallel_state.get_expert_data_parallel_rank(), parallel_state.get_data_parallel_rank()):
        path = folder.joinpath("torch", *naming.rank_file(layout).parts[1:])
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(common | {key: chunk.state_dict_for_save_checkpoint() for key, chunk in keyed.items()}, path)
    metadata = models.sharding_metadata() | {"singleton_local_shards": getattr(args, "singleton_local_shards", False)}
    sharded = {key: chunk.sharded_state_dict(metadata=metadata) for key, chunk in keyed.items()}
    (folder / "torch_dist" / layout.folder).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(common | sharded, str(folder / "torch_dist" / layout.folder))


def work(layout, args, folder, live):
    grouped_gemm_util.assert_grouped_gemm_is_available = lambda: None  # only running them needs that GPU package
    multi_latent_attention.HAVE_TE = False  # it takes megatron-core's stand-ins for Transformer Engine
    chunks = build(layout, args)
    if args.load:
        load(layout, args, chunks)
    if live:
        live_oracle.work(layout, chunks, folder, **live)
    elif not args.moe_grouped_gemm and not args.mtp_num_layers:
        logits = models.forward(layout, chunks, torch.load(folder / "tokens.pt"))
        if dist.get_rank() == layout.world - 1:
            torch.save(logits, folder / "logits.pt")
    save(layout, args, chunks, folder, rounded=not live)


def run(flags, folder, tokens, changes=None, live=None, dp=1):
    args = trainer_args.parse(flags, tokens, changes or {})
    layout = Case(
        "the oracle",
        model=None,
        format=args.ckpt_format,
        special="",
        tp=args.tensor_model_parallel_size,
        pp=args.pipeline_model_parallel_size,
        ep=args.expert_model_parallel_size,
        etp=args.expert_tensor_parallel_size,
        dp=dp,
        vpp=args.virtual_pipeline_model_parallel_size,
    )
    cpu.launch(layout, work, args, Path(folder), live)


def load_llava(case, folder):
    os.chdir(folder)
    (model,) = models.build(case, torch.float32)
    if case.format == "torch":
        model.load_state_dict(torch.load(naming.rank_file(case), weights_only=False)["model"])
    else:
        loaded = dist_checkpointing.load(models.sharded([model]), f"checkpoint/{case.folder}", strict="raise_all")
        model.load_state_dict(loaded["model"])
    torch.save(model.state_dict(), f"loaded_{dist.get_rank()}.pt")


def run_llava(llava, folder):
    """Has the corpus's LLaVA, with the changes in `llava`, load `folder/checkpoint` and write out what it holds."""
    case = next(case for case in CASES if case.name == "llava_torch_tp2_pp1")
    cpu.launch(dataclasses.replace(case, **llava), load_llava, folder)


def serve():
    transformers.Qwen2ForCausalLM, transformers.Qwen3MoeForCausalLM  # noqa: B018 - imported once, not in each rank
    logging.disable(logging.WARNING)
    gc.freeze()  # or each rank's collector would copy all that it inherits
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # whatever the ranks print goes to the log
        for line in sys.stdin:
            try:
                job = json.loads(line)
                (run_llava if "llava" in job else run)(**job)
                print("done", file=replies, flush=True)
            except Exception:
                traceback.print_exc()
                print("failed", file=replies, flush=True)


if __name__ == "__main__":
    serve()
