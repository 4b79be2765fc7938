"""What an output may replace, by one rule for convert, reshard and strip, and what outlives its step."""

import errno
import json
import os
import shutil
import signal
import sys
import zlib

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import zero2hf
from tests.support import assert_same, cast, edit_json, edit_torch_file, in_fork, load_strictly, snapshot, tensors_in
from zero2hf.cli import main
from zero2hf.formats.deepspeed.source import DeepSpeedSource

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def step(case, tmp_path):
    return shutil.copytree(case("trainer-z3").checkpoint, tmp_path / "run" / "checkpoint-3")


def lose_a_block(path):
    """As a disk does: the size and the time of modification stay."""
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(-16, os.SEEK_END)
        file.write(bytes(16))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def touch_later(path):
    os.utime(path, ns=(path.stat().st_mtime_ns + 10**9,) * 2)


def as_in_format_version_1(step):
    """Leave the default export as release f8f3704 did: only in the step, and with no `run` in its manifest."""
    shutil.rmtree(zero2hf.convert(step).model_dir.parent)
    manifest = json.loads((step / "hf/zero2hf.json").read_text())
    del manifest["source"]["run"]
    (step / "hf/zero2hf.json").write_text(json.dumps(manifest))


def refuses(*arguments, match="--force", command=zero2hf.convert, **options):
    before = snapshot(arguments[-1])
    with pytest.raises(zero2hf.OutputError, match=match):
        command(*arguments, **options)
    assert snapshot(arguments[-1]) == before


@pytest.mark.parametrize("options", [{}, {"adapter_only": True, "base": "base"}, {"adapter_dir": "base"}])
def test_force_spares_the_base_of_the_adapter(case, monkeypatch, options):
    case = case("trainer-z2-lora")
    monkeypatch.chdir(case.root)
    edit_json(case.checkpoint / "adapter_config.json", base_model_name_or_path="base")
    refuses(case.checkpoint, case.base, match="adapter's base", force=True, **options)


@pytest.mark.parametrize("second", ["other settings", "the same step", "an earlier step"])
def test_another_run_under_the_same_path(case, out, second):
    case = case("z2-two-tags")
    tag, later = case.checkpoint / "global_step2", case.checkpoint / "global_step3"
    if second == "an earlier step":
        tag, later = later, tag
    zero2hf.convert(tag, out, raw=True)
    shutil.copytree(later, tag, dirs_exist_ok=True)
    if second == "other settings":
        edit_torch_file(next(tag.glob("mp_rank*")), lambda state: state["ds_config"].update(gradient_clipping=7.0))
    elif second == "the same step":
        edit_torch_file(next(tag.glob("mp_rank*")), lambda state: state.update(global_steps=2))
    refuses(tag, out, raw=True)


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json", "generation_config.json"])
def test_a_users_own_file_is_not_replaced(step, out, name):
    out.mkdir()
    (out / name).write_text('{"mine": 1}')
    refuses(step, out, match=name)


def test_a_model_with_an_empty_tensor_is_not_hollow(step, out):
    out.mkdir()
    save_file({"norm._extra_state": torch.empty(0), "norm.weight": torch.ones(2)}, out / "model.safetensors")
    refuses(step, out)


def test_a_hollow_model_goes_with_its_config(step, out):
    out.mkdir()
    save_file({"norm.weight": torch.empty(0), "position_ids": torch.arange(3)}, out / "model.safetensors")
    (out / "config.json").write_text('{"model_type": "bert"}')
    load_strictly(zero2hf.convert(step, out).model_dir)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("damage", [lose_a_block, lambda path: os.truncate(path, 0), os.unlink])
def test_a_damaged_export_is_not_already_converted(step, out, name, damage):
    zero2hf.convert(step, out)
    before = snapshot(out)
    damage(out / name)
    assert zero2hf.convert(step, out).status == "converted" and snapshot(out) == before


