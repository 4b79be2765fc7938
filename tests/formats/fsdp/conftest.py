import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import TRANSFORMERS_5


def _train(tmp_path_factory, which):
    folder = tmp_path_factory.mktemp("fsdp")
    command = [sys.executable, "-m", "tests.formats.fsdp.training", folder, which]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-5000:]
    return folder


@pytest.fixture(scope="session")
def all_saves(tmp_path_factory):
    return _train(tmp_path_factory, "torch")


@pytest.fixture(scope="session")
def trainer_runs(tmp_path_factory):
    if not TRANSFORMERS_5:
        pytest.skip("the Trainer's FSDP settings are those of transformers 5")
    return _train(tmp_path_factory, "trainer")


@pytest.fixture
def saves(all_saves, tmp_path):
    """Gives a private copy of one model's saves, which a test may damage."""
    return lambda name: shutil.copytree(all_saves / name, tmp_path / name)
