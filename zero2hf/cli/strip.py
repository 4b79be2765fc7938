"""`zero2hf strip`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import zero2hf
from zero2hf.cli.arguments import add_common_options, add_source_options, flag
from zero2hf.cli.summary import headline
from zero2hf.text import size

SUMMARY = "drop the optimizer's moments, which leaves about a third of the checkpoint"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint_dir", metavar="CHECKPOINT_DIR")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", nargs="?", help="where the stripped copy of the step goes")
    flag(parser, "--in-place", "replace the checkpoint's own files; training cannot resume its optimizer from them")
    add_source_options(parser)
    add_common_options(parser, writes=True)


def run(options: dict[str, Any]) -> zero2hf.Stripping:
    return zero2hf.strip(**options)


def describe(result: zero2hf.Stripping) -> Iterator[str]:
    what = f"{result.checkpoint} {f'into {result.output_dir}' if result.output_dir else 'in place'}"
    sizes = f"{size(result.bytes_before)} to {size(result.bytes_after)}"
    yield headline(result.status, "stripping", what, result.seconds, sizes, would="take it from")
