import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.formats.megatron.support import ARCHIVE
from tests.support import Case, unpack


@pytest.fixture(scope="session")
def megatron_corpus(tmp_path_factory):
    return unpack(ARCHIVE, tmp_path_factory.mktemp("megatron_corpus"))


@pytest.fixture
def case(megatron_corpus, tmp_path):
    return lambda name: Case.copy_of(megatron_corpus / name, tmp_path / name)


@pytest.fixture(scope="session")
def megatron(tmp_path_factory):
    """Runs a job of `oracle.py`. One process imports megatron-core, and forks the ranks of each job."""
    log = tmp_path_factory.mktemp("oracle") / "log"
    command = [sys.executable, "-m", "tests.formats.megatron.oracle"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=Path(__file__).parents[3], stderr=errors, **pipes) as server,
    ):

        def run(**job):
            start = log.stat().st_size
            print(json.dumps(job, default=str), file=server.stdin, flush=True)
            assert server.stdout.readline() == "done\n", log.read_text()[start:][-6000:]

        yield run
