"""What a resharded checkpoint may replace in its folder, and the order that keeps the folder truthful."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from zero2hf.containers import hf_weights
from zero2hf.core.plan import Plan
from zero2hf.engine.readback import file_matches
from zero2hf.errors import OutputError
from zero2hf.filesystems.files import is_dir, lexists, list_folder, real_path
from zero2hf.filesystems.local import require_folder, sync_folder
from zero2hf.formats.megatron import modelscope_folder
from zero2hf.formats.megatron.folders import TRACKER
from zero2hf.pipeline.replacing import all_or_none
from zero2hf.text import some

# For each kind of output, what shows that a folder holds one. Two kinds in one folder would hide each other.
_SIGNS = {
    "Megatron": (TRACKER,),
    "ModelScope": modelscope_folder.PATTERNS,
    "vLLM": ("model-rank-*.safetensors", "model-pp-*.safetensors"),
}
_KINDS = {"torch": "Megatron", "torch_dist": "Megatron", "modelscope": "ModelScope", "vllm": "vLLM"}


def _matches(output: Path, patterns: Iterable[str]) -> list[str]:
    return sorted(str(path.relative_to(output)) for pattern in patterns for path in output.glob(pattern))


def _units(plan: Plan) -> list[str]:
    """What is moved into place, in that order."""
    loose = [name for name in plan.files if name != plan.entry and name.partition("/")[0] != plan.folder]
    return [*filter(None, [plan.folder]), *loose, plan.entry]


def _going(plan: Plan, output: Path) -> list[str]:
    names = dict.fromkeys((*reversed(_units(plan)), *_matches(output, plan.stale)))
    return [name for name in names if lexists(output / name)]


def is_in_place(plan: Plan, output: Path, threads: int) -> bool:
    """Equal models give equal bytes, so the files themselves tell whether the work is done."""
    if set(_going(plan, output)) != set(_units(plan)):
        return False
    if plan.folder and set(_matches(output, [f"{plan.folder}/*"])) - {"/".join(n.split("/")[:2]) for n in plan.files}:
        return False
    return all(file_matches(output / name, layout, threads) for name, layout in plan.files.items())


def _require_no_other_kind(kind: str, output: Path) -> None:
    present = list_folder(output) if is_dir(output) else []
    others = [name for name in present if name == "latest" or hf_weights.MODEL_FILES.fullmatch(name)]
    others += _matches(output, (sign for other, signs in _SIGNS.items() if other != kind for sign in signs))
    if others:
        raise OutputError(f"{output} holds {others[0]}, which a {kind} checkpoint would hide. Choose another folder.")


def require_replaceable(plan: Plan, output: Path, inputs: Iterable[Path], force: bool) -> None:
    require_folder(output)
    names = _going(plan, output)
    going = {Path(real_path((output / name).parent), Path(name).name) for name in names}
    for path in inputs:
        spellings = (real_path(path), Path(real_path(path.parent), path.name))
        if any(going & {spelling, *spelling.parents} for spelling in spellings):
            raise OutputError(f"{path} is an input, and would be replaced. Choose another output folder.")
    _require_no_other_kind(_KINDS[plan.format], output)
    if not force and (taken := sorted({*names, *_matches(output, plan.rivals)})):
        raise OutputError(
            f"{output} already holds {some(taken)}. Pass --force to write the {_KINDS[plan.format]} checkpoint "
            "there all the same, or choose another folder."
        )


def commit(plan: Plan, staging: Path, output: Path) -> None:
    """Loaders go by the entry, which therefore goes first and comes back last."""
    for folder, _, _ in os.walk(staging):
        sync_folder(Path(folder))
    *body, entry = _units(plan)
    with all_or_none() as renames:
        for name in _going(plan, output):
            if name == plan.folder:
                renames.move(output / name, staging / ".replaced")
            else:
                renames.set_aside(output / name, staging)
        sync_folder(output)
        for names in (body, [entry]):
            for name in names:
                renames.move(staging / name, output / name)
            for parent in {output, *((output / name).parent for name in names)}:
                sync_folder(parent)
