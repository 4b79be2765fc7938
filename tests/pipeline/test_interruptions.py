"""Signals and I/O errors, at many points of convert and strip."""

import errno
import os
import resource
import shutil
import signal
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import in_fork, run_cli
from zero2hf.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

READS = ("pread", "preadv")
WRITES = ("mkdir", "ftruncate", "pwrite", "fsync", "replace")
CALLS = (*READS, *WRITES, "unlink", "rmdir")
ENTRIES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """A run that had lost its config would look for one on the Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def send(number):
    return lambda: os.kill(os.getpid(), number)


def fail(number):
    def blow():
        raise OSError(number, os.strerror(number))

    return blow


# What happens, the calls at which it can, those at which every occurrence is tried, and the exit status.
FAULTS = {
    "SIGKILL": (send(signal.SIGKILL), ("pwrite", "fsync", "replace", "unlink", "rmdir"), ("replace",), -signal.SIGKILL),
    "SIGTERM": (send(signal.SIGTERM), ("preadv", "pwrite", "replace"), (), 128 + signal.SIGTERM),
    "Ctrl-C": (send(signal.SIGINT), ("mkdir", "fsync", "replace", "unlink"), (), 128 + signal.SIGINT),
    "full disk": (fail(errno.ENOSPC), WRITES, ("replace",), 1),
    "read error": (fail(errno.EIO), READS, (), 1),
}


@contextmanager
def striking(point=None, blow=None):
    """Counts the calls. At `point`, which is a function's name and a count, `blow` comes first."""
    counts, lock = Counter(), threading.Lock()

    def watched(name, real):
        def call(*arguments, **options):
            with lock:
                counts[name] += 1
                now = (name, counts[name]) == point
            if now:
                blow()
            return real(*arguments, **options)

        return call

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with pytest.MonkeyPatch.context() as patch:
        for name in CALLS:
            patch.setattr(os, name, watched(name, getattr(os, name)))
        try:
            yield counts
        finally:
            signal.signal(signal.SIGINT, previous)


