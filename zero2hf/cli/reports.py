"""The text that each command prints of its result."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import zero2hf
from zero2hf.cli import charts
from zero2hf.core.results import Exported
from zero2hf.text import count, size, some

_BAR_WIDTH = 40


def _headline(status: str, doing: str, what: object, seconds: float, amount: str, would: str = "write") -> str:
    """`status` is a result's: "converted", "already converted" or "dry run", and `doing` is then "converting"."""
    if status == "dry run":
        return f"Dry run: {doing} {what} would {would} {amount}"
    if status.startswith("already"):
        return f"{status.capitalize()}, so nothing was done: {what}"
    return f"{status.capitalize()} {what} in {seconds:.1f} s: {amount}"


def describe_conversion(result: zero2hf.Conversion) -> Iterator[str]:
    return _describe_export(result, "converting", result.checkpoint)


def describe_averaging(result: zero2hf.Averaging) -> Iterator[str]:
    headline, *rest = _describe_export(result, "averaging", count(len(result.sources), "model"))
    yield headline
    yield from (f"  {share:<8.4g} {path}" for share, path in zip(result.coefficients, result.sources, strict=True))
    yield from rest


def _describe_export(result: Exported, doing: str, what: object) -> Iterator[str]:
    written = f"{count(result.tensors, 'tensor')}, {size(sum(result.files.values()))}"
    yield _headline(result.status, doing, what, result.seconds, written)
    if result.model_dir:
        yield f"  model    {result.model_dir} ({result.model_class or 'training names'}, {result.dtype})"
    if result.adapter_dir:
        yield f"  adapter  {result.adapter_dir} ({', '.join(result.adapters)})"
    if result.extra_file:
        yield f"  extra    {result.extra_file} (no part of the model: {some(result.extra_tensors)})"
    if result.push:
        yield f"  hub      {result.push}" + (f": {result.push.url}" if result.push.url else "")
    if result.status == "dry run":
        yield from (f"  {size(nbytes):>9}  {path}" for path, nbytes in result.files.items())
        yield from (f"  {name} <- {origin}" for name, origin in result.mapping.items())
    else:
        yield "Load it with:"
        yield f"  {result.load_with}"


def _layout_facts(result: zero2hf.Resharding) -> Iterator[str | None]:
    yield from (result.family, result.dtype, result.format)
    if result.world_size:
        yield f"stage {result.stage}, {count(result.world_size, 'rank')}"
    if not result.world_size or result.tp * result.pp * result.ep > 1:
        yield f"TP {result.tp}, PP {result.pp}, EP {result.ep}"
    if result.vpp > 1:
        yield f"virtual PP {result.vpp}"
    if result.megatron_args and result.etp != result.tp:
        yield f"expert TP {result.etp}"
    if len(set(result.layers_per_stage)) > 1:
        yield f"layers {'+'.join(map(str, result.layers_per_stage))}"
    if result.iteration is not None:
        yield f"iteration {result.iteration}"


def describe_resharding(result: zero2hf.Resharding) -> Iterator[str]:
    written = f"{count(len(result.files), 'file')}, {size(sum(result.files.values()))}"
    yield _headline(result.status, "resharding", result.source, result.seconds, written)
    yield f"  output   {result.output_dir} ({', '.join(filter(None, _layout_facts(result)))})"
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
    if result.micro_batch:
        yield f"Keep the global batch of {result.global_batch} with:"
        yield f"  micro-batch {result.micro_batch}, gradient accumulation {result.accumulation}"
    elif result.global_batch:
        yield f"No micro-batch and accumulation keep the global batch of {result.global_batch} at this world size."
        yield "Choose a world size that divides it, or train on with another global batch."


def describe_stripping(result: zero2hf.Stripping) -> Iterator[str]:
    what = f"{result.checkpoint} {f'into {result.output_dir}' if result.output_dir else 'in place'}"
    sizes = f"{size(result.bytes_before)} to {size(result.bytes_after)}"
    yield _headline(result.status, "stripping", what, result.seconds, sizes, would="take it from")


def _layers(layers: Sequence[zero2hf.LayerChange]) -> Iterator[str]:
    unchanged, tensors = sum(layer.unchanged for layer in layers), sum(layer.tensors for layer in layers)
    if unchanged < tensors:
        rows = [(each.name, f"{each.relative_change:.3g}", f"{each.unchanged} of {each.tensors}") for each in layers]
        yield from charts.table([("layer", "relative change", "tensors unchanged"), *rows])
        yield f"Unchanged: {unchanged:,} of {count(tensors, 'tensor')}"


def describe_verification(result: zero2hf.Verification) -> Iterator[str]:
    yield from (f"Fault: {fault}" for fault in result.faults)
    for difference in result.differences:
        largest = "" if difference.largest is None else f", by at most {difference.largest:.3g}"
        yield f"{difference.name} {difference.problem}{largest}"
    yield from _layers(result.layers)
    checked = f"{count(result.tensors, 'tensor')}, {size(result.bytes_checked)}"
    faults = count(len(result.faults), "fault")
    if result.other is None:
        yield f"{result.path} is sound: {checked}" if result.ok else f"{result.path} has {faults}"
    elif result.ok:
        yield f"{result.path} and {result.other} hold the same weights: {checked}"
    else:
        yield f"{result.path} and {result.other} do not agree: {count(len(result.differences), 'difference')}, {faults}"