def test_weights_that_the_user_saved_over_the_export_stay(step, out):
    zero2hf.convert(step, out)
    tuned = {name: tensor + 1 for name, tensor in tensors_in(out).items()}
    save_file(tuned, out / "model.safetensors", metadata={"format": "pt"})
    touch_later(out / "model.safetensors")
    refuses(step, out, match="was changed after it was exported")


def test_an_edit_stays_and_counts_only_if_it_changes_the_model(step, out):
    zero2hf.convert(step, out)
    edit_json(out / "generation_config.json", temperature=0.3)
    touch_later(out / "generation_config.json")
    assert zero2hf.convert(step, out).status == "already converted" and zero2hf.verify(step, out).ok
    edit_json(out / "config.json", rms_norm_eps=0.5)
    touch_later(out / "config.json")
    refuses(step, out, match="config.json was changed")


def test_an_export_with_nan_is_not_passed_off_as_finite(case, out):
    case = case("z3-bf16-w1")
    edit_torch_file(
        case.optimizer(0), lambda state: state["optimizer_state_dict"]["fp32_flat_groups"][0].data.mul_(torch.nan)
    )
    zero2hf.convert(case.checkpoint, out, raw=True, allow_nonfinite=True)
    with pytest.raises(zero2hf.CheckpointError, match="NaN"):
        zero2hf.convert(case.checkpoint, out, raw=True)


@pytest.mark.parametrize("command", [zero2hf.convert, zero2hf.strip])
def test_links_into_the_source_become_files(step, out, command):
    shutil.copytree(step, out, copy_function=os.symlink, ignore=lambda *_: ["model.safetensors"])
    command(step, out, force=True)
    written = json.loads((out / "zero2hf.json").read_text())["crc32"] if command is zero2hf.convert else snapshot(out)
    assert len(written) >= 3 and not any((out / name).is_symlink() for name in written)


def test_a_subfolder_that_links_into_the_source_is_refused(case, out):
    case = case("z3-lora")
    out.mkdir()
    (out / "adapter").symlink_to(zero2hf.inspect(case.checkpoint).path)
    refuses(case.checkpoint, out, match="link into the checkpoint", force=True, **case.options)


def test_force_leaves_a_users_files_in_a_resharded_folder(step, out):
    zero2hf.reshard(step, out, format="torch", tp=2)
    (out / "release" / "notes.txt").write_text("mine")
    zero2hf.reshard(step, out, format="torch_dist", force=True)
    assert (out / "release" / "notes.txt").exists() and not list(out.glob("release/mp_rank*"))


@pytest.mark.parametrize("words", [["convert"], ["reshard", "--tp=2"], ["reshard", "--format=vllm"]])
def test_a_command_killed_at_any_rename_can_be_run_again(step, tmp_path, words):
    output = [] if words == ["convert"] else [str(step.parent / "out")]
    command = [words[0], str(step), *output, *words[1:], "--quiet"]
    start = shutil.copytree(step.parent, tmp_path / "start")
    assert main(command) == 0
    expected = snapshot(step.parent)

    def killed_at(moment):
        renames = iter(range(1, 1000))

        def strike(event, _):
            if event == "os.rename" and next(renames) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(strike)
        return main(command)

    for moment in range(1, 100):
        shutil.rmtree(step.parent)
        shutil.copytree(start, step.parent)
        if in_fork(lambda moment=moment: killed_at(moment)) == 0:
            break
        assert main(command) == 0 and snapshot(step.parent) == expected, moment
    assert 3 < moment < 99


