import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="package")
def launch():
    """Gives a function that runs a job on some ranks. One process imports the libraries and forks them all."""

    def run(job, world, folder, *arguments):
        print(json.dumps([job, world, str(folder), arguments]), file=server.stdin, flush=True)
        answer = server.stdout.readline()
        if problem := json.loads(answer) if answer else "the launcher died":
            pytest.fail(f"{job} failed on {world} ranks:\n{problem}", pytrace=False)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-m", __package__]
    with subprocess.Popen(command, cwd=Path(__file__).parents[4], text=True, **pipes) as server:
        yield run
