"""Make one case's folder, step by step. Each step is a fork whose working folder is the case's."""

from __future__ import annotations

import importlib
import shutil
from collections.abc import Callable
from pathlib import Path

import transformers

from . import autotp, engines, frameworks, wrappers
from .case import Case
from .describe import describe
from .expected import write_expected
from .forks import in_forks, run_ranks

THIRD_PARTY_FILES = ("zero_to_fp32.py", "zero_to_torch.py", "README.md")
SCRATCH_FOLDERS = ("run", "swap")

LAYOUTS: dict[str, Callable[[Case], None]] = {
    "engine": engines.run_engine,
    "universal": engines.run_engine,
    "from-scratch": engines.run_from_scratch,
    "resumed": engines.run_resumed,
    "skipping": engines.run_skipping,
    "ulysses": engines.run_ulysses,
    "mics": engines.run_mics,
    "nvme": engines.run_nvme,
    "moe": engines.run_moe,
    "autoep": engines.run_autoep,
    "pipeline": engines.run_pipeline,
    "autotp": autotp.run_autotp,
    "m4": frameworks.run_m4,
    "trainer": frameworks.run_trainer,
    "lightning": frameworks.run_lightning,
    "value-head": wrappers.run_value_head,
    "xtuner": wrappers.run_xtuner,
}


def preload(case: Case) -> None:
    """Resolve lazy imports here, so that the forks inherit them."""
    if case.model.is_hf:
        _ = case.model.hf_class
    if case.layout == "trainer":
        _ = transformers.Trainer
    for name in case.needs:
        importlib.import_module(name)


def write_base(case: Case) -> None:
    case.model.build(case.seed).to(case.dtype).save_pretrained("base")


def tidy(case: Case, folder: Path) -> None:
    for name in SCRATCH_FOLDERS:
        shutil.rmtree(folder / name, ignore_errors=True)
    for name in THIRD_PARTY_FILES:
        for path in list(folder.rglob(name)):
            path.unlink()
    if case.model.is_hf and not case.omits_frozen and not case.keep_base:
        if any((folder / "checkpoint").rglob("config.json")):
            shutil.rmtree(folder / "base")
        else:
            (folder / "base/model.safetensors").unlink()


def build(case: Case, folder: Path) -> None:
    """Replace `folder` with the case; a failure leaves no folder."""
    preload(case)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        if case.model.is_hf:
            in_forks(write_base, [(case,)], cwd=folder)
        run_ranks(LAYOUTS[case.layout], case.world, case, cwd=folder)
        if case.layout == "universal":
            in_forks(engines.convert_to_universal, [(case,)], cwd=folder)
        if case.model.is_hf:
            in_forks(write_expected, [(case,)], cwd=folder)
        tidy(case, folder)
        in_forks(describe, [(case,)], cwd=folder)
    except BaseException:
        shutil.rmtree(folder)
        raise
