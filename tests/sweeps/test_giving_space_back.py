"""`--keep` and `--delete-checkpoints`: what they delete, and every way found in which they could lose something."""

import itertools
import json
import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

import zero2hf
from tests.support import assert_same, edit_json, flip_bit, master_span, run_cli, snapshot, tensors_in
from tests.trainer_runs import STEPS, best_step, numbers_in, with_logs
from tests.training_runs import RAW, RAW_FLAGS, backdate, before_each_write, statuses

DELETE = {"delete_checkpoints": True}


def exports_of(folder):
    return sorted(int(path.parent.name.rpartition("-")[2]) for path in folder.glob("hf/*/zero2hf.json"))


def same_model(run, *numbers):
    """Steps of one training, by their settings and shapes."""
    return run.save(*numbers, weights_of=1)


def test_keep_leaves_the_newest_and_the_best_and_frees_their_space(run, trainer_run, capsys):
    folder = with_logs(run, trainer_run()).folder
    zero2hf.sweep(folder, **RAW)
    before, ages = snapshot(folder), {step: run.step(step).stat().st_mtime_ns for step in STEPS}
    status, text, _ = run_cli(capsys, "sweep", folder, "--keep=1", "--dry-run", *RAW_FLAGS)
    assert status == 0 and text.count("export deleted") == 3 and snapshot(folder) == before

    assert zero2hf.sweep(folder, keep=1, **RAW).ok
    kept = [best_step(folder), 10]
    assert numbers_in(folder / "hf") == kept == [step for step in STEPS if (run.step(step) / "hf").exists()]
    assert ages == {step: run.step(step).stat().st_mtime_ns for step in STEPS}
    assert statuses(zero2hf.sweep(folder, keep=1, **RAW)) == [(step, "already converted") for step in kept[::-1]]
    zero2hf.sweep(folder, keep=1, best="max:eval_loss", **RAW)
    assert exports_of(folder) == sorted({best_step(folder, extreme=max), 10})


def test_a_step_that_goes_altogether_is_reported_once(run):
    heard = []
    assert zero2hf.sweep(run.save(1, 2, 3, 4).folder, keep=2, on_step=heard.append, **DELETE, **RAW).ok
    assert [(step.step, step.export_deleted) for step in heard] == [(4, False), (3, False), (2, True), (1, True)]


def test_a_final_model_that_repeats_a_step_pushes_out_no_export(run):
    run.save(1, 2, 3).save_final(3)
    assert zero2hf.sweep(run.folder, keep=2, **RAW).ok
    assert sorted(path.parent.name for path in run.folder.glob("hf/*/zero2hf.json")) == [
        "checkpoint-2",
        "checkpoint-3",
        "global_step3",
    ]


def test_the_export_of_a_deleted_best_step_is_pointed_out(trainer_run, capsys):
    folder = trainer_run()
    best = best_step(folder)
    export = folder / f"hf/checkpoint-{best}"
    zero2hf.sweep(folder)
    assert zero2hf.inspect(folder).best.passed_over is None
    assert f"{export} was made from checkpoint-{best}." in zero2hf.verify(folder, export).notes[-1]
    shutil.rmtree(folder / f"checkpoint-{best}")
    text = run_cli(capsys, "inspect", folder)[1]
    assert f"Step {best} logged" in text and f"Its export is {export}." in text
    with pytest.raises(zero2hf.CheckpointError, match="holds exports"):
        zero2hf.inspect(folder / "hf")


def test_keep_passes_each_step_on_once_and_never_holds_them_all(run, tmp_path):
    count = 'echo "$1" $(ls "$2" | wc -l) >>"$0"'
    then = ["sh", "-c", count, str(tmp_path / "log"), "{step}", str(run.folder / "hf")]
    for _ in range(2):
        assert zero2hf.sweep(run.save(1, 2, 3, 4).folder, keep=1, then=then, **RAW).ok
    assert (tmp_path / "log").read_text().split("\n") == ["1 1", "2 2", "3 2", "4 2", ""]
    assert exports_of(run.folder) == [4]


