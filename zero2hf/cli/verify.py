"""`zero2hf verify`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import zero2hf
from zero2hf.cli.arguments import add_common_options, add_model_options, add_source_options, flag, option
from zero2hf.text import count, size

SUMMARY = "check every byte of a checkpoint or export, or that two hold the same weights"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    parser.add_argument("other", metavar="OTHER", nargs="?", help="what to compare PATH with")
    group = parser.add_argument_group("source")
    add_source_options(group)
    option(group, "--weights", choices=("masters", "module"), help="which of a checkpoint's weights to compare")
    flag(group, "--allow-nonfinite", "only warn of NaN and infinity")
    group = parser.add_argument_group("as given to convert")
    add_model_options(group)
    option(group, "--adapter", metavar="NAME", help="the one of several adapters that was exported")
    option(group, "--adapter-config", metavar="PATH", help="adapter_config.json, when it is not near the checkpoint")
    option(group, "--adapter-dir", metavar="DIR", help="where the export's adapter is")
    add_common_options(parser, writes=False)


def run(options: dict[str, Any]) -> zero2hf.Verification:
    return zero2hf.verify(**options)


def describe(result: zero2hf.Verification) -> Iterator[str]:
    yield from (f"Fault: {fault}" for fault in result.faults)
    for difference in result.differences:
        largest = "" if difference.largest is None else f", by at most {difference.largest:.3g}"
        yield f"{difference.name} {difference.problem}{largest}"
    checked = f"{count(result.tensors, 'tensor')}, {size(result.bytes_checked)}"
    faults = count(len(result.faults), "fault")
    if result.other is None:
        yield f"{result.path} is sound: {checked}" if result.ok else f"{result.path} has {faults}"
    elif result.ok:
        yield f"{result.path} and {result.other} hold the same weights: {checked}"
    else:
        yield f"{result.path} and {result.other} do not agree: {count(len(result.differences), 'difference')}, {faults}"
