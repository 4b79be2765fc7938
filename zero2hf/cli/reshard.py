"""`zero2hf reshard`."""

from __future__ import annotations

import argparse
import shlex
from collections.abc import Iterator
from typing import Any

import zero2hf
from zero2hf.cli.arguments import add_common_options, add_megatron_options, add_source_options, flag, option
from zero2hf.text import count, size

SUMMARY = "write a Hugging Face model or a checkpoint as a checkpoint that Megatron loads"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a Hugging Face folder, or anything that convert reads")
    parser.add_argument("output_dir", metavar="DST", help="the folder for Megatron's --load")
    group = parser.add_argument_group("output (a Megatron source gives the defaults)")
    option(group, "--format", metavar="F", help="torch_dist (default), or torch for one file per rank")
    for name, what in (("--tp", "tensor"), ("--pp", "pipeline"), ("--ep", "expert")):
        option(group, name, type=int, metavar="N", help=f"{what}-parallel size (default: 1)")
    option(group, "--layer-spec", choices=("te", "local"), help="whose names to use (default: te, Transformer Engine)")
    option(group, "--padded-vocab-size", type=int, metavar="N", help="default: the next multiple of 128 times --tp")
    option(group, "--dtype", help="auto (default: the source's), bf16, fp16 or fp32")
    option(group, "--max-shard-size", metavar="SIZE", help="of a .distcp file (default: 5GB)")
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


def describe(result: zero2hf.Resharding) -> Iterator[str]:
    written = f"{count(len(result.files), 'file')}, {size(sum(result.files.values()))}"
    yield {
        "resharded": f"Resharded {result.source} in {result.seconds:.1f} s: {written}",
        "already resharded": f"Already resharded, so nothing was done: {result.source}",
        "dry run": f"Dry run: resharding {result.source} would write {written}",
    }[result.status]
    layout = f"TP {result.tp}, PP {result.pp}, EP {result.ep}"
    yield f"  output   {result.output_dir} ({result.family}, {result.dtype}, {result.format}, {layout})"
    if result.status == "dry run":
        yield from (f"  {size(nbytes):>9}  {path}" for path, nbytes in result.files.items())
        yield from (f"  {name} <- {', '.join(parts)}" for name, parts in result.mapping.items())
    yield "Load it in Megatron-LM with:"
    yield f"  {shlex.join(result.megatron_args)}"
