"""What is written, what is replaced, and what is left alone."""

import json
import os
import shutil
import stat

import filelock
import pytest
import torch
from safetensors.torch import save_file

import zero2hf
from tests.support import assert_same, cast, edit_json, load_strictly, snapshot, tensors_in


def names_in(folder):
    return sorted(os.listdir(folder))


def test_m4_gets_its_model_and_adapter_and_keeps_its_markers(case):
    case = case("m4-z3-lora")
    step = case.checkpoint
    (step / "finished-saving").touch()
    (step / "unwrapped_model" / "started-convert-checkpoint").write_text("claimed")
    (step / "tokenizer").mkdir()
    (step / "tokenizer" / "tokenizer.json").write_text("{}")
    before = snapshot(step)
    result = zero2hf.convert(step, num_proc=48)

    assert (result.model_dir, result.adapter_dir) == (step / "unwrapped_model", step / "unwrapped_adapter")
    assert_same(tensors_in(result.model_dir), cast(case.expected("model"), torch.bfloat16))
    assert_same(tensors_in(result.adapter_dir), case.expected("adapter"))
    assert (result.model_dir / "tokenizer.json").exists()
    after = snapshot(step)
    assert [path.name for path in before if before[path] != after[path]] == ["adapter_config.json"]


def test_m4_with_an_output_folder_still_fills_its_adapter_folder(case, out):
    case = case("m4-z2-lora")
    assert zero2hf.convert(case.checkpoint, out).adapter_dir == case.checkpoint / "unwrapped_adapter"
    assert names_in(case.checkpoint / "unwrapped_model") == ["config.json"]


def test_m4_adapter_goes_beside_the_model_when_its_folder_is_read_only(case, out):
    case = case("m4-z2-lora")
    (case.checkpoint / "unwrapped_adapter").chmod(0o555)
    assert zero2hf.convert(case.checkpoint, out).adapter_dir == out / "adapter"


@pytest.mark.parametrize("option", ["raw", "merge_lora", "exclude_frozen_parameters"])
def test_m4_folders_get_only_the_plain_model(case, option):
    with pytest.raises(zero2hf.UsageError, match="OUTPUT_DIR"):
        zero2hf.convert(case("m4-z2-lora").checkpoint, **{option: True})


def test_m4_folders_are_replaced_without_force(case):
    case = case("m4-z2-idefics3")
    save_file({"old": torch.ones(2)}, case.checkpoint / "unwrapped_model" / "model.safetensors")
    load_strictly(zero2hf.convert(case.checkpoint).model_dir)


@pytest.mark.parametrize(("name", "dtype"), [("z2-fp16", "float16"), ("z3-fp32", "float32"), ("z0-bf16", "bfloat16")])
def test_auto_is_the_precision_of_training(case, out, name, dtype):
    case = case(name)
    assert zero2hf.convert(case.checkpoint, out, config=case.base).dtype == dtype
    assert_same(tensors_in(out), cast(case.expected("model"), getattr(torch, dtype)))


def test_raw_keeps_each_tensor_in_the_dtype_of_training(case, out):
    zero2hf.convert(case("z3-keep-in-fp32").checkpoint, out, raw=True)
    dtypes = {name: tensor.dtype for name, tensor in tensors_in(out).items()}
    assert (dtypes["scale"], dtypes["frozen_scale"], dtypes["shift"]) == (torch.float32, torch.float32, torch.bfloat16)


def test_exclude_frozen_parameters(case, out):
    case = case("z3-frozen")
    zero2hf.convert(case.checkpoint, out, exclude_frozen_parameters=True, dtype="fp32")
    assert_same(tensors_in(out), {k: v for k, v in case.truth.items() if k not in case.facts["frozen"]})


@pytest.mark.parametrize("limit", ["5GB", "4KB", 1])
def test_bin_format_loads(case, out, limit):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint, out, format="bin", max_shard_size=limit)
    assert not list(out.glob("*.safetensors"))
    assert_same(tensors_in(out), cast(case.expected("model"), torch.bfloat16))
    load_strictly(out)


