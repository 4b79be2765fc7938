"""Train scenarios on request, importing each library only once.

usage: echo SCENARIO | python -m tests.live.training ROOT

Each line of input names a scenario, which is written to ROOT/SCENARIO. Each is answered with one line
of JSON: null, or what went wrong.
"""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from tests.corpus.generator.forks import in_forks, run_ranks

RANKS = 2
MODULES = {
    "distilgpt2": "with_deepspeed",
    "trainer": "with_trainer",
    "one_model": "with_accelerate",
    "two_models": "with_accelerate",
    "lightning": "with_lightning",
    "sft_lora": "with_trl",
    "dpo": "with_trl",
    "dpo_lora": "with_trl",
}


def train(scenario: str, folder: Path) -> None:
    importlib.import_module("tests.corpus.generator.cpu")  # before torch and transformers
    common = importlib.import_module(".common", __package__)
    module = importlib.import_module(f".{MODULES[scenario]}", __package__)
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "base").exists():  # a pretrained one is put there beforehand
        in_forks(common.write_tiny_base, cwd=folder)
    run_ranks(getattr(module, scenario), RANKS, cwd=folder)


def main(root: Path) -> None:
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # the libraries log to stdout
        for scenario in map(str.strip, sys.stdin):
            problem = None
            try:
                train(scenario, root / scenario)
            except Exception:
                problem = traceback.format_exc()
            print(json.dumps(problem), file=answers, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
