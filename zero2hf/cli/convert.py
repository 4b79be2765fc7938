"""`zero2hf convert`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import zero2hf
from zero2hf.cli.arguments import add_common_options, add_model_options, add_source_options, flag, option
from zero2hf.cli.summary import headline
from zero2hf.text import count, size, some

SUMMARY = "turn a checkpoint into a Hugging Face model and PEFT adapter (the default command)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint_dir", metavar="CHECKPOINT_DIR", help="a step, a tag, a file in one, or a run")
    parser.add_argument(
        "output_dir",
        metavar="OUTPUT_DIR",
        nargs="?",
        help="default: hf/ in the step folder; for m4, unwrapped_model/",
    )
    group = parser.add_argument_group("source")
    add_source_options(group)
    option(
        group,
        "--weights",
        choices=("masters", "module"),
        help="the fp32 masters (default) or the 16-bit copy",
    )
    flag(group, "--allow-nonfinite", "keep NaN and infinity instead of refusing them")
    group = parser.add_argument_group("model")
    add_model_options(group)
    option(
        group,
        "--extra",
        action="append",
        metavar="PATTERN",
        help="trained tensors that are no part of the model",
    )

    group = parser.add_argument_group("output")
    option(group, "--dtype", help="auto (default: as trained; bf16 for m4), bf16, fp16 or fp32")
    option(group, "--max-shard-size", metavar="SIZE", help="default: 5GB")
    option(group, "--format", choices=("safetensors", "bin"), help="default: safetensors")
    option(
        group,
        "--safe-serialization",
        dest="format",
        action="store_const",
        const="safetensors",
        help=argparse.SUPPRESS,
    )
    flag(group, "--distributed", "share the work among the processes of torchrun or srun")
    flag(group, "--raw", "no model: the state dict under its training names")
    flag(group, "--exclude-frozen-parameters", "only what was trained; implies --raw")

    group = parser.add_argument_group("adapter")
    flag(group, "--merge-lora", "one plain model with the adapter merged in")
    flag(group, "--adapter-only", "the adapter without the model")
    option(group, "--adapter", metavar="NAME", help="only this one of several adapters")
    option(
        group,
        "--adapter-config",
        metavar="PATH",
        help="adapter_config.json, when it is not near the checkpoint",
    )
    option(group, "--adapter-dir", metavar="DIR", help="default: OUTPUT_DIR/adapter; for m4, unwrapped_adapter/")
    option(group, "--adapter-dtype", metavar="DTYPE", help="default: as PEFT saves it, LoRA weights in fp32")
    add_common_options(parser, writes=True)


def run(options: dict[str, Any]) -> zero2hf.Conversion:
    return zero2hf.convert(**options)


def describe(result: zero2hf.Conversion) -> Iterator[str]:
    written = f"{count(result.tensors, 'tensor')}, {size(sum(result.files.values()))}"
    yield headline(result.status, "converting", result.checkpoint, result.seconds, written)
    if result.model_dir:
        yield f"  model    {result.model_dir} ({result.model_class or 'training names'}, {result.dtype})"
    if result.adapter_dir:
        yield f"  adapter  {result.adapter_dir} ({', '.join(result.adapters)})"
    if result.extra_file:
        yield f"  extra    {result.extra_file} (no part of the model: {some(result.extra_tensors)})"
    if result.status == "dry run":
        yield from (f"  {size(nbytes):>9}  {path}" for path, nbytes in result.files.items())
        yield from (f"  {name} <- {origin}" for name, origin in result.mapping.items())
    else:
        yield "Load it with:"
        yield f"  {result.load_with}"