@pytest.mark.parametrize("output", [None, "models/{step}/final"])
def test_keep_finds_the_exports_of_steps_that_are_gone(trainer_run, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    folder = trainer_run()
    best = best_step(folder)
    places = {step.step: step.output_dir for step in zero2hf.sweep(folder, output).steps}
    for step in STEPS[:-1]:
        shutil.rmtree(folder / f"checkpoint-{step}")
    assert zero2hf.sweep(folder, output, keep=2).ok
    assert [step for step in STEPS if places[step].exists()] == sorted({best, 8, 10})


def test_keep_leaves_what_is_not_its_own(run):
    hf = same_model(run, 1, 2, 3, 4, 5, 6, 7, 8, 9).folder / "hf"
    zero2hf.sweep(run.folder, **RAW)
    zero2hf.convert(run.step(1), raw=True, dtype="fp16", force=True)  # other options
    shutil.move(hf / "checkpoint-2", hf / "checkpoint-0")  # set aside by hand
    backdate(hf / "checkpoint-3")
    save_file(
        {"edited": load_file(hf / "checkpoint-3/model.safetensors").popitem()[1]}, hf / "checkpoint-3/model.safetensors"
    )
    (hf / "serving").symlink_to("checkpoint-4")
    shutil.move(hf / "checkpoint-5", run.folder.parent / "elsewhere")
    (hf / "checkpoint-5").symlink_to(run.folder.parent / "elsewhere")
    run.save(6, weights_of=2)  # another training's step under the same name
    (hf / "checkpoint-7/results.json").write_text("mine")
    for step in (1, 2, 3, 4):
        shutil.rmtree(run.step(step))
    before = snapshot(hf)
    result = zero2hf.sweep(run.folder, keep=1, force=True, **RAW)
    assert [step.step for step in result.steps if step.export_deleted] == [8, 7]
    assert {step.step for step in result.steps if step.spared} == {3, 4, 5}
    gone = {path.parent.name for path in before.keys() - snapshot(hf).keys() if path.parent != hf}
    assert gone == {"checkpoint-7", "checkpoint-8"} and os.listdir(hf / "checkpoint-7") == ["results.json"]


def test_keep_leaves_an_earlier_trainings_exports(trainer_run):
    folder = trainer_run("other")
    zero2hf.sweep(folder, last=4)
    for step in STEPS:
        shutil.rmtree(folder / f"checkpoint-{step}")
    shutil.rmtree(folder / "hf/checkpoint-8")
    shutil.copytree(trainer_run() / "checkpoint-8", folder / "checkpoint-8")
    assert zero2hf.sweep(folder, keep=1).ok and exports_of(folder) == [4, 6, 8, 10]


def test_an_export_goes_only_for_newer_ones_that_are_whole_and_sound(run, trainer_run):
    zero2hf.sweep(same_model(run, 1, 2, 3).folder, **RAW)
    shutil.rmtree(run.step(3))
    flip_bit(run.folder / "hf/checkpoint-3/model.safetensors", 500)
    flip_bit(bad := same_model(run, 4).optimizer_file(4), master_span(bad)[0])
    run.finish(4)
    assert not zero2hf.sweep(run.folder, keep=1, **RAW).ok and exports_of(run.folder) == [2, 3]

    shutil.rmtree(run.folder)
    zero2hf.sweep(with_logs(run, trainer_run("nan without evaluation")).folder, keep=1, **RAW)
    assert exports_of(run.folder) == [4, 10]


def real_steps(case, tmp_path, name="trainer-z2", numbers=(1, 2, 3)):
    source = case(name)
    for number in numbers:
        shutil.copytree(source.checkpoint, tmp_path / f"run/checkpoint-{number}")
    return source, tmp_path / "run"


@pytest.mark.parametrize("name", ["trainer-z2", "trainer-z3-lora"])
def test_a_verified_step_is_deleted_whole(case, tmp_path, name):
    _, folder = real_steps(case, tmp_path, name)
    before = snapshot(folder)
    assert [step.checkpoint_deleted for step in zero2hf.sweep(folder, dry_run=True, **DELETE).steps] == [
        False,
        False,
        True,
    ]
    assert snapshot(folder) == before
    result = zero2hf.sweep(folder, **DELETE)
    assert result.ok and numbers_in(folder) == [2, 3] and "newest 2" in result.steps[0].spared
    assert zero2hf.verify(folder / "checkpoint-2", folder / "hf/checkpoint-1").ok


def test_steps_without_ranks_are_deleted_but_for_the_trainers_best(trainer_run):
    folder = trainer_run("by quirk")
    edit_json(folder / "checkpoint-10/trainer_state.json", best_model_checkpoint="/elsewhere/checkpoint-2")
    weights = {step: tensors_in(folder / f"checkpoint-{step}") for step in STEPS}
    os.truncate(folder / "checkpoint-10/optimizer.pt", 100)
    assert zero2hf.sweep(folder, **DELETE).ok and numbers_in(folder) == [2, 6, 8, 10]
    for step in STEPS:
        assert_same(tensors_in(folder / f"hf/checkpoint-{step}"), weights[step])


def test_files_that_no_export_holds_stay(case, tmp_path):
    _, folder = real_steps(case, tmp_path)
    step, outside = folder / "checkpoint-1", tmp_path / "outside"
    own = [
        "ema.pt",
        "global_step3/ema.pt",
        "eval/results.json",
        "metadata.json",
        "README.md",
        "merged/model.safetensors",
    ]
    for path in (*map(step.joinpath, own), outside / "0.swp"):
        path.parent.mkdir(exist_ok=True)
        shutil.copy(step / ("scheduler.pt" if path.suffix == ".pt" else "config.json"), path)
    (step / "offloaded_tensors").symlink_to(outside)
    save_file({name: -each for name, each in load_file(step / "model.safetensors").items()}, step / "model.safetensors")
    age = step.stat().st_mtime_ns
    result = zero2hf.sweep(folder, **DELETE)
    left = {str(path.relative_to(step)) for path in step.rglob("*") if path.is_file()}
    assert left == {*own, "model.safetensors", "config.json", "generation_config.json"} and os.listdir(outside)
    assert result.ok and "other files" in result.steps[-1].spared and step.stat().st_mtime_ns == age
    assert statuses(zero2hf.sweep(folder, **DELETE)) == [(3, "already converted"), (2, "already converted")]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("trainer-z2-lora-two-adapters", {"adapter": "default"}),
        ("trainer-z2", {"then": "rm -r {output}"}),
        ("trainer-z2", {"then": "truncate -s 100 {output}/model.safetensors"}),
    ],
)
def test_a_step_that_its_export_cannot_stand_for_stays(case, tmp_path, name, options):
    _, folder = real_steps(case, tmp_path, name)
    before = snapshot(folder / "checkpoint-1/global_step3")
    assert zero2hf.sweep(folder, force=True, **DELETE, **options).steps[-1].status == "failed"
    assert snapshot(folder / "checkpoint-1/global_step3") == before


