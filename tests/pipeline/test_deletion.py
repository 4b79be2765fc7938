"""`verify CHECKPOINT EXPORT && rm -r CHECKPOINT` must lose nothing."""

import json
import os
import shutil

import pytest

import zero2hf
from tests.support import edit_json, flip_bit, master_span, run_cli


@pytest.fixture
def step(case, tmp_path):
    step = shutil.copytree(case("trainer-z3").checkpoint, tmp_path / "run" / "checkpoint-3")
    (step / "tokenizer.json").write_text('{"added_tokens": [], "version": "1.0"}')
    (step / "chat_template.jinja").write_text("{{ messages }}")
    return step


def faults(*paths, **options):
    result = zero2hf.verify(*paths, **options)
    assert result.ok == (not result.faults and not result.differences)
    return " ".join(result.faults)


@pytest.mark.parametrize("inside", ["checkpoint-3/model", "checkpoint-3/global_step3/model", "checkpoint-3"])
def test_an_export_inside_the_step(step, inside):
    export = zero2hf.convert(step, step.parent / inside, force=True).model_dir
    assert "would be deleted with it" in faults(step, export) and faults(export, step)


def test_the_path_that_is_named_is_the_one_that_goes(step):
    export = zero2hf.convert(step).model_dir
    assert not faults(step, export) and not faults(step / "global_step3", step / "hf")
    assert f"delete only {step}." in faults(step.parent, export)


def test_a_link_is_no_second_copy(step, out, tmp_path):
    (tmp_path / "backup").symlink_to(step)
    assert "Both paths lead to" in faults(step, tmp_path / "backup")
    shutil.copytree(step, tmp_path / "links", copy_function=os.symlink)
    assert "links into it" in faults(step, tmp_path / "links")

    zero2hf.convert(step, out)
    (out / "tokenizer.json").rename(tmp_path / "kept.json")
    (step / "hop").symlink_to(tmp_path / "kept.json")
    (out / "tokenizer.json").symlink_to(step / "hop")
    assert "tokenizer.json lies in" in faults(step, out)


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "config.json", "generation_config.json"])
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 0), lambda path: flip_bit(path, 0), os.unlink])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_every_file_must_be_whole(step, out, name, damage, has_manifest):
    zero2hf.convert(step, out)
    damage(out / name)
    if not has_manifest:
        (out / "zero2hf.json").unlink()
    is_optional = (name, damage, has_manifest) == ("generation_config.json", os.unlink, False)
    assert zero2hf.verify(step, out).ok == is_optional


def test_a_setting_that_was_deleted_from_the_config(step, out):
    zero2hf.convert(step, out)
    config = json.loads((out / "config.json").read_text())
    del config["rms_norm_eps"]
    (out / "config.json").write_text(json.dumps(config))
    assert "config.json" in faults(step, out)


def test_frozen_weights_are_vouched_for_by_crc_or_by_the_base(case, out):
    case = case("trainer-z2-lora")
    zero2hf.convert(case.checkpoint, out, base=case.base)
    assert not faults(case.checkpoint, out)
    flip_bit(out / "model.safetensors", (out / "model.safetensors").stat().st_size - 2)
    assert "CRC-32" in faults(case.checkpoint, out)
    (out / "zero2hf.json").unlink()
    assert "Pass --base" in faults(case.checkpoint, out)
    assert zero2hf.verify(case.checkpoint, out, base=case.base).differences


def test_an_adapter_alone_stands_for_a_whole_checkpoint_only_with_its_base(case, out, tmp_path):
    case = case("z3-lora")
    zero2hf.convert(case.checkpoint, out, adapter_only=True, **case.options)
    edit_json(out / "adapter_config.json", base_model_name_or_path="org/elsewhere")
    os.utime(out / "adapter_config.json", (2**32, 2**32))
    assert "Pass --base" in faults(case.checkpoint, out, **case.options)
    base = zero2hf.convert(case.checkpoint, tmp_path / "whole", **case.options).model_dir
    assert zero2hf.verify(case.checkpoint, out, base=base, **case.options).ok
    flip_bit(base / "model.safetensors", (base / "model.safetensors").stat().st_size - 2)
    assert zero2hf.verify(case.checkpoint, out, base=base, **case.options).differences


def test_every_adapter_must_be_in_the_export(case, out):
    case = case("trainer-z2-lora-two-adapters")
    name = zero2hf.convert(case.checkpoint, out).adapters[0]
    assert not faults(case.checkpoint, out)
    zero2hf.convert(case.checkpoint, out, adapter=name, force=True)
    assert "does not hold them all" in faults(case.checkpoint, out, adapter=name)


@pytest.mark.parametrize("options", [{"raw": True}, {"merge_lora": True, "adapter": "default"}])
def test_a_frozen_adapter_that_only_the_step_has(case, out, options):
    case = case("trainer-z2-lora")
    zero2hf.convert(case.checkpoint, out, **options)
    shutil.copytree(case.root / "expected/adapter", case.checkpoint / "sft")
    assert "adapters default, sft" in faults(case.checkpoint, out)


def test_the_models_code_must_be_in_the_export(step, out):
    (step / "modeling_own.py").write_text("class Own: ...")
    edit_json(step / "config.json", architectures=["Own"], auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    zero2hf.convert(step, out)
    assert not faults(step, out)
    zero2hf.convert(step, out / "raw", raw=True)
    assert "modeling_own.py" in faults(step, out / "raw")


def test_another_model_of_the_same_step(case, tmp_path, out):
    source, state = case("z2-bf16-w2").checkpoint / "global_step3", tmp_path / "state"
    for tag in ("pytorch_model", "pytorch_model_1"):
        shutil.copytree(source, state / tag)
    zero2hf.convert(state / "pytorch_model", out, raw=True)
    assert "other models too" in faults(state, out, tag="pytorch_model") and not faults(state / "pytorch_model", out)


def test_a_stripped_copy_is_checked_in_all_its_bytes(case, out):
    case = case("z2-bf16-w2")
    zero2hf.strip(case.checkpoint, out)
    rank = next(out.rglob("*optim_states.pt"))
    flip_bit(rank, master_span(rank)[0])
    assert not zero2hf.verify(case.checkpoint, out).ok


def test_a_run_is_checked_step_by_step(run, capsys):
    run.save(1, 2, 3).save(4, finished=False)
    run.optimizer_file(4).unlink()
    assert run_cli(capsys, "verify", run.folder)[0] == 0
    for number in (1, 2):
        flip_bit(run.optimizer_file(number), master_span(run.optimizer_file(number))[0])
    assert {number for number in (1, 2, 3) if str(run.step(number)) in faults(run.folder)} == {1, 2}


@pytest.mark.parametrize("name", ["tokenizer.json", "generation_config.json", "merges.txt"])
def test_a_file_of_the_step_that_was_cut_short_is_not_exported(step, out, name):
    (step / name).write_bytes((step / name).read_bytes()[:-9] if name.endswith(".json") else b"")
    with pytest.raises(zero2hf.CheckpointError, match=f"{name} is damaged"):
        zero2hf.convert(step, out)
    assert not out.exists()
