"""Write the Megatron corpus: `python -m tests.corpus.megatron_generator FOLDER [CASE ...]`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import shutil
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

import transformers

from .case import ITERATION, Case
from .cases import CASES
from .checking import check_case
from .cpu import launch
from .describe import describe, write_json, write_modelscope_configs
from .saving import save_case
from .weights import save_unsharded, write_expected


def make(case: Case, root: Path) -> None:
    folder = root / case.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    # torch_dist metadata records the path it is saved under, so that path must be relative.
    with contextlib.chdir(folder), tempfile.TemporaryDirectory() as scratch:
        unsharded, report = Path(scratch, "unsharded"), Path(scratch, "report.json")
        unsharded.mkdir()
        write_expected(case.model, Path("expected/model"))
        single = dataclasses.replace(
            case, tp=1, pp=1, ep=1, etp=None, dp=1, vpp=None, first_layers=None, last_layers=None
        )
        launch(single, save_unsharded, case.model.padded_vocab(case.tp), unsharded)
        launch(case, save_case, unsharded)
        if case.format == "modelscope":
            write_modelscope_configs(case)
        else:
            tracker = "release" if case.release else str(ITERATION)
            Path("checkpoint/latest_checkpointed_iteration.txt").write_text(tracker)
        launch(case, check_case, report)
        measured = json.loads(report.read_text())
        write_json(Path("case.json"), describe(case, measured))
    print(f"{case.name}: logits differ by at most {measured['max_abs_diff']:.1e}", flush=True)


def main(cases: Sequence[Case], root: Path, wanted: Sequence[str]) -> None:
    unknown = set(wanted) - {case.name for case in cases}
    if unknown:
        raise SystemExit(f"unknown cases: {', '.join(sorted(unknown))}")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    for case in cases:
        if wanted and case.name not in wanted:
            continue
        if case.mcore == version("megatron-core"):
            make(case, root.resolve())
        else:
            print(f"{case.name}: skipped, needs megatron-core {case.mcore}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    main(CASES, Path(sys.argv[1]), sys.argv[2:])
