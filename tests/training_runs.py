"""Runs made of corpus checkpoints, and ways to watch what happens to them."""

import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import torch

from tests.support import Case, assert_same, cast, tensors_in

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

    def finish(self, number):
        (self.step(number) / "trainer_state.json").write_text("{}")

    def optimizer_file(self, number):
        return min(self.step(number).rglob("*_optim_states.pt"))

    def assert_exported(self, number, folder=None, weights_of=None):
        truth = self._case(weights_of or number).truth
        assert_same(tensors_in(folder or self.folder / "hf" / self.step(number).name), cast(truth, torch.float32))


def statuses(result):
    return [(step.step, step.status) for step in result.steps]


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