def test_bytes_do_not_depend_on_the_threads(case, tmp_path):
    case = case("trainer-z2-dora-gpt2")
    for threads in (1, 7):
        zero2hf.convert(case.checkpoint, tmp_path / str(threads), base=case.base, merge_lora=True, num_proc=threads)
    assert (tmp_path / "1" / "model.safetensors").read_bytes() == (tmp_path / "7" / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["trainer-z3", "m4-z2-lora-pissa", "m4-z3-idefics3-dora", "trainer-z2-lora"])
def test_a_second_run_does_nothing(case, name):
    case = case(name)
    assert zero2hf.convert(case.checkpoint).status == "converted"
    before = {path: path.stat().st_mtime_ns for path in case.checkpoint.rglob("*")}
    assert zero2hf.convert(case.checkpoint, num_proc=3).status == "already converted"
    assert {path: path.stat().st_mtime_ns for path in case.checkpoint.rglob("*")} == before


def test_a_moved_and_stripped_step_is_still_converted(case, tmp_path):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint)
    moved = shutil.copytree(case.checkpoint, tmp_path / "elsewhere" / "checkpoint-3", copy_function=shutil.copy)
    zero2hf.strip(moved, in_place=True, force=True)
    assert zero2hf.convert(moved).status == "already converted"


def test_a_checkpoint_overwritten_under_its_name_is_converted_anew(case, out):
    case = case("z3-two-tags")
    old, new = case.checkpoint / "global_step2", case.checkpoint / "global_step3"
    zero2hf.convert(old, out, raw=True, dtype="fp32")
    shutil.copytree(new, old, dirs_exist_ok=True)
    assert zero2hf.convert(old, out, raw=True, dtype="fp32").status == "converted"
    assert_same(tensors_in(out), case.truth)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)])
def test_a_damaged_output_is_converted_anew(case, out, damage):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint, out)
    damage(out / "model.safetensors")
    assert zero2hf.convert(case.checkpoint, out).status == "converted"
    load_strictly(out)


def test_a_changed_alpha_is_merged_anew(case, out):
    case = case("trainer-z2-lora")
    zero2hf.convert(case.checkpoint, out, base=case.base, merge_lora=True)
    edit_json(case.checkpoint / "adapter_config.json", lora_alpha=12)
    assert zero2hf.convert(case.checkpoint, out, base=case.base, merge_lora=True).status == "converted"


@pytest.mark.parametrize("other", [{"tag": "global_step2"}, {"dtype": "fp16"}])
def test_other_weights_take_force(case, out, other):
    case = case("z2-two-tags")
    zero2hf.convert(case.checkpoint, out, raw=True)
    before = snapshot(out)
    with pytest.raises(zero2hf.OutputError, match=r"model\.safetensors.*--force"):
        zero2hf.convert(case.checkpoint, out, raw=True, **other)
    assert snapshot(out) == before
    zero2hf.convert(case.checkpoint, out, raw=True, force=True, **other)
    assert snapshot(out) != before


def test_stale_weights_go_and_other_files_stay(case, out):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint, out, max_shard_size="4KB", format="bin")
    (out / "README.md").write_text("mine")
    zero2hf.convert(case.checkpoint, out, force=True)
    assert names_in(out) == ["README.md", "config.json", "generation_config.json", "model.safetensors", "zero2hf.json"]


@pytest.mark.parametrize("first", [{}, {"adapter_only": True}])
def test_a_merged_model_leaves_no_earlier_adapter_to_be_applied_twice(case, out, first):
    case = case("trainer-z2-lora")
    zero2hf.convert(case.checkpoint, out, base=case.base, **first)
    zero2hf.convert(case.checkpoint, out, base=case.base, merge_lora=True, force=True)
    assert names_in(out) == ["config.json", "generation_config.json", "model.safetensors", "zero2hf.json"]


def test_hollow_weights_in_the_step_itself_are_replaced(case):
    case = case("trainer-z3-lora")
    hollow = {key: torch.empty(0) for key in case.expected("adapter")}
    save_file(hollow, case.checkpoint / "adapter_model.safetensors")
    config = (case.checkpoint / "adapter_config.json").read_bytes()
    zero2hf.convert(case.checkpoint, case.checkpoint)
    assert_same(tensors_in(case.checkpoint), case.expected("adapter"))
    assert (case.checkpoint / "adapter_config.json").read_bytes() == config


