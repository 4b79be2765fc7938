import cProfile
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers.trainer_utils import rotate_checkpoints

import zero2hf
from tests.support import (
    assert_same,
    cast,
    edit_json,
    flip_bit,
    load_strictly,
    master_span,
    run_cli,
    snapshot,
    tensors_in,
)
from tests.training_runs import RAW, RAW_FLAGS, REPOSITORY, before_each_write, statuses


def appending_to(log, *words):
    return ["sh", "-c", 'printf "%s\\n" "$*" >>"$0"', str(log), *words]


def test_converts_finished_steps_once(run, tmp_path):
    run.save(2, 9).save(10, finished=False)
    then = appending_to(tmp_path / "log", "{step}")
    result = zero2hf.sweep(run.folder, then=then, **RAW)
    assert result.ok and statuses(result) == [(10, "saving"), (9, "converted"), (2, "converted")]
    assert not (run.step(10) / "hf").exists()

    run.finish(10)
    result = zero2hf.sweep(run.folder, then=then, **RAW)
    assert statuses(result) == [(10, "converted"), (9, "already converted"), (2, "already converted")]
    assert (tmp_path / "log").read_text().split() == ["2", "9", "10"]
    for step in result.steps:
        run.assert_exported(step.step, step.output_dir)


def test_another_runs_step_under_the_same_name_takes_force_and_is_passed_on_anew(run, tmp_path):
    then = appending_to(tmp_path / "log", "{name}")
    zero2hf.sweep(run.save(1).folder, then=then, **RAW)
    assert statuses(zero2hf.sweep(run.save(1, weights_of=2).folder, then=then, **RAW)) == [(1, "failed")]
    run.assert_exported(1)
    assert statuses(zero2hf.sweep(run.folder, then=then, force=True, **RAW)) == [(1, "converted")]
    run.assert_exported(1, weights_of=2)
    assert (tmp_path / "log").read_text().split() == ["checkpoint-1"] * 2


def test_an_export_that_lost_its_weights_is_made_again(run):
    zero2hf.sweep(run.save(1).folder, **RAW)
    os.truncate(run.step(1) / "hf/model.safetensors", 100)
    assert statuses(zero2hf.sweep(run.folder, **RAW)) == [(1, "converted")]
    run.assert_exported(1)


def test_one_steps_export_never_passes_for_anothers(run, out):
    zero2hf.sweep(run.save(1).folder, out, last=1, **RAW)
    (step,) = zero2hf.sweep(run.save(2).folder, out, last=1, **RAW).steps
    assert step.status == "failed" and "--force" in step.error
    run.assert_exported(1, out)
    for status in ("converted", "already converted"):
        assert statuses(zero2hf.sweep(run.folder, out, last=1, force=True, **RAW)) == [(2, status)]
    run.assert_exported(2, out)


def test_steps_with_the_same_number_need_the_name(run, out):
    root = run.folder
    for version, weights in (("v0", 1), ("v1", 2)):
        run.folder = root / version
        run.save(5, weights_of=weights)
    result = zero2hf.sweep(root, out / "{step}", force=True, **RAW)
    assert statuses(result) == [(5, "converted"), (5, "failed")] and "{name}" in result.steps[1].error
    run.assert_exported(2, out / "5")
    assert zero2hf.sweep(root, out / "{name}", **RAW).ok
    run.assert_exported(1, out / "v0/checkpoint-5")


def test_carries_on_past_a_bad_step(run, capsys):
    bad = run.save(1, 2, 3).optimizer_file(2)
    flip_bit(bad, master_span(bad)[0])
    run.finish(2)
    status, report, _ = run_cli(capsys, "sweep", run.folder, *RAW_FLAGS)
    assert status == 1 and str(bad) in report and report.endswith("3 steps, 2 converted, 1 failed\n")
    assert not (run.step(2) / "hf").exists()
    run.assert_exported(1)
    run.assert_exported(3)


