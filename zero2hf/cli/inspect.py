"""`zero2hf inspect`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import zero2hf
from zero2hf.cli.arguments import add_common_options, add_source_options, flag
from zero2hf.text import size

SUMMARY = "say what a checkpoint, export or run holds and what to do next, from metadata alone"
ALWAYS_PRINTS = True
_BAR_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH")
    add_source_options(parser)
    flag(parser, "--tensors", "list every tensor")
    add_common_options(parser, writes=False)


def run(options: dict[str, Any]) -> zero2hf.Inspection:
    listed = options.pop("tensors")
    result = zero2hf.inspect(**options)
    return result if listed else replace(result, tensors=())


def _parameters(number: int | None) -> str | None:
    return None if number is None else f"{number:,} parameters"


def _parallelism(report: zero2hf.Inspection) -> str:
    return ", ".join(f"{name.upper()} {number}" for name, number in report.parallelism.items())


def _facts(report: zero2hf.Inspection) -> Iterator[str]:
    base = {True: "left out (frozen weights are not in the checkpoint)", False: "in the checkpoint", None: None}
    rows = {
        "trainer": report.trainer,
        "format": report.format,
        "release": report.release,
        "stage": report.stage,
        "ranks": report.ranks,
        "layout": _parallelism(report) or None,
        "step": report.step,
        "tags": ", ".join(report.tags) or None,
        "precision": report.precision,
        "model": report.model_class or ("unknown: nothing in or near it names a known one" if report.ok else None),
        "trained": _parameters(report.trained_parameters),
        "frozen": _parameters(report.frozen_parameters),
        "base": base[report.base_left_out],
        "adapters": ", ".join(report.adapters) or "none",
        "output": None if report.output_bytes is None else f"about {size(report.output_bytes)}",
        "export": report.export,
    }
    return (f"  {label:10}{value}" for label, value in rows.items() if value is not None)


def _chart(report: zero2hf.Inspection) -> Iterator[str]:
    total = sum(report.sizes.values()) or 1
    for use, nbytes in report.sizes.items():
        bar = "#" * max(round(_BAR_WIDTH * nbytes / total), bool(nbytes))
        yield f"  {use:10}{bar:{_BAR_WIDTH}} {size(nbytes):>9} {nbytes / total:4.0%}"
    if "copies" in report.sizes and report.frozen_parameters and not report.base_left_out:
        yield "  The copies include the frozen weights, which are nowhere else in the checkpoint."


def _steps(report: zero2hf.Inspection) -> Iterator[str]:
    root = os.path.commonpath([step.path.parent for step in report.steps])
    names = [os.path.relpath(step.path, root) for step in report.steps]
    for name, step in zip(names, report.steps, strict=True):
        states = ["whole" if step.ok else "BROKEN", "unfinished" * (not step.finished), "converted" * bool(step.export)]
        states.append("stripped" * (step.ok and bool(step.stage) and not step.sizes["moments"]))
        spread = _parallelism(step) or f"stage {step.stage}"
        layout = f"step {step.step}, {spread}, {step.ranks} ranks" if step.ranks else "unreadable"
        state = ", ".join(filter(None, states)) + "".join(f": {problem}" for problem in step.problems[:1])
        yield f"  {name:{max(map(len, names))}}  {layout}  {size(sum(step.sizes.values())):>9}  {state}"


def _tensors(report: zero2hf.Inspection) -> Iterator[str]:
    width = min(100, max(len(tensor.name) for tensor in report.tensors))
    for tensor in report.tensors:
        shape = "left out" if tensor.shape is None else str(list(tensor.shape))
        tie = f", tied to {tensor.tied_to}" if tensor.tied_to else ""
        yield f"  {tensor.name:{width}}  {shape:20} {tensor.dtype:9} {tensor.role or ''}{tie}".rstrip()


def describe(report: zero2hf.Inspection) -> Iterator[str]:
    yield str(report.path)
    sections = [
        _facts(report) if report.kind != "run" else (),
        _chart(report),
        _steps(report) if report.steps else (),
        _tensors(report) if report.tensors else (),
        [f"Hollow, so do not use it: {path}" for path in report.hollow if report.kind == "checkpoint"],
        [f"Problem: {problem}" for problem in report.problems],
        [f"Next: {report.next_command}"] if report.next_command else (),
    ]
    for number, lines in enumerate(filter(None, map(list, sections))):
        yield from ["", *lines] if number else lines