def describe_sweep(result: zero2hf.Sweep) -> Iterator[str]:
    """Only the totals: each step was printed as it was done."""
    tally = Counter(step.status for step in result.steps)
    yield ", ".join([count(len(result.steps), "step"), *(f"{number} {status}" for status, number in tally.items())])
    if result.try_later:
        yield "The newest step has not finished saving. Try later."


def _parameters(number: int | None) -> str | None:
    return None if number is None else f"{number:,} parameters"


def _parallelism(report: zero2hf.Inspection) -> str:
    return ", ".join(f"{name.upper()} {number}" for name, number in report.parallelism.items())


def _facts(report: zero2hf.Inspection) -> Iterator[str]:
    base = {True: "left out (frozen weights are not in the checkpoint)", False: "in the checkpoint", None: None}
    logged = charts.shown_metrics(report)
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
        "logged": ", ".join(f"{name} {report.metrics[name]:.4g}" for name in logged if name in report.metrics) or None,
    }
    return (f"  {label:10}{value}" for label, value in rows.items() if value is not None)


def _chart(report: zero2hf.Inspection) -> Iterator[str]:
    total = sum(report.sizes.values()) or 1
    for use, nbytes in report.sizes.items():
        bar = "#" * max(round(_BAR_WIDTH * nbytes / total), bool(nbytes))
        yield f"  {use:10}{bar:{_BAR_WIDTH}} {size(nbytes):>9} {nbytes / total:4.0%}"
    if "copies" in report.sizes and report.frozen_parameters and not report.base_left_out:
        yield "  The copies include the frozen weights, which are nowhere else in the checkpoint."


def _names_of_steps(report: zero2hf.Inspection) -> list[str]:
    root = os.path.commonpath([step.path.parent for step in report.steps])
    return [os.path.relpath(step.path, root) for step in report.steps]


def _metrics(report: zero2hf.Inspection) -> Iterator[str]:
    if metrics := charts.shown_metrics(report):
        rows = [["", *metrics, ""]]
        for name, step in zip(_names_of_steps(report), report.steps, strict=True):
            mark = "DIVERGED" if step.diverged else "best" if report.best and report.best.path == step.path else ""
            rows.append([name, *(f"{step.metrics[key]:.5g}" if key in step.metrics else "-" for key in metrics), mark])
        yield from charts.table(rows)


def _verdicts(report: zero2hf.Inspection) -> Iterator[str]:
    if best := report.best:
        export = f"Its export is {best.export}" if best.export else "It has no export in the default place"
        extreme = "lowest" if best.lowest else "highest"
        yield f"Best: step {best.step}, with the {extreme} {best.metric} ({best.value:.5g}). {export}"
        yield from filter(None, [best.passed_over])
    if report.diverged:
        yield f"DIVERGED: {report.diverged}"


def _steps(report: zero2hf.Inspection) -> Iterator[str]:
    names = _names_of_steps(report)
    for name, step in zip(names, report.steps, strict=True):
        states = ["whole" if step.ok else "BROKEN", "unfinished" * (not step.finished), "converted" * bool(step.export)]
        states.append("stripped" * (step.ok and bool(step.stage) and not step.sizes.get("moments")))
        facts = [f"step {step.step}", _parallelism(step) or (step.stage is not None and f"stage {step.stage}")]
        facts.append(step.ranks is not None and f"{step.ranks} ranks")
        layout = ", ".join(fact for fact in facts if fact) if step.ok or step.ranks else "unreadable"
        state = ", ".join(filter(None, states)) + "".join(f": {problem}" for problem in step.problems[:1])
        yield f"  {name:{max(map(len, names))}}  {layout}  {size(sum(step.sizes.values())):>9}  {state}"


def _tensors(report: zero2hf.Inspection) -> Iterator[str]:
    width = min(100, max(len(tensor.name) for tensor in report.tensors))
    for tensor in report.tensors:
        shape = "left out" if tensor.shape is None else str(list(tensor.shape))
        tie = f", tied to {tensor.tied_to}" if tensor.tied_to else ""
        yield f"  {tensor.name:{width}}  {shape:20} {tensor.dtype:9} {tensor.role or ''}{tie}".rstrip()


def describe_inspection(report: zero2hf.Inspection) -> Iterator[str]:
    yield str(report.path)
    sections = [
        _facts(report) if report.kind != "run" else (),
        _chart(report),
        _steps(report) if report.steps else (),
        _metrics(report) if report.steps else (),
        charts.curves(report),
        _verdicts(report),
        _tensors(report) if report.tensors else (),
        [f"Hollow, so do not use it: {path}" for path in report.hollow if report.kind == "checkpoint"],
        [f"Problem: {problem}" for problem in report.problems],
        [f"Next: {report.next_command}"] if report.next_command else (),
    ]
    for number, lines in enumerate(filter(None, map(list, sections))):
        yield from ["", *lines] if number else lines


DESCRIBERS: dict[str, Callable[[Any], Iterator[str]]] = {
    "convert": describe_conversion,
    "inspect": describe_inspection,
    "verify": describe_verification,
    "average": describe_averaging,
    "strip": describe_stripping,
    "sweep": describe_sweep,
    "reshard": describe_resharding,
}
