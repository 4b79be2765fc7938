import json
import math
import os
import shutil

import pytest

import zero2hf
from tests.support import assert_same, edit_json, run_cli, tensors_in
from tests.trainer_runs import STEPS, best_step, logged, train, with_logs
from tests.training_runs import RAW, statuses
from zero2hf.core.training_log import TrainingLog


def test_inspect_gives_each_steps_logged_values_the_best_step_and_its_export(trainer_run, capsys):
    folder = trainer_run()
    best = best_step(folder)
    assert STEPS[0] < best < STEPS[-1]
    export = zero2hf.sweep(folder, best="eval_loss").steps[0].output_dir
    report = zero2hf.inspect(folder)
    for name in ("loss", "eval_loss", "eval_accuracy"):
        assert [step.metrics[name] for step in report.steps] == [logged(folder, name)[step] for step in STEPS]
        assert report.curves[name] == logged(folder, name)
    assert (report.best.step, report.best.metric, report.best.export) == (best, "eval_loss", export)
    assert not report.diverged and not {"epoch", "eval_runtime"} & report.curves.keys()

    status, text, _ = run_cli(capsys, "inspect", folder)
    (row,) = (line for line in text.splitlines() if line.endswith("best"))
    assert status == 0 and f"checkpoint-{best}" in row and f"{report.best.value:.5g}" in row
    assert text.count("*") == 10 + len(STEPS) and f"Its export is {export}" in text


@pytest.mark.parametrize(
    ("given", "metric", "extreme"),
    [
        ("eval_loss", "eval_loss", min),
        ("loss", "loss", min),
        ("accuracy", "eval_accuracy", max),
        ("eval_wer", "eval_wer", min),
        ("max:quirk", "eval_quirk", max),
        ("min:eval_accuracy", "eval_accuracy", min),
    ],
)
def test_best_converts_that_step(trainer_run, out, given, metric, extreme):
    folder = trainer_run()
    step = folder / f"checkpoint-{best_step(folder, metric, extreme)}"
    assert zero2hf.convert(folder, out, best=given).checkpoint == step
    assert_same(tensors_in(out), tensors_in(step))
    assert zero2hf.verify(folder, out, best=given).ok


def test_the_trainers_own_choice_is_the_default_and_tells_the_direction(trainer_run):
    folder = trainer_run("by quirk")
    chosen = json.loads((folder / "checkpoint-10/trainer_state.json").read_text())["best_global_step"]
    assert chosen != best_step(folder)
    assert zero2hf.inspect(folder).best.step == zero2hf.inspect(folder, best="quirk").best.step == chosen


def test_best_refuses_to_guess(trainer_run, run, out):
    folder = trainer_run()
    trainer_run("other")
    for source, metric, error, words in [
        (folder, "quirk", zero2hf.UsageError, "min:eval_quirk or max:eval_quirk"),
        (folder, "bleu", zero2hf.CheckpointError, "one of: .*eval_accuracy"),
        (run.save(1, 2).folder, "loss", zero2hf.CheckpointError, "has metrics"),
        (folder.parent, "loss", zero2hf.CheckpointError, "several runs"),
    ]:
        for command in (zero2hf.convert, zero2hf.sweep):
            with pytest.raises(error, match=words):
                command(source, out, best=metric)
    assert not out.exists()


def test_an_evaluation_counts_for_the_step_that_it_was_of_and_no_other(tmp_path):
    settings = {"eval_steps": 4, "logging_steps": 3, "max_steps": 6}
    trainer = train(tmp_path, **settings)
    by_step = {entry["step"]: entry["loss"] for entry in trainer.state.log_history if "loss" in entry}
    steps = zero2hf.inspect(tmp_path).steps
    assert [step.metrics.get("loss") for step in steps] == [None, by_step[3], by_step[6]]
    assert ["eval_loss" in step.metrics for step in steps[:2]] == [False, True]

    trainer.evaluate()  # after training, when the weights may be the best step's
    trainer.save_state()
    assert list(TrainingLog.in_folder(tmp_path).series["eval_loss"]) == list(logged_until_the_end(trainer))


def logged_until_the_end(trainer):
    history = trainer.state.log_history[:-2]
    return {entry["step"] for entry in history if "eval_loss" in entry}


