"""A few of the seeded draws. `python -m tests.live.draws 0-299` runs many."""

import json
import subprocess
import sys

from tests.live.conftest import REPOSITORY

SEEDS = {1: "right", 4: "right", 8: "right", 15: "rightly refused", 63: "right", 121: "rightly refused"}
SEEDS |= {232: "right", 366: "right"}  # a grown embedding in the adapter's file; X-LoRA under a name of its own


def test_exports_compute_what_the_live_models_did():
    command = [sys.executable, "-m", "tests.live.draws", *map(str, SEEDS)]
    done = subprocess.run(command, cwd=REPOSITORY, text=True, capture_output=True, check=False)
    results = [json.loads(line) for line in done.stdout.splitlines()[:-1]]
    assert {result["seed"]: result["outcome"] for result in results} == SEEDS, done.stdout or done.stderr
    assert done.returncode == 0