def test_the_steps_own_config_is_not_changed(case):
    case = case("trainer-z3")
    with pytest.raises(zero2hf.OutputError, match=r"already holds config\.json"):
        zero2hf.convert(case.checkpoint, case.checkpoint, dtype="fp32")


def test_the_base_is_never_the_output(case):
    case = case("trainer-z2-lora")
    before = snapshot(case.base)
    with pytest.raises(zero2hf.OutputError, match="is an input"):
        zero2hf.convert(case.checkpoint, case.base, base=case.base, merge_lora=True, force=True)
    assert snapshot(case.base) == before


def test_a_manifest_cannot_make_files_elsewhere_stale(case, out, tmp_path):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint, out)
    (tmp_path / "model.safetensors").write_text("someone else's")
    edit_json(out / "zero2hf.json", weights={"../model.safetensors": 1, str(tmp_path / "model.safetensors"): 1})
    zero2hf.convert(case.checkpoint, out, force=True)
    assert (tmp_path / "model.safetensors").exists()


def test_dry_run_tells_the_true_sizes_and_writes_nothing(case):
    case = case("m4-z3-lora")
    before = snapshot(case.root)
    planned = zero2hf.convert(case.checkpoint, dry_run=True, max_shard_size="6KB")
    assert (planned.status, snapshot(case.root)) == ("dry run", before)
    zero2hf.convert(case.checkpoint, max_shard_size="6KB")
    assert len(planned.files) > 3 and planned.files == {path: path.stat().st_size for path in planned.files}


def test_files_follow_the_umask(case, out):
    before = os.umask(0o007)
    try:
        zero2hf.convert(case("trainer-z3").checkpoint, out)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o660}


def test_too_little_space_is_refused_before_writing(case, out, monkeypatch):
    usage = shutil.disk_usage(out.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(zero2hf.OutputError, match=r"out needs .* only 1\.0 kB is free"):
        zero2hf.convert(case("trainer-z3").checkpoint, out)
    assert not out.exists()


@pytest.mark.parametrize("below", ["", "inside"])
def test_an_output_that_cannot_be_a_folder(case, out, below):
    out.write_text("a file")
    with pytest.raises(zero2hf.OutputError, match="out is not a folder"):
        zero2hf.convert(case("trainer-z3").checkpoint, out / below)


def test_an_unwritable_output(case):
    with pytest.raises(zero2hf.OutputError, match=r"/proc/zero2hf cannot be written"):
        zero2hf.convert(case("trainer-z3").checkpoint, "/proc/zero2hf")


def test_an_output_that_another_process_has(case, out):
    out.mkdir()
    with filelock.FileLock(out / ".zero2hf.lock"), pytest.raises(zero2hf.BusyError, match="Another zero2hf"):
        zero2hf.convert(case("trainer-z3").checkpoint, out)


def test_the_manifest_records_source_and_options(case, out):
    zero2hf.convert(case("trainer-z3").checkpoint, out, dtype="fp16")
    manifest = json.loads((out / "zero2hf.json").read_text())
    assert (manifest["format_version"], manifest["options"]["dtype"]) == (1, "float16")
    assert (manifest["source"]["tag"], manifest["source"]["step"]) == ("global_step3", 3)


def test_an_old_step_stays_the_oldest_for_the_trainers_rotation(case, tmp_path):
    from transformers.trainer_utils import rotate_checkpoints

    case, run = case("trainer-z3"), tmp_path / "run"
    for number in (1, 2):
        os.utime(shutil.copytree(case.checkpoint, run / f"checkpoint-{number}"), (1000 * number, 1000 * number))
    with pytest.raises(zero2hf.ModelError):
        zero2hf.convert(run / "checkpoint-1", prefix="nothing")
    zero2hf.convert(run / "checkpoint-1")
    rotate_checkpoints(str(run), save_total_limit=1, use_mtime=True)
    assert names_in(run) == ["checkpoint-2", "hf"]