def test_a_lost_best_step_is_mentioned(trainer_run, out):
    folder = trainer_run()
    shutil.rmtree(folder / f"checkpoint-{best_step(folder)}")
    assert any(
        f"Step {best_step(folder)} logged" in note for note in zero2hf.convert(folder, out, best="eval_loss").notes
    )


@pytest.mark.parametrize("kind", ["nan", "nan without evaluation", "nan unfiltered", "exploded"])
def test_a_diverged_step_is_marked_and_not_passed_on(trainer_run, run, kind, tmp_path, capsys):
    folder = with_logs(run, trainer_run(kind)).folder
    if kind == "nan without evaluation":
        assert all(map(math.isfinite, logged(folder, "loss").values())), "the Trainer hides it"
    report = zero2hf.inspect(folder)
    assert report.diverged and [bool(step.diverged) for step in report.steps] == [False, False, True, True, True]
    assert "checkpoint-10" not in report.next_command and "DIVERGED" in run_cli(capsys, "inspect", folder)[1]
    json.loads(run_cli(capsys, "inspect", folder, "--json")[1], parse_constant=pytest.fail)
    assert "has diverged" in zero2hf.verify(run.step(6)).warnings[0]

    run.save_final(10)
    then = ["sh", "-c", 'echo "$1" >>"$0"', str(tmp_path / "log"), "{step}"]
    result = zero2hf.sweep(folder, then=then, **RAW)
    assert not result.ok and [status for _, status in statuses(result)] == ["diverged"] * 4 + ["converted"] * 2
    assert (tmp_path / "log").read_text().split() == ["2", "4"]
    assert zero2hf.sweep(folder, **RAW).ok
    assert zero2hf.sweep(folder, then=then, allow_nonfinite=True, **RAW).ok
    assert (tmp_path / "log").read_text().split() == ["2", "4", "6", "8", "10", "10"]


@pytest.mark.parametrize(
    ("entries", "diverged"),
    [
        ([(3.0, 1.0), (math.nan, math.nan), (2.5, 0.7)], False),  # a step that fp16 skipped
        ([(3.0, 1.0), (2.9, math.inf)], False),  # likewise
        ([(0.0, 0.31), (0.0, 0.0), (0.0, 0.27)], False),  # as GRPO begins
        ([(0.001, 0.3), (0.002, 0.3), (4e4, 9e3)], False),  # a spike
        ([(4e10, 7.3), (3e10, 7.3), (3e10, 7.3)], False),  # a regression on prices
        ([(3.0, 1.1), (0.0, 1.4142135381698608)], True),
        ([(3.0, None), (0.0, None)], True),
        ([(3.0, None), (0.001, None), (0.0, None)], False),
        ([(3.0, 1.1), (math.inf, 1.1), (1e15, 1.1)], True),
        ([(3.0, 1.1), (None, 1.1)], True),
        ([(3.0, 1.1), ("nan", 1.1)], True),
    ],
)
def test_what_counts_as_divergence(run, entries, diverged):
    history = [{"step": step, "loss": loss, "grad_norm": norm} for step, (loss, norm) in enumerate(entries, 1)]
    edit_json(run.save(3).step(3) / "trainer_state.json", global_step=3, log_history=history)
    assert bool(zero2hf.inspect(run.step(3)).diverged) == diverged


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_that_an_editor_saved_gives_the_same(trainer_run, encoding):
    folder = trainer_run()
    before = zero2hf.inspect(folder)
    for path in folder.glob("*/trainer_state.json"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert zero2hf.inspect(folder) == before


def test_a_damaged_log_is_made_up_for_by_a_later_one_or_else_named(trainer_run, out):
    folder = trainer_run()
    best = best_step(folder)
    os.truncate(folder / f"checkpoint-{best}/trainer_state.json", 100)
    assert zero2hf.inspect(folder).best.step == best
    os.truncate(folder / "checkpoint-10/trainer_state.json", 100)
    with pytest.raises(zero2hf.CheckpointError, match=r"checkpoint-10/trainer_state\.json is damaged"):
        zero2hf.convert(folder, out, best="eval_loss")
    newest = zero2hf.sweep(folder, last=1, then="true").steps[0]
    assert newest.status in ("failed", "saving") and "trainer_state.json is damaged" in newest.error
