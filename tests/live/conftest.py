import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

REPOSITORY = Path(__file__).parents[2]
PRETRAINED = {"distilgpt2": "distilbert/distilgpt2"}


def link_pretrained(model_id, folder):
    wanted = ["*.safetensors", "*.json", "*.txt"]
    snapshot = snapshot_download(model_id, allow_patterns=wanted, ignore_patterns="*/*")
    folder.mkdir()
    (folder / "base").symlink_to(snapshot)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """Gives a scenario's folder, training it on first use. One process serves them all."""
    root = tmp_path_factory.mktemp("live")
    command = [sys.executable, "-m", "tests.live.training", str(root)]
    problems = {}

    def folder_of(scenario):
        if scenario not in problems:
            if scenario in PRETRAINED:
                link_pretrained(PRETRAINED[scenario], root / scenario)
            print(scenario, file=server.stdin, flush=True)
            answer = server.stdout.readline()
            problems[scenario] = json.loads(answer) if answer else "the training process died"
        if problems[scenario]:
            pytest.fail(f"training {scenario} failed:\n{problems[scenario]}", pytrace=False)
        return root / scenario

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=REPOSITORY, text=True, **pipes) as server:
        yield folder_of
    shutil.rmtree(root)  # over a gigabyte, which pytest would keep for three runs


@pytest.fixture(autouse=True)
def one_thread():
    """As in the ranks: the number of threads decides the order of sums, and so the logits' last bits."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