def test_what_training_or_the_user_still_needs_is_spared(run, trainer_run):
    run.save(1, 2, 3, 4, 5, 6)
    assert zero2hf.sweep(run.folder, run.folder / "{name}/export", **DELETE, **RAW).ok
    assert numbers_in(run.folder) == [1, 2, 3, 4, 5, 6]
    (run.folder / "release").symlink_to("checkpoint-1")
    flip_bit(bad := run.optimizer_file(6), master_span(bad)[0])
    run.finish(6)
    (run.step(5) / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(run.step(2))}))
    shutil.copy(run.step(5) / "adapter_config.json", run.step(6))
    zero2hf.sweep(run.folder, force=True, **DELETE, **RAW)
    assert [step for step in range(1, 7) if any(run.step(step).glob("global_step*"))] == [1, 2, 4, 5, 6]

    shutil.rmtree(run.folder)
    zero2hf.sweep(with_logs(run, trainer_run("nan")).folder, **DELETE, **RAW)
    assert numbers_in(run.folder) == [2, 4, 8, 10], "the last sound ones"

    shutil.rmtree(run.folder)
    with_logs(run, trainer_run())
    shutil.copy(trainer_run("other") / "checkpoint-6/trainer_state.json", run.step(6))  # training went back
    zero2hf.sweep(run.folder, best="max:eval_loss", **DELETE, **RAW)
    assert numbers_in(run.folder) == sorted({best_step(run.folder, extreme=max), 6, 8, 10})


