"""What `Trainer.save_model()` leaves at stage 3. tests/hooks/test_training.py has the real Trainer do it."""

import json
import shutil

import pytest
import torch
import transformers

import zero2hf
from tests.support import assert_same, cast, edit_json, load_strictly, tensors_in
from tests.training_runs import RAW, backdate, statuses


def assert_newest_is(run, number, out):
    assert zero2hf.sweep(run.folder, out / "swept", last=1, force=True, **RAW).ok
    run.assert_exported(number, out / "swept")
    zero2hf.convert(run.folder, out / "converted", force=True, **RAW)
    run.assert_exported(number, out / "converted")


@pytest.mark.parametrize("inside", ["", "final", "final-checkpoint-5"])
@pytest.mark.parametrize("saves_state", [False, True])
@pytest.mark.parametrize(("earlier", "final"), [((), 5), ((2, 4), 5), ((2, 4), 2)], ids=["only", "last", "best"])
def test_the_final_model_is_the_newest(run, out, earlier, final, inside, saves_state):
    run.save(*earlier)
    if earlier:
        backdate(run.folder)
    tag = run.save_final(final, inside)
    if saves_state:
        (run.folder / "trainer_state.json").write_text("{}")
    assert_newest_is(run, final, out)
    result = zero2hf.sweep(run.folder, out / "{step}", **RAW)
    assert result.ok and result.steps[0].checkpoint == tag and len(result.steps) == len(earlier) + 1
    run.assert_exported(final, out / str(final))


@pytest.mark.parametrize("inside", ["", "final"])
@pytest.mark.parametrize("is_kept", [True, False])
def test_a_run_that_was_resumed_afterwards(run, out, inside, is_kept):
    tag = run.save(2).save_final(3, inside)
    backdate(run.folder)
    if not is_kept:
        shutil.rmtree(tag)
    assert_newest_is(run.save(4), 4, out)
    backdate(run.folder)
    run.save_final(2, inside, weights_of=5)
    assert_newest_is(run, 5, out)
    assert {step.status for step in zero2hf.sweep(run.folder, **RAW).steps} == {"converted"}


def test_a_run_that_was_resumed_after_the_engine_itself_saved_into_its_folder(run, out):
    run.save(2).save_final(3)
    (run.folder / "training_args.bin").unlink()
    assert zero2hf.convert(run.save(4).folder, out, **RAW).checkpoint.parent == run.step(4)


@pytest.mark.parametrize("inside", ["", "final"])
def test_a_final_model_without_its_ranks_is_not_replaced_by_the_last_step(run, out, inside):
    backdate(run.save(2, 4).folder)
    shutil.rmtree(run.save_final(2, inside))
    assert statuses(zero2hf.sweep(run.folder, out, last=1, **RAW)) == [(2, "failed")]
    with pytest.raises(zero2hf.CheckpointError, match="global_step2"):
        zero2hf.convert(run.folder, out, **RAW)


def test_a_final_model_is_being_saved_until_latest_names_it(run, out):
    backdate(run.save(2).folder)
    (run.save_final(3).parent / "latest").unlink()
    assert statuses(zero2hf.sweep(run.folder, **RAW)) == [(3, "saving"), (2, "converted")]
    assert zero2hf.convert(run.folder, out, **RAW).checkpoint.parent == run.step(2)


def test_training_cannot_resume_from_the_final_model(run):
    run.save(1, 2, 3).save_final(4)
    assert [step.stripped for step in zero2hf.sweep(run.folder, strip=True, **RAW).steps] == [False] * 3 + [True]


def as_final_model(step, folder):
    shutil.copytree(step, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("rng*", "sched*", "trainer_st*"))
    (folder / "latest").touch()
    return folder


def test_a_final_adapter(case, tmp_path):
    source = case("trainer-z3-lora")
    (step,) = zero2hf.sweep(as_final_model(source.checkpoint, tmp_path / "run"), **source.options_with_base).steps
    adapter = next(step.output_dir.rglob("adapter_config.json")).parent
    assert_same(tensors_in(adapter), source.expected("adapter"))


def test_the_final_model_has_the_last_word_in_an_output_that_it_shares_with_its_step(case, tmp_path, out):
    source, run = case("trainer-z3"), tmp_path / "run"
    shutil.copytree(source.checkpoint, run / "checkpoint-3")
    edit_json(as_final_model(source.checkpoint, run) / "generation_config.json", max_length=77)
    assert zero2hf.sweep(run, out / "{step}").ok
    assert json.loads((out / "3/generation_config.json").read_text())["max_length"] == 77
    assert_same(tensors_in(out / "3"), cast(source.expected("model"), torch.bfloat16))
    load_strictly(out / "3")


def test_a_final_model_that_needs_no_conversion_is_called_so(case):
    with pytest.raises(zero2hf.CheckpointError, match="Load it as it is"):
        zero2hf.sweep(case("trainer-z3").root / "expected/model")


def save_gathered(run, number, inside="", **arguments):
    """As `Trainer.save_model` does below stage 3: the weights of one step, and the training arguments."""
    backdate(run.folder)
    folder = run.folder / inside
    zero2hf.convert(run.step(number), folder, **RAW)
    (folder / "zero2hf.json").unlink()
    torch.save(transformers.TrainingArguments(folder, use_cpu=True, **arguments), folder / "training_args.bin")


@pytest.mark.parametrize(("loads_best", "final"), [(True, 2), (False, 4)])
def test_a_run_stands_for_the_step_that_training_ended_with(run, out, loads_best, final):
    edit_json(run.save(2, 4).step(4) / "trainer_state.json", best_model_checkpoint="/elsewhere/run/checkpoint-2")
    save_gathered(run, final, load_best_model_at_end=loads_best, eval_strategy="steps")
    zero2hf.convert(run.folder, out, **RAW)
    run.assert_exported(final, out)
    assert zero2hf.verify(run.folder, out).ok


@pytest.mark.parametrize("inside", ["", "final"])
def test_verify_spares_a_final_model_that_is_no_step(run, out, inside):
    save_gathered(run.save(2, 4, 5), 5, inside)
    shutil.rmtree(run.step(5))
    zero2hf.convert(run.folder, out, **RAW)
    assert "holds a final model" in zero2hf.verify(run.folder, out).faults[0]
    assert zero2hf.verify(run.step(4), out).ok


def test_verify_spares_another_run_in_the_folder(run, out):
    run.save(2).save_final(3)
    shutil.copytree(run.step(2), run.folder / "other/checkpoint-1")
    zero2hf.convert(run.folder, out, **RAW)
    assert "holds other runs" in zero2hf.verify(run.folder, out).faults[0]


def test_a_second_training_that_ended_in_the_same_folder(run, out):
    run.save_final(4, weights_of=1)
    backdate(run.folder)
    save_gathered(run.save(2, 4), 4)
    assert_newest_is(run, 4, out)


def test_what_lies_above_a_run_is_not_its_config(run):
    tag = run.save_final(3)
    (run.folder.parent / "config.json").write_text('{"architectures": ["Stranger"]}')
    assert zero2hf.inspect(tag).model_class is None


def test_verify_spares_a_newer_step_that_is_not_finished(run, out):
    zero2hf.convert(run.save(2).save(4, finished=False).folder, out, **RAW)
    assert "checkpoint-4 is newer" in zero2hf.verify(run.folder, out).faults[0]
    assert zero2hf.verify(run.step(2), out).ok
