"""Runs made of corpus checkpoints, and ways to watch what happens to them."""

import ctypes
import json
import os
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.support import Case, assert_same, cast, tensors_in
from zero2hf.cli import main

REPOSITORY = Path(__file__).parents[1]
RAW = {"raw": True, "dtype": "fp32"}
RAW_FLAGS = ("--raw", "--dtype=fp32")
TIMEOUT_SECONDS = 180
# Each has weights of its own, so that one step cannot pass for another.
_CASES = (
    *("z2-bf16-w2", "z3-bf16-w1", "z1-bf16-w3-groups", "z2-bf16-w1", "z2-fp16"),
    *("z2-fp32", "z3-bf16-w3-groups", "z3-fp16", "z2-bf16-w12", "z2-frozen"),
)


class Run:
    """In the layout of transformers' Trainer. Steps are numbered from 1 to 10."""

    def __init__(self, corpus_root, folder):
        self.corpus_root, self.folder = corpus_root, folder

    def step(self, number):
        return self.folder / f"checkpoint-{number}"

    def _case(self, number):
        return Case(self.corpus_root / _CASES[number - 1])

    def save(self, *numbers, finished=True, weights_of=None):
        for number in numbers:
            source = self._case(weights_of or number).checkpoint
            tag = self.step(number) / f"global_step{number}"
            shutil.rmtree(tag, ignore_errors=True)
            shutil.copytree(source / (source / "latest").read_text(), tag, copy_function=shutil.copy)
            (self.step(number) / "latest").write_text(tag.name)
            if finished:
                self.finish(number)
        return self

    def save_final(self, number, inside="", weights_of=None):
        """As `Trainer.save_model` does at stage 3. Returns the tag."""
        source, folder = self._case(weights_of or number).checkpoint, self.folder / inside
        tag = folder / f"global_step{number}"
        shutil.copytree(source / (source / "latest").read_text(), tag, copy_function=shutil.copy)
        (folder / "training_args.bin").touch()
        (folder / "latest").write_text(tag.name)
        return tag

    def finish(self, number):
        (self.step(number) / "trainer_state.json").write_text("{}")

    def optimizer_file(self, number):
        return min(self.step(number).rglob("*_optim_states.pt"))

    def assert_exported(self, number, folder=None, weights_of=None):
        truth = self._case(weights_of or number).truth
        assert_same(tensors_in(folder or self.folder / "hf" / self.step(number).name), cast(truth, torch.float32))


def statuses(result):
    return [(step.step, step.status) for step in result.steps]


def backdate(path, seconds=3600):
    """Make everything in `path` older, as if the time had passed."""
    for each in (path, *path.rglob("*")):
        os.utime(each, (each.lstat().st_mtime - seconds,) * 2, follow_symlinks=False)


def obey_permissions():
    """Give up root's power to read everything, for good. As another user, we might not reach our own libraries."""
    if os.geteuid() == 0:
        version_3, no_capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, no_capabilities) == 0


def run_in_fork(*arguments, first=lambda: None):
    """The exit status and the JSON report of a command, whose process calls `first` before it starts."""
    with tempfile.TemporaryFile("w+") as report:
        if not (child := os.fork()):
            status = 99
            try:
                sys.stdout = report
                first()
                status = main([*map(str, arguments), "--json"])
            finally:
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report.seek(0)
        return status, json.loads(report.read() or "null")


def wait_until(condition, explain=lambda: ""):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (answer := condition()):
        assert time.monotonic() < deadline, f"timed out\n{explain()}"
        time.sleep(0.1)
    return answer


_listeners = []


def _audit(event, arguments):
    if _listeners and event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
        is_read = event == "open" and not arguments[2] & 0o3
        if not is_read and isinstance(arguments[0], (str, Path)):
            listener = _listeners.pop()  # what it does itself is not reported
            try:
                listener(event, Path(arguments[event == "os.rename"]))
            finally:
                _listeners.append(listener)


sys.addaudithook(_audit)


@contextmanager
def before_each_write(listener):
    """Calls `listener(event, path)` before this process changes anything on disk."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.clear()