def test_a_step_with_several_models_goes_only_when_all_are_verified(run):
    for number in (1, 2, 3):
        step = run.save(number).step(number).rename(run.folder / f"step_{number}")
        (step / "trainer_state.json").unlink()
        shutil.copytree(step / f"global_step{number}", step / "pytorch_model_1")
        (step / f"global_step{number}").rename(step / "pytorch_model")
        (step / "latest").write_text("pytorch_model_1")
    oldest = run.folder / "step_1"
    zero2hf.sweep(run.folder, then=["sh", "-c", '[ "${0##*_}" != 1 ]', "{name}"], **DELETE, **RAW)
    assert all(any((oldest / tag).glob("*.pt")) for tag in ("pytorch_model", "pytorch_model_1"))
    assert zero2hf.sweep(run.folder, **DELETE, **RAW).ok and not oldest.exists()


def test_a_step_that_is_saved_anew_meanwhile_stays(run):
    then = ["touch", str(run.save(1, 2, 3).optimizer_file(1))]
    zero2hf.sweep(run.folder, then=then, **DELETE, **RAW)
    assert run.optimizer_file(1).exists()


def test_the_next_sweep_finishes_what_an_interrupted_one_began(run):
    options = {"keep": 1, **DELETE, **RAW}
    for moment in itertools.count():
        shutil.rmtree(run.folder, ignore_errors=True)
        zero2hf.sweep(same_model(run, 1, 2, 3).folder, **RAW)
        removals = itertools.count()

        def interrupt(event, path, removals=removals, moment=moment):
            if event == "os.remove" and "checkpoint-1" in path.parts and next(removals) == moment:
                raise KeyboardInterrupt

        try:
            with before_each_write(interrupt):
                zero2hf.sweep(run.folder, **options)
            break
        except KeyboardInterrupt:
            assert statuses(zero2hf.sweep(run.folder, **options))[0] == (3, "already converted")
            assert (numbers_in(run.folder), numbers_in(run.folder / "hf")) == ([2, 3], [3])
    assert moment > 6


def test_in_a_bucket(bucket, run):
    url = bucket.upload(same_model(run, 1, 2, 3, 4).folder, "run")
    assert zero2hf.sweep(url, **DELETE, **RAW).ok and zero2hf.sweep(url, keep=3, **RAW).ok
    folder = bucket.download("run", run.folder.with_name("download"))
    assert (numbers_in(folder), numbers_in(folder / "hf")) == ([3, 4], [2, 3, 4])
    assert zero2hf.sweep(run.folder, bucket.url("out/{step}"), **DELETE, **RAW).ok
    assert zero2hf.sweep(run.folder, bucket.url("out/{step}"), keep=3, **RAW).ok
    assert {name.partition("/")[0] for name in bucket.versions("out")} == {"2", "3", "4"}


@pytest.mark.parametrize(
    "arguments", [["--keep=0"], ["--strip", "--delete-checkpoints"], ["--keep=1", "--last=1", "--output=final"]]
)
def test_bad_requests(run, capsys, arguments):
    assert run_cli(capsys, "sweep", run.save(1).folder, *arguments)[0] == 2
