"""Sweeps as processes of their own: racing, dying and watching."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.training_runs import RAW_FLAGS, REPOSITORY, TIMEOUT_SECONDS, wait_until

# Freezes with its claim held and its first export written, but not yet in the step.
FREEZING = """
import os, signal, sys
from zero2hf.cli import main
def freeze(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("/model.safetensors"):
        os.kill(os.getpid(), signal.SIGSTOP)
sys.addaudithook(freeze)
main()
"""


@pytest.fixture
def start(run):
    processes = []

    def start_sweep(*arguments, program=("-m", "zero2hf"), stderr=None):
        command = [sys.executable, *program, "sweep", run.folder, "--json", *RAW_FLAGS, *arguments]
        processes.append(subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.PIPE, stderr=stderr))
        return processes[-1]

    yield start_sweep
    for process in processes:
        process.kill()
        process.wait()


def steps_reported_by(process):
    report = json.loads(process.communicate(timeout=TIMEOUT_SECONDS)[0])
    assert process.returncode == 0, report
    return report["steps"]


def test_four_sweeps_convert_each_step_once_though_one_is_killed(run, start, tmp_path):
    numbers, log = list(range(1, 11)), tmp_path / "log"
    then = f"--then=sh -c 'echo {{step}} >>\"$0\"' '{log}'"
    run.save(*numbers)
    doomed = start(then, program=("-c", FREEZING))
    assert os.WIFSTOPPED(os.waitpid(doomed.pid, os.WUNTRACED)[1])
    others = [start(then) for _ in range(3)]
    wait_until(lambda: log.exists() and len(log.read_text().split()) >= 9)
    assert not (run.step(1) / "hf").exists()
    doomed.kill()

    steps = [step for process in others for step in steps_reported_by(process)]
    assert sorted(step["step"] for step in steps if step["status"] == "converted") == numbers
    assert sorted(map(int, log.read_text().split())) == numbers
    assert not list(run.folder.rglob("*partial"))
    for number in numbers:
        run.assert_exported(number)


def test_watch_follows_a_run_and_strips_steps_as_they_age(run, start, tmp_path):
    with open(tmp_path / "log", "w") as log:
        watcher = start("--watch", "--interval=0.1", "--strip", stderr=log)
    size = run.save(1).optimizer_file(1).stat().st_size
    wait_until((run.step(1) / "hf").exists)
    run.save(4, finished=False).save(2, 3)
    wait_until(lambda: "converted, stripped" in (tmp_path / "log").read_text())
    assert run.optimizer_file(1).stat().st_size < size
    watcher.send_signal(signal.SIGTERM)
    found = [(step["step"], step["status"], step["stripped"]) for step in steps_reported_by(watcher)]
    assert found == [(4, "saving", False), (3, "converted", False), (2, "converted", False), (1, "converted", True)]
    for number in (1, 2, 3):
        run.assert_exported(number)