def test_last_counts_finished_steps(run, out, capsys):
    run.save(1, 2, 3).save(4, finished=False)
    (run.folder / "checkpoint-99").symlink_to("checkpoint-3")
    status, report, _ = run_cli(
        capsys, "sweep", run.folder, "--last=2", f"--output={out}/s{{step}}", "--json", *RAW_FLAGS
    )
    assert status == 0 and [step["step"] for step in json.loads(report)["steps"]] == [4, 3, 2]
    assert sorted(os.listdir(out)) == ["s2", "s3"]
    run.assert_exported(2, out / "s2")


def test_m4_waits_for_its_marker_and_uses_its_folders(case, tmp_path):
    source = case("m4-z3-lora")
    step = shutil.copytree(source.checkpoint, tmp_path / "run/opt_step-3")
    assert statuses(zero2hf.sweep(step.parent)) == [(3, "saving")]
    (step / "finished-saving").touch()
    assert statuses(zero2hf.sweep(step.parent)) == [(3, "converted")]
    assert_same(tensors_in(step / "unwrapped_model"), cast(source.expected("model"), torch.bfloat16))
    assert_same(tensors_in(step / "unwrapped_adapter"), source.expected("adapter"))


def test_an_adapter_names_its_base_where_that_ends_up(case, tmp_path):
    source = case("z3-lora")
    step = shutil.copytree(source.checkpoint, tmp_path / "run/checkpoint-3")
    (step / "trainer_state.json").write_text("{}")
    adapter_config = source.root / "expected/adapter/adapter_config.json"
    edit_json(adapter_config, base_model_name_or_path=None)
    assert zero2hf.sweep(step.parent, **source.options | {"adapter_config": adapter_config}).ok
    config = json.loads((step / "hf/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(step / "hf")
    config = json.loads((step.parent / "hf/checkpoint-3/adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(step.parent / "hf/checkpoint-3")


def test_a_first_save_without_markers_is_unfinished_while_it_is_fresh(case):
    folder = case("z2-bf16-w2").checkpoint
    (folder / "latest").unlink()
    max(folder.rglob("*_optim_states.pt")).unlink()
    min(folder.rglob("*.pt")).touch()
    assert statuses(zero2hf.sweep(folder, **RAW)) == [(3, "saving")]
    for path in folder.rglob("*.pt"):
        os.utime(path, (0, 0))
    assert statuses(zero2hf.sweep(folder, **RAW)) == [(3, "failed")]


def test_dry_run_changes_nothing(run, tmp_path):
    before = snapshot(run.save(1, 2, 3).folder)
    result = zero2hf.sweep(run.folder, strip=True, then=appending_to(run.folder / "log"), dry_run=True, **RAW)
    assert [(step.status, step.stripped) for step in result.steps] == [("dry run", False)] * 2 + [("dry run", True)]
    assert snapshot(run.folder) == before


def test_then_gets_words_and_is_retried_until_it_succeeds(run, tmp_path, capsys):
    log = tmp_path / "not yet" / "log"
    then = shlex.join(appending_to(log, "$HOME;", '{"a": {step}}', "{output}", "{checkpoint}"))
    arguments = ("sweep", run.save(1).folder, "--then", then, *RAW_FLAGS)
    status, report, _ = run_cli(capsys, *arguments)
    assert status == 1 and "The next sweep runs it again" in report
    log.parent.mkdir()
    assert [run_cli(capsys, *arguments)[0] for _ in range(2)] == [0, 0]
    assert log.read_text() == f'$HOME; {{"a": 1}} {run.folder}/hf/checkpoint-1 {run.step(1)}\n'


def test_strip_spares_the_steps_that_training_needs_even_when_forced(case, tmp_path):
    source, folder = case("trainer-z3"), tmp_path / "run"
    steps = [shutil.copytree(source.checkpoint, folder / f"checkpoint-{number}") for number in (1, 2, 3)]
    for expected in ([False, False, True], [False] * 3):
        result = zero2hf.sweep(folder, strip=True, force=True)
        assert result.ok and [step.stripped for step in result.steps] == expected
    found = [zero2hf.strip(step, tmp_path / "copy", dry_run=True) for step in steps]
    assert [each.bytes_before == each.bytes_after for each in found] == [True, False, False]
    load_strictly(steps[0] / "hf")


def test_a_wrong_export_is_neither_passed_on_nor_stripped_for(run, tmp_path):
    zero2hf.sweep(run.save(1, 2, 3).folder, **RAW)
    weights = run.step(1) / "hf/model.safetensors"
    flip_bit(weights, weights.stat().st_size - 2)
    before = snapshot(run.step(1))
    result = zero2hf.sweep(run.folder, strip=True, then=appending_to(tmp_path / "log", "{step}"), **RAW)
    assert result.steps[-1].status == "failed" and "was changed after it was exported" in result.steps[-1].error
    assert snapshot(run.step(1)) == before
    assert (tmp_path / "log").read_text().split() == ["2", "3"]


def test_the_trainer_still_deletes_its_oldest_step(run):
    for number in (1, 2, 3):
        os.utime(run.save(number).step(number), (number * 1000, number * 1000))
    zero2hf.sweep(run.folder, **RAW)
    assert [run.step(number).stat().st_mtime for number in (1, 2, 3)] == [1000, 2000, 3000]
    rotate_checkpoints(str(run.folder), save_total_limit=1, use_mtime=True)
    assert [path.name for path in run.folder.glob("checkpoint-*")] == ["checkpoint-3"]


def test_only_one_rename_touches_a_step(run):
    writes = []
    run.save(1)
    with before_each_write(lambda *write: writes.append(write)):
        zero2hf.sweep(run.folder, **RAW)
    assert [write for write in writes if run.step(1) in write[1].parents] == [("os.rename", run.step(1) / "hf")]


def sweep_deleting_at(run, moment, delete):
    """None if the sweep has no such moment before its export is in place."""
    writes = []

    def listener(event, path):
        writes.append(path)
        if len(writes) == moment and not (run.step(1) / "hf").exists():
            delete()
            writes.append(None)

    shutil.rmtree(run.folder, ignore_errors=True)
    run.save(1)
    with before_each_write(listener):
        result = zero2hf.sweep(run.folder, num_proc=1, **RAW)
    return result if None in writes else None


def test_a_step_deleted_at_any_moment_stays_deleted(run):
    moment = 1
    while result := sweep_deleting_at(run, moment, lambda: shutil.rmtree(run.step(1))):
        assert not run.step(1).exists(), moment
        if result.ok:  # the export was whole by then
            run.assert_exported(1)
        else:
            assert result.try_later and statuses(result) == [(1, "deleted")], moment
            assert not list(run.folder.rglob("*.safetensors")), moment
        moment += 1
    assert moment > 10


def test_nothing_enters_a_step_whose_deletion_has_begun(run):
    run.save(1)
    with before_each_write(lambda _, path: path.suffix == ".safetensors" and (run.step(1) / "latest").unlink(True)):
        assert zero2hf.sweep(run.folder, **RAW).ok
    assert not (run.step(1) / "hf").exists()
    run.assert_exported(1)


@pytest.mark.parametrize("inside", [None, "", "final"])
def test_a_command_that_publishes_ends_on_the_newest_even_after_a_retry(run, tmp_path, inside):
    published, obstacle = tmp_path / "published", tmp_path / "obstacle"
    script = 'case "$1" in *-2) [ ! -e "$3" ] || exit; esac; cp -rT "$1" "$2"; echo >>"$2.log"'
    then = ["sh", "-c", script, "sh", "{output}", published, obstacle]
    run.save(1, 2, 3)
    run.save(4) if inside is None else run.save_final(4, inside)
    obstacle.touch()
    assert not zero2hf.sweep(run.folder, then=then, **RAW).ok
    run.assert_exported(4, published)
    obstacle.unlink()
    for _ in range(2):
        assert zero2hf.sweep(run.folder, then=then, **RAW).ok
        run.assert_exported(4, published)
        assert published.with_suffix(".log").read_text() == "\n" * 5


def test_a_command_may_delete_each_step(run):
    assert zero2hf.sweep(run.save(1, 2).folder, then="rm -r {checkpoint}", **RAW).ok
    assert not list(run.folder.glob("checkpoint-*"))
    run.assert_exported(1)
    run.assert_exported(2)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda run: flip_bit(run.optimizer_file(3), run.optimizer_file(3).stat().st_size * 2 // 3),
        lambda run: (run.step(3) / "trainer_state.json").write_text(""),
        lambda run: (run.step(3) / "trainer_state.json").unlink(),
        lambda run: (run.step(3) / "scheduler.pt").write_bytes(b""),
        lambda run: (shutil.rmtree(run.step(3)), run.step(3).symlink_to(run.step(2))),
    ],
    ids=["a flipped bit", "an empty state", "unfinished", "an empty scheduler", "a second name"],
)
def test_strip_waits_for_two_newer_steps_that_can_resume(run, spoil):
    spoil(run.save(1, 2, 3))
    assert not any(step.stripped for step in zero2hf.sweep(run.folder, strip=True, **RAW).steps)
    result = zero2hf.sweep(run.save(4).folder, strip=True, **RAW)
    assert [step.step for step in result.steps if step.stripped] == [1]


@pytest.mark.parametrize("linked", [".", "global_step1", "global_step1/*.pt"])
def test_strip_follows_no_link_into_another_run(run, tmp_path, linked):
    ours, theirs = run.save(1, 2, 3).step(1), tmp_path / "other" / "checkpoint-1"
    shutil.copytree(ours, theirs)
    for path in [ours] if linked == "." else list(ours.glob(linked)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        path.symlink_to(theirs / path.relative_to(ours))
    before = snapshot(theirs / "global_step1")
    result = zero2hf.sweep(run.folder, strip=True, **RAW)
    assert result.ok and not any(step.stripped for step in result.steps)
    assert snapshot(theirs / "global_step1") == before


def test_the_work_of_stripping_grows_as_the_steps_do(run):
    def calls_for(number):
        folder = run.folder.with_name(f"run{number}")
        for step in range(1, number + 1):
            shutil.copytree(run.step(4), folder / f"checkpoint-{step}")
        with cProfile.Profile() as profile:
            result = zero2hf.sweep(folder, strip=True, num_proc=1, dry_run=True, **RAW)
        assert sum(step.stripped for step in result.steps) == number - 2
        return sum(entry.callcount for entry in profile.getstats())

    run.save(4)
    calls_for(3)  # the first use imports
    few, more, most = map(calls_for, (4, 19, 34))
    assert most - more < 1.05 * (more - few)


def test_a_sweep_of_one_step_keeps_that_steps_age(run):
    os.utime(run.save(1).step(1), (1000, 1000))
    assert zero2hf.sweep(run.step(1), **RAW).ok
    assert run.step(1).stat().st_mtime == 1000
    run.assert_exported(1)


def test_nothing_is_put_among_accelerates_automatic_checkpoints(run):
    """With `total_limit`, and in `load_state`, it fails on any entry that has no number."""
    checkpoints = run.folder / "checkpoints"
    for number in (1, 2):
        step = checkpoints / f"checkpoint_{number}"
        shutil.copytree(run.save(number).step(number) / f"global_step{number}", step / "pytorch_model")
        (step / "latest").write_text("pytorch_model")
        shutil.rmtree(run.step(number))
    for folder in (checkpoints, run.folder, checkpoints / "checkpoint_2"):
        assert zero2hf.sweep(folder, then="true", **RAW).ok
    assert sorted(os.listdir(checkpoints)) == ["checkpoint_1", "checkpoint_2"]
    run.assert_exported(2, run.folder / "hf/checkpoint_2")
    run.assert_exported(2, checkpoints / "checkpoint_2/hf")


@pytest.mark.parametrize("name", ["x{step}", "a\tb\nc", "-r [1]*", "$(false) '\"", os.fsdecode(b"caf\xe9"), "~", "hf"])
def test_odd_folder_names(run, tmp_path, monkeypatch, capsys, name):
    run.folder = tmp_path / name / name
    run.save(1, 2, 3)
    monkeypatch.chdir(run.folder.parent)
    words = (f"./{name}", "--output=models/{step}", "--then=cp -rT {output} published", "--strip", *RAW_FLAGS)
    assert run_cli(capsys, "sweep", *words)[0] == 0
    for folder in ("models/3", "published"):
        run.assert_exported(3, shutil.move(folder, tmp_path / folder.replace("/", "")))

    script = run_cli(capsys, "slurm", "submit", *words, "--print")[1]
    showing = script.replace("\nexec ", "\nprintf '%s\\0' \"$PWD\" ")
    shown = os.fsdecode(subprocess.check_output(["sh"], input=showing.encode(), cwd="/")).split("\0")
    assert shown[0] == str(run.folder.parent) and str(run.folder) in shown


def test_openrlhf_never_deletes_a_checkpoint_or_a_model_because_of_an_export(run):
    """Before each save it deletes the oldest folders of any name, until there is room for one more."""
    actor, critic = (run.folder / "ckpt" / role for role in ("_actor", "_critic"))
    for number in (1, 2, 3, 4):
        for folder, weights in ((actor, number), (critic, number + 4)):
            while folder.exists() and len(found := list(filter(Path.is_dir, folder.iterdir()))) >= 3:
                shutil.rmtree(min(found, key=os.path.getmtime))
            shutil.copytree(run.save(weights).step(weights) / f"global_step{weights}", folder / f"global_step{number}")
            os.utime(folder / f"global_step{number}")
            (folder / "latest").write_text(f"global_step{number}")
        assert zero2hf.sweep(actor.parent, **RAW).ok and zero2hf.sweep(actor, **RAW).ok
        run.assert_exported(number, actor / f"hf/global_step{number}")
        assert len(list(actor.glob("global_step*"))) == min(number, 3)
    run.assert_exported(1, actor.parent / "hf/_actor/global_step1")
    run.assert_exported(5, actor.parent / "hf/_critic/global_step1")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--output=one"], "same folder for every step"),
        (["--output={epoch}"], "unknown field {epoch}"),
        (["--output=hdfs://node/{step}"], "is a URL"),
        (["--last=0"], "--last cannot be 0"),
        (["--interval=0"], "--interval cannot be 0"),
        (["--then=echo 'a"], "cannot be split"),
        (["--then="], "is empty"),
        (["--dtype=int4"], "--dtype cannot be"),
        (["--tag=global_step1"], "unrecognized"),
    ],
)
def test_wrong_usage_is_refused_before_any_step(run, capsys, arguments, complaint):
    before = snapshot(run.save(1).folder)
    status, _, errors = run_cli(capsys, "sweep", run.folder, *arguments)
    assert status == 2 and complaint in errors and snapshot(run.folder) == before


def test_a_folder_without_steps_is_an_error(tmp_path, capsys):
    status, _, errors = run_cli(capsys, "sweep", tmp_path)
    assert status == 1 and f"{tmp_path} holds no checkpoint" in errors


def test_importing_the_hooks_is_light():
    code = (
        "import sys, zero2hf.cli; from zero2hf.hooks import convert_in_background;"
        "print(*{'torch', 'transformers', 'lightning', 'pytorch_lightning'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY, text=True) == "\n"
