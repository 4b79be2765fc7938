"""`zero2hf reshard`."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator
from typing import Any

import zero2hf
from zero2hf.cli.arguments import add_common_options, add_megatron_options, add_source_options, flag, option
from zero2hf.cli.summary import headline
from zero2hf.text import count, size

SUMMARY = "write a checkpoint or a model at any parallel layout, for Megatron, ModelScope or vLLM"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a Hugging Face folder, or anything that convert reads")
    parser.add_argument("output_dir", metavar="DST", help="the folder to load from")
    group = parser.add_argument_group("output (sizes default to a Megatron source's, else to 1)")
    option(group, "--format", metavar="F", help="torch_dist, torch, modelscope or vllm (default: the source's)")
    for name, what in (
        ("--tp", "tensor-parallel size"),
        ("--pp", "pipeline-parallel size"),
        ("--vpp", "virtual stages on each pipeline rank"),
        ("--ep", "expert-parallel size"),
        ("--etp", "tensor-parallel size of the experts (default: as --tp, unless the source's differ)"),
    ):
        option(group, name, type=int, metavar="N", help=what)
    option(group, "--num-layers-per-pp-rank", type=int, nargs="+", metavar="N", help="for uneven stages")
    option(group, "--layer-spec", choices=("te", "local"), help="whose names (default: the source's, else te)")
    option(
        group, "--padded-vocab-size", type=int, metavar="N", help="rows of the embedding (default: as Megatron pads)"
    )
    option(group, "--dtype", help="auto (default: the source's), bf16, fp16 or fp32")
    option(group, "--max-shard-size", metavar="SIZE", help="of a .distcp or vLLM file (default: 5GB)")
    flag(group, "--distributed", "share the work among the processes of torchrun or srun")

    group = parser.add_argument_group("source")
    add_source_options(group)
    option(group, "--weights", choices=("masters", "module"), help="ZeRO's fp32 masters (default) or its 16-bit copy")
    option(group, "--config", metavar="PATH_OR_ID", help="where config.json is")
    option(group, "--base", "--hf-dir", metavar="PATH_OR_ID", help="the same, and the source of frozen weights")
    add_megatron_options(group)
    option(group, "--prefix", metavar="P", help="which sub-module is the model, when that cannot be told")
    option(group, "--extra", action="append", metavar="PATTERN", help="tensors that are no part of the model")
    option(group, "--import", dest="imports", action="append", metavar="MODULE", help="a module that defines the model")
    flag(group, "--merge-lora", "merge a checkpoint's adapter into the model")
    flag(group, "--allow-nonfinite", "keep NaN and infinity instead of refusing them")
    add_common_options(parser, writes=True)


def run(options: dict[str, Any]) -> zero2hf.Resharding:
    return zero2hf.reshard(**options)


def _facts(result: zero2hf.Resharding) -> Iterator[str | None]:
    yield from (result.family, result.dtype, result.format, f"TP {result.tp}, PP {result.pp}, EP {result.ep}")
    if result.vpp > 1:
        yield f"virtual PP {result.vpp}"
    if result.megatron_args and result.etp != result.tp:
        yield f"expert TP {result.etp}"
    if len(set(result.layers_per_stage)) > 1:
        yield f"layers {'+'.join(map(str, result.layers_per_stage))}"
    if result.iteration is not None:
        yield f"iteration {result.iteration}"


def describe(result: zero2hf.Resharding) -> Iterator[str]:
    written = f"{count(len(result.files), 'file')}, {size(sum(result.files.values()))}"
    yield headline(result.status, "resharding", result.source, result.seconds, written)
    yield f"  output   {result.output_dir} ({', '.join(filter(None, _facts(result)))})"
    if result.status == "dry run":
        yield from (f"  {size(nbytes):>9}  {path}" for path, nbytes in result.files.items())
        yield from (
            f"  {name} <- {', '.join(parts)}" if parts else f"  {name}" for name, parts in result.mapping.items()
        )
    if result.megatron_args:
        yield "Load it in Megatron-LM with:"
        yield f"  {shlex.join(result.megatron_args)}"
    if result.vllm_command:
        yield "Serve it with:"
        yield f"  {result.vllm_command}"
