"""Whatever happens to a run, in whatever order, a model that was reported safe stays, and exit 0 tells the truth.

ZERO2HF_TEST_HISTORIES sets how many histories are drawn.
"""

import itertools
import os
import shutil
import signal
import tempfile
import zipfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import zero2hf
from tests.support import Case, assert_same, edit_torch_file, flip_bit, load_strictly, masters_of, tensors_in
from tests.training_runs import before_each_write, run_in_fork

MOST_STEPS = 7
HISTORIES = int(os.environ.get("ZERO2HF_TEST_HISTORIES", "8"))
any_step = st.integers(0, MOST_STEPS)
# At which of its writes a command is killed, if it is.
deaths = st.one_of(st.none(), st.none(), st.integers(1, 25), st.integers(25, 120))


def train_optimizer(state, number):
    for master in masters_of(state):
        master.data.mul_(number)
    for moments in state["optimizer_state_dict"]["optimizer_state_dict"]["state"].values():
        moments["step"] = torch.tensor(float(number))


@pytest.fixture(scope="module")
def saves(corpus_root, tmp_path_factory):
    """A Trainer's step for each number, and the model in it: the corpus's, times that number."""
    root, found = tmp_path_factory.mktemp("saves"), {}
    case = Case(corpus_root / "trainer-z3")
    for number in range(1, MOST_STEPS + 1):
        step = shutil.copytree(case.checkpoint, root / str(number))
        tag = (step / "global_step3").rename(step / f"global_step{number}")
        (step / "latest").write_text(tag.name)
        for path in tag.glob("*optim_states.pt"):
            edit_torch_file(path, partial(train_optimizer, number=number))
        for path in tag.glob("*model_states.pt"):
            edit_torch_file(path, lambda state, n=number: state.update(global_steps=n))
        found[number] = step, {name: tensor * number for name, tensor in case.expected("model").items()}
    zero2hf.convert(step, root / "warm")  # so that no fork has to import
    return found


def can_resume(step):
    """By Python's and torch's own readers."""
    try:
        for path in step.glob("global_step*/*.pt"):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip() or ("optim" in path.name and b"exp_avg" not in path.read_bytes()):
                    return False
    except zipfile.BadZipFile:
        return False
    return (step / "trainer_state.json").exists()


