import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def runs_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")
    command = [sys.executable, "-m", "tests.libraries.training", str(root)]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-5000:]
    return root


@pytest.fixture
def run(runs_root, tmp_path):
    """Gives a private copy of a scenario of training.py, and computes with one thread as its ranks did."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda name: Path(shutil.copytree(runs_root / name, tmp_path / name))
    torch.set_num_threads(threads)


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """Puts a folder into an offline Hub cache, and gives its id."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))

    def put(folder):
        repository, commit = tmp_path / "cache/models--org--name", "0" * 40
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(commit)
        return "org/name"

    return put