def files_in(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def visible(files):
    return {name: data for name, data in files.items() if not any(part.startswith(".") for part in name.parts)}


def within(files, folder):
    return {name: data for name, data in files.items() if Path(folder) in name.parents and name.name != "zero2hf.json"}


class Trial:
    """One command, run over and over from the same start."""

    def __init__(self, root, capsys, *command):
        self.root, self.capsys, self.command = root, capsys, [*map(str, command), "--num-proc", "2", "--quiet"]
        self.start = shutil.copytree(root, root.with_name("start"))
        self.before = files_in(root)
        with striking() as self.counts:
            self.must_succeed()
        self.after = files_in(root)
        assert self.after != self.before

    def must_succeed(self):
        status, _, errors = run_cli(self.capsys, *self.command)
        assert status == 0, errors

    def points(self, fault):
        _, names, exhaustive, _ = FAULTS[fault]
        for name in names:
            total = self.counts[name]
            chosen = range(1, total + 1) if name in exhaustive else {1, (total + 1) // 2, total}
            yield from ((name, number) for number in sorted(chosen) if 0 < number <= total)

    def strike(self, fault, point):
        blow, _, _, expected = FAULTS[fault]
        with striking(point, blow):
            if fault == "SIGKILL":
                assert in_fork(lambda: main(self.command)) == expected, point
                return
            status, _, errors = run_cli(self.capsys, *self.command)
        if status == 0:  # a folder that is there already, or that cannot be synced, is no failure
            assert point[0] in ("mkdir", "fsync") and files_in(self.root) == self.after, point
        else:
            assert status == expected and errors.count("error:") == 1 and "Unexpected" not in errors, (point, errors)

    def aftermaths(self, fault):
        """What each strike leaves. In between, the same command must finish the job."""
        for point in self.points(fault):
            shutil.rmtree(self.root)
            shutil.copytree(self.start, self.root)
            self.strike(fault, point)
            left = files_in(self.root)
            yield point, visible(left)
            if left not in (self.before, self.after) or any(self.root.rglob(".*")):
                assert fault == "SIGKILL" or left == visible(left) or point[0] == "unlink", point
                self.must_succeed()
                assert files_in(self.root) == self.after and not any(self.root.rglob(".*")), point


def conversion(case, capsys, kind, replacing):
    """The trial, and its output folders in the order in which they appear."""
    if kind == "model and adapter":
        case = case("m4-z3-lora")
        command, earlier = [case.checkpoint], ["--dtype", "fp16", "--adapter-dtype", "fp16"]
        folders = ["checkpoint/unwrapped_adapter", "checkpoint/unwrapped_model"]
    else:  # an earlier step has files of the same names and sizes, so a mixture would load
        case = case("z2-two-tags")
        command, earlier, folders = [case.checkpoint, case.root / "out", "--raw"], ["--tag", "global_step2"], ["out"]
        command += ["--max-shard-size", "5kB"] if kind == "sharded" else []
    if replacing:
        assert run_cli(capsys, "convert", *command, *earlier)[0] == 0
    return Trial(case.root, capsys, "convert", *command, *["--force"] * replacing), folders


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("replacing", [False, True], ids=["first", "replacing"])
@pytest.mark.parametrize("kind", ["one file", "sharded", "model and adapter"])
def test_convert(case, capsys, kind, replacing, fault):
    trial, folders = conversion(case, capsys, kind, replacing)
    inputs = {name: data for name, data in trial.before.items() if not {*map(Path, folders)} & {*name.parents}}
    for point, left in trial.aftermaths(fault):
        assert inputs.items() <= left.items(), point
        old, new = (
            [within(left, folder) == within(state, folder) for folder in folders]
            for state in (trial.before, trial.after)
        )
        loads = [any(Path(folder, entry) in left for entry in ENTRIES) for folder in folders]
        assert all(old[index] or new[index] for index in range(len(folders)) if loads[index]), point
        if loads[-1]:  # a model never lies beside another export's adapter
            assert all(old) or all(new), point
        if kind == "one file" and replacing:
            assert all(loads), point
        elif fault != "SIGKILL":
            assert left in (trial.before, trial.after), point
        elif point[0] != "replace" and point[0] != "fsync":
            assert all(old) or all(new), point


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("replacing", [False, True], ids=["first", "replacing"])
def test_strip_into_a_folder(case, capsys, replacing, fault):
    case, other = case("z2-bf16-w2"), case("z2-frozen")
    output = case.root / "out"
    if replacing:
        assert run_cli(capsys, "strip", other.checkpoint, output)[0] == 0
    trial = Trial(case.root, capsys, "strip", case.checkpoint, output, *["--force"] * replacing)
    for point, left in trial.aftermaths(fault):
        assert within(left, "checkpoint") == within(trial.before, "checkpoint"), point
        found, old, new = (within(files, "out") for files in (left, trial.before, trial.after))
        assert found.items() <= old.items() or found.items() <= new.items(), point
        if found not in (old, new):
            assert fault == "SIGKILL", point
            assert not any("model_states" in name.name for name in found) or {*new} - {*found} == {Path("out/latest")}
            assert Path("out/latest") not in found or replacing, point


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["z2-bf16-w2", "z3-nvme"])
def test_strip_in_place(case, capsys, name, fault):
    case = case(name)
    trial = Trial(case.root, capsys, "strip", case.checkpoint, "--in-place", "--force")
    for point, left in trial.aftermaths(fault):
        assert trial.after.keys() <= left.keys(), point
        assert all(data in (trial.before[name], trial.after.get(name)) for name, data in left.items()), point
        assert run_cli(capsys, "verify", case.checkpoint, trial.start / "checkpoint")[0] == 0, point


@pytest.mark.parametrize("command", [["convert", "OUT", "--raw"], ["strip", "OUT"], ["strip", "--in-place", "--force"]])
def test_a_write_that_the_kernel_refuses(case, command):
    case = case("z3-bf16-w2")
    words = [command[0], str(case.checkpoint), *(word.replace("OUT", str(case.root / "out")) for word in command[1:])]
    before = files_in(case.root)

    def limited():
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (the limit holds for pytest's capture file too)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        return main(words) + 10

    assert in_fork(limited) == 11
    assert files_in(case.root) == before and not (case.root / "out").exists()
    assert main(words) == 0
