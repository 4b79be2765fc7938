"""Build, save, convert and compare one model type."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

import zero2hf

from . import checkpoint, tiny
from .outcome import Outcome, Verdict, describe

Tensors = dict[str, Tensor]


def run(model_type: str, folder: Path, stage: int | None, build_only: bool) -> Iterator[Outcome]:
    """Each outcome yielded is the one that stands if the process dies before the next."""
    yield Outcome(Verdict.NOT_BUILT, detail="out of time or memory")
    stage = stage or 2 + zlib.crc32(model_type.encode()) % 2
    try:
        model = tiny.build(model_type)
        model.save_pretrained(folder / "expected-fp32")
        checkpoint.write_step(model, folder / "checkpoint", stage)
    except Exception as error:
        yield Outcome(Verdict.NOT_BUILT, detail=describe(error))
        return
    architecture = type(model).__name__
    expected = {"fp32": _read(folder / "expected-fp32")}
    if _keeps_fp32(model) and (bf16 := _expected_in_bf16(type(model), folder, expected["fp32"])):
        expected["bf16"] = bf16
    scope = f"stage {stage}, {' and '.join(expected)}"
    if build_only:
        yield Outcome(Verdict.BUILT, architecture, scope)
        return

    yield Outcome(Verdict.CRASHED, architecture, "out of time or memory")
    for dtype, tensors in expected.items():
        try:
            zero2hf.convert(folder / "checkpoint", folder / dtype, dtype=dtype)
        except Exception as error:
            verdict = Verdict.REFUSED if isinstance(error, zero2hf.Error) else Verdict.CRASHED
            yield Outcome(verdict, architecture, f"stage {stage}, {dtype}: {describe(error)}")
            return
        yield Outcome(Verdict.WRONG, architecture, f"stage {stage}, {dtype}: the output cannot be read")
        if faults := list(_differences(_read(folder / dtype), tensors)):
            detail = f"stage {stage}, {dtype}, {len(faults)} faults: {'; '.join(faults[:3])}"
            yield Outcome(Verdict.WRONG, architecture, detail)
            return
        yield Outcome(Verdict.CRASHED, architecture, "out of time or memory")
    yield Outcome(Verdict.MATCH, architecture, scope)


def _keeps_fp32(model: torch.nn.Module) -> bool:
    """For other models a 16-bit export is a plain cast, which is not worth the time."""
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    return any(getattr(module, name, None) for module in model.modules() for name in lists)


def _expected_in_bf16(model_class: Any, folder: Path, fp32: Tensors) -> Tensors | None:
    """None where transformers cannot load its own folder and save the same names again."""
    try:
        model = model_class.from_pretrained(folder / "expected-fp32", dtype=torch.bfloat16)
        model.save_pretrained(folder / "expected-bf16")
    except Exception:
        return None
    saved = _read(folder / "expected-bf16")
    if saved.keys() != fp32.keys():
        return None
    # Only the dtypes are taken, since a few classes initialise some tensors anew on loading.
    # Integers stay as they are, though loading turns a counter inside an fp32-kept module into a float.
    return {name: t.to(saved[name].dtype) if t.is_floating_point() else t for name, t in fp32.items()}


def _read(folder: Path) -> Tensors:
    return {name: t for path in folder.glob("model*.safetensors") for name, t in load_file(path).items()}


def _differences(found: Tensors, expected: Tensors) -> Iterator[str]:
    for name in sorted(found.keys() | expected.keys()):
        if name not in found or name not in expected:
            yield f"{name} is {'unexpected' if name in found else 'missing'}"
            continue
        ours, theirs = found[name], expected[name]
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            yield f"{name} is {ours.dtype} {list(ours.shape)}, not {theirs.dtype} {list(theirs.shape)}"
        elif not torch.equal(ours.flatten().view(torch.uint8), theirs.flatten().view(torch.uint8)):
            yield f"{name} has other values"