@pytest.mark.parametrize("url", ["hdfs://node/model", "s3a://bucket/model", "hf://org/model"])
@pytest.mark.parametrize("command", [zero2hf.convert, zero2hf.reshard, zero2hf.strip])
def test_a_url_of_another_kind_is_refused(step, tmp_path, monkeypatch, url, command):
    monkeypatch.chdir(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(zero2hf.UsageError, match="is a URL"):
        command(step, url)
    assert snapshot(tmp_path) == before


def test_the_default_output_outlives_its_step_and_shares_its_weights(step, tmp_path):
    os.utime(step, (1000, 1000))
    outside = zero2hf.convert(step).model_dir
    assert outside == step.parent / "hf/checkpoint-3" and step.stat().st_mtime == 1000
    assert (outside / "model.safetensors").samefile(step / "hf/model.safetensors")
    moved = (step / "hf").rename(tmp_path / "moved")
    shutil.rmtree(step)
    assert zero2hf.verify(outside).ok and zero2hf.verify(moved).ok
    assert_same(load_strictly(moved).state_dict(), load_strictly(outside).state_dict())


def test_an_adapter_outside_the_step_needs_nothing_in_it(case, tmp_path):
    source = case("z3-lora")
    step = shutil.copytree(source.checkpoint, tmp_path / "run/checkpoint-3")
    config = source.root / "expected/adapter/adapter_config.json"
    edit_json(config, base_model_name_or_path=None)
    result = zero2hf.convert(step, **source.options | {"adapter_config": config})
    shutil.rmtree(step)
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(result.adapter_dir), peft.PeftModel)


def test_without_hard_links_the_step_gets_no_copy(step, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    load_strictly(zero2hf.convert(step).model_dir)
    assert not (step / "hf").exists()


def test_damage_reaches_both_names_and_both_are_mended(step):
    outside = zero2hf.convert(step).model_dir
    before = snapshot(step.parent)
    lose_a_block(outside / "model.safetensors")
    assert zero2hf.convert(step).status == "converted" and snapshot(step.parent) == before
    assert (outside / "model.safetensors").samefile(step / "hf/model.safetensors")


def test_an_export_of_format_version_1_counts_as_done_and_is_linked_out(step):
    as_in_format_version_1(step)
    result = zero2hf.convert(step)
    assert result.status == "already converted" and zero2hf.verify(step, result.model_dir).ok
    assert (result.model_dir / "model.safetensors").samefile(step / "hf/model.safetensors")


def test_a_wrong_export_of_format_version_1_is_not_taken_at_its_word(case, step):
    as_in_format_version_1(step)
    weights = step / "hf/model.safetensors"
    save_file({name: tensor * 2 for name, tensor in load_file(weights).items()}, weights, metadata={"format": "pt"})
    manifest = json.loads((step / "hf/zero2hf.json").read_text())
    edit_json(step / "hf/zero2hf.json", crc32=manifest["crc32"] | {weights.name: zlib.crc32(weights.read_bytes())})
    assert zero2hf.convert(step).status == "converted"
    assert_same(
        tensors_in(step / "hf"), cast(tensors_in(step.parents[1] / "trainer-z3/expected/model"), torch.bfloat16)
    )


def test_a_colleague_does_not_make_an_old_step_look_new(step, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: step.stat().st_uid + 1)
    os.utime(step, (1000, 1000))
    load_strictly(zero2hf.convert(step).model_dir)
    with pytest.raises(zero2hf.OutputError, match="is not yours"):
        zero2hf.convert(step, step / "model")
    assert step.stat().st_mtime == 1000 and not (step / "hf").exists()


def test_a_step_that_is_rotated_away_gives_no_export_without_its_tokenizer(step, out, monkeypatch):
    (step / "tokenizer.json").write_text("{}")
    read = DeepSpeedSource.read

    def rotating(source):
        (step / "tokenizer.json").unlink()
        return read(source)

    monkeypatch.setattr(DeepSpeedSource, "read", rotating)
    with pytest.raises(zero2hf.CheckpointError, match=r"tokenizer\.json was deleted"):
        zero2hf.convert(step, out)
    assert not out.exists()


@pytest.mark.parametrize("pointer", [False, True])
def test_hollow_weights_without_ranks_are_called_hollow(step, out, pointer):
    shutil.rmtree(step / "global_step3")
    if not pointer:
        (step / "latest").unlink()
    save_file({"model.norm.weight": torch.empty(0)}, step / "model.safetensors")
    for path in (step, step.parent):
        with pytest.raises(zero2hf.CheckpointError, match="is hollow"):
            zero2hf.convert(path, out)