def spoil(path, truncates):
    """As a disk does, which leaves the time alone."""
    before = path.stat()
    os.truncate(path, before.st_size // 2) if truncates else flip_bit(path, before.st_size * 2 // 3)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


class History(RuleBasedStateMachine):
    def __init__(self, saves, parent):
        super().__init__()
        self.saves, self.root = saves, Path(tempfile.mkdtemp(dir=parent))
        self.run = self.root / "run"
        self.last = 0
        self.steps = {}  # the folder of each step that exists, by its number
        self.unfinished, self.damaged = set(), set()
        self.safe = {}  # the number of the model in each folder that was reported
        self.stays = ExitStack()  # what a fork enters, and never leaves

    def teardown(self):
        shutil.rmtree(self.root)

    def pick(self, index):
        return sorted(self.steps)[index % len(self.steps)]

    @property
    def finished(self):
        return sorted(self.steps.keys() - self.unfinished)

    def command(self, *words, death=None):
        writes = itertools.count(1)

        def die(*_):
            if next(writes) == death:
                os.kill(os.getpid(), signal.SIGKILL)

        resumable = self.resumable()
        status, report = run_in_fork(*words, first=lambda: self.stays.enter_context(before_each_write(die)))
        assert status in (0, 1, 75) or (death and status == -signal.SIGKILL), report
        assert "is a bug" not in str(report)
        assert self.resumable()[-2:] == resumable[-2:]
        return status, report

    def resumable(self):
        return [number for number in sorted(self.steps) if can_resume(self.steps[number])]

    def reported(self, folder, number):
        self.safe[Path(folder)] = number
        load_strictly(folder)

    @initialize(count=st.integers(1, 3))
    def begin(self, count):
        for _ in range(count):
            self.save("finished")

    @precondition(lambda self: self.last < MOST_STEPS)
    @rule(how=st.sampled_from(["finished", "finished", "cut short", "final"]))
    def save(self, how):
        self.last = number = self.last + 1
        source = self.saves[number][0]
        left_out = {"finished": (), "cut short": ("trainer_state.json",), "final": ("trainer_state*", "rng*", "sched*")}
        folder = self.run if how == "final" else self.run / f"checkpoint-{number}"
        ignore = shutil.ignore_patterns(*left_out[how])
        shutil.copytree(source, folder, ignore=ignore, copy_function=shutil.copy, dirs_exist_ok=True)
        self.steps[number] = folder / f"global_step{number}" if how == "final" else folder
        if how == "cut short":
            self.unfinished.add(number)
        # The clock of a file system is too coarse to put saves in order that follow each other so fast.
        for path in (*self.steps[number].rglob("*"), self.steps[number], folder / "latest"):
            os.utime(path, (3600 * number,) * 2)

    @precondition(lambda self: len(list(self.run.glob("checkpoint-*"))) > 2)
    @rule()
    def rotate(self):
        """The Trainer goes by the time of each folder."""
        oldest = min(self.run.glob("checkpoint-*"), key=os.path.getmtime)
        number = min(number for number, folder in self.steps.items() if folder.name.startswith("checkpoint"))
        assert oldest == self.steps.pop(number)
        shutil.rmtree(oldest)

    @rule(index=any_step, has_output=st.booleans(), deletes=st.booleans(), death=deaths)
    def convert_a_step(self, index, has_output, deletes, death):
        number = self.pick(index)
        output = [self.root / f"models/{number}"] if has_output else []
        status, report = self.command(self.steps[number], *output, "--dtype=fp32", death=death)
        assert status != 1 or number in self.damaged, report
        if status == 0:
            self.reported(report["model_dir"], number)
            assert not list(Path(report["model_dir"]).glob(".*"))
            step = self.steps[number]
            may_go = deletes and number != self.last and step.name.startswith("checkpoint")
            if may_go and self.command("verify", step, report["model_dir"])[0] == 0:
                shutil.rmtree(self.steps.pop(number))

    @rule(death=deaths)
    def convert_the_run(self, death):
        status, report = self.command(self.run, self.root / "model", "--dtype=fp32", death=death)
        if status == 0:
            assert report["step"] == self.finished[-1]
            assert self.safe.get(self.root / "model") in (None, report["step"])
            self.reported(report["model_dir"], report["step"])

    @rule(options=st.sets(st.sampled_from(["--strip", "--last=1", "--output", "--then"])), death=deaths)
    def sweep(self, options, death):
        published = self.root / "published"
        spelled = {
            "--output": f"--output={self.root}/models/{{step}}",
            "--then": f"--then=cp -rT {{output}} {published}",
        }
        words = [spelled.get(option, option) for option in sorted(options)]
        status, report = self.command("sweep", self.run, "--dtype=fp32", *words, death=death)
        if status < 0:
            return
        done = {step["step"]: step for step in report["steps"] if step["status"].endswith("converted")}
        for number, step in done.items():
            self.reported(step["output_dir"], number)
        wanted = self.finished[-1:] if "--last=1" in options else self.finished
        assert set(wanted) - self.damaged <= done.keys(), report
        assert status == (75 if not wanted else 0 if done.keys() == set(wanted) else 1), report
        if status == 0 and "--then" in options:
            assert_same(tensors_in(published), self.saves[wanted[-1]][1])

    @rule(index=any_step, death=deaths)
    def strip(self, index, death):
        self.command("strip", self.steps[self.pick(index)], "--in-place", death=death)

    @rule(index=any_step, kind=st.sampled_from(["optim", "model"]), truncates=st.booleans())
    def damage_a_step(self, index, kind, truncates):
        if (number := self.pick(index)) not in self.damaged:
            spoil(min(self.steps[number].rglob(f"*{kind}_states.pt")), truncates)
            self.damaged.add(number)

    @precondition(lambda self: self.safe)
    @rule(index=any_step, name=st.sampled_from(["model.safetensors", "config.json"]), truncates=st.booleans())
    def damage_an_export(self, index, name, truncates):
        folder = sorted(self.safe)[index % len(self.safe)]
        spoil(folder / name, truncates)
        del self.safe[folder]

    @invariant()
    def every_model_that_was_reported_is_there(self):
        for folder, number in self.safe.items():
            assert_same(tensors_in(folder), self.saves[number][1])
            assert (folder / "config.json").exists()


def test_any_history(saves, tmp_path):
    options = settings(
        max_examples=HISTORIES,
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking a history would take many minutes
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: History(saves, tmp_path), settings=options)
