import json
import os
import shutil

import pytest
import torch
from safetensors.torch import save_file

import zero2hf
from tests.support import edit_json, flip_bit, master_span, names_where, overwrite, run_cli, tensors_in
from zero2hf.models.peft import lora_math

UNCONVERTIBLE = ["trainer-z3-lora-frozen-a", "ds0.16.9-autotp-phi3"]


def rewrite(folder, change, name="model.safetensors"):
    tensors = tensors_in(folder)
    change(tensors)
    save_file(tensors, folder / name, metadata={"format": "pt"})


@pytest.fixture
def exported(case, out):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint, out)
    return case


@pytest.mark.parametrize("name", names_where(but=UNCONVERTIBLE))
def test_every_real_checkpoint_is_sound_and_matches_its_export(case, out, name):
    case = case(name)
    assert zero2hf.verify(case.checkpoint).faults == ()
    options = case.options if (case.root / "expected").exists() else {"raw": True}
    if case.facts["frozen_only_in_base"] and not case.facts["adapters"]:
        options["base"] = case.base
    result = zero2hf.convert(case.checkpoint, out, **options)
    assert zero2hf.verify(out).faults == ()
    elsewhere = result.adapter_dir if result.adapter_dir and not result.adapter_dir.is_relative_to(out) else None
    compared = zero2hf.verify(result.checkpoint if elsewhere else case.checkpoint, out, adapter_dir=elsewhere)
    assert (compared.faults, compared.differences) == ((), ()) and compared.tensors


def test_every_fault_of_a_checkpoint_is_reported(case, capsys):
    case = case("z3-bf16-w12")
    damaged = [case.optimizer(rank) for rank in (1, 4, 7, 10)]
    flip_bit(damaged[0], master_span(damaged[0])[0])
    os.truncate(damaged[1], 500)
    damaged[2].unlink()
    flip_bit(damaged[3], master_span(damaged[3])[0])
    status, printed, _ = run_cli(capsys, "verify", case.checkpoint)
    assert status == 1 and printed.count("Fault:") == 4
    assert all(path.name in printed for path in damaged)


def test_without_crcs_every_value_is_compared_with_the_copy(case, monkeypatch):
    monkeypatch.setattr("zero2hf.formats.deepspeed.read.copies.SAMPLE_ELEMENTS", 4)
    case = case("z2-non-zip")
    overwrite(case.optimizer(0), master_span(case.optimizer(0))[0] + 40, bytes(8))
    assert "(model.embed_tokens.weight). There are no CRCs" in zero2hf.verify(case.checkpoint).faults[0]


def test_every_fault_of_an_export_is_reported(exported, out):
    def spoil(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"] = torch.empty(0)
        tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
        tensors["model.layers.1.mlp.down_proj.weight"] = torch.ones(2, 2)
        del tensors["model.norm.weight"]

    rewrite(out, spoil)
    (out / "zero2hf.json").unlink()
    faults = "\n".join(zero2hf.verify(out).faults)
    assert len(faults.splitlines()) == 4
    for part in (
        "0.mlp.up_proj.weight in",
        "is hollow",
        "holds NaN",
        "has the shape (2, 2)",
        "lacks model.norm.weight",
    ):
        assert part in faults


def test_a_flipped_bit_in_an_export(exported, out):
    flip_bit(out / "model.safetensors", (out / "model.safetensors").stat().st_size - 10)
    assert "does not match its CRC-32" in zero2hf.verify(out).faults[0]


def test_shards_that_are_missing_or_cut(case, out):
    zero2hf.convert(case("trainer-z3").checkpoint, out, max_shard_size="3KB")
    shards = sorted(out.glob("model-*"))
    shards[0].unlink()
    os.truncate(shards[2], shards[2].stat().st_size - 1)
    faults = zero2hf.verify(out).faults
    assert len(faults) == 2 and shards[0].name in "".join(faults) and shards[2].name in "".join(faults)
    assert f"{shards[0]} is missing" in faults[0]


@pytest.mark.parametrize("empty", [False, True])
def test_a_hollow_adapter(case, out, empty):
    zero2hf.convert(case("trainer-z2-lora").checkpoint, out)
    save_file(
        {} if empty else dict.fromkeys(list(tensors_in(out))[:1], torch.empty(0)), out / "adapter_model.safetensors"
    )
    assert "hollow" in zero2hf.verify(out).faults[0]
    (out / "zero2hf.json").unlink()
    with pytest.raises(zero2hf.CheckpointError, match="is hollow"):
        zero2hf.convert(out, out.with_name("copy"))


def test_differences_are_listed_with_their_size_whatever_the_manifest_says(exported, out):
    def spoil(tensors):
        tensors["model.norm.weight"][3] += 0.5
        del tensors["model.layers.0.input_layernorm.weight"]

    rewrite(out, spoil)
    for paths in ((exported.checkpoint, out), (out, exported.checkpoint)):
        result = zero2hf.verify(*paths)
        found = {difference.name: difference for difference in result.differences}
        assert not result.ok and found["model.norm.weight"].largest == pytest.approx(0.5, abs=0.01)
        assert found.keys() == {"model.norm.weight", "model.layers.0.input_layernorm.weight"}


def test_a_garbled_manifest_changes_nothing(exported, out):
    (out / "zero2hf.json").write_text(json.dumps({"options": {"raw": True}, "format_version": 1}))
    assert zero2hf.verify(exported.checkpoint, out).ok and zero2hf.verify(out).ok


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("trainer-z2", "checkpoint/model.safetensors"),  # 16-bit, with the tied copy kept
        ("trainer-z2", "expected/model"),
        ("z2-mixtral", "expected/model"),
        ("z3-llama-tied", "truth.safetensors"),
        ("trainer-z2-lora", "expected/adapter"),
        ("trainer-z2-lora-two-adapters", "expected/adapter"),
        ("trainer-z3-lora-embedding", "expected/adapter"),
    ],
)
def test_a_checkpoint_against_what_other_tools_wrote(case, name, other):
    case = case(name)
    result = zero2hf.verify(next(case.checkpoint.glob("global_step*")), case.root / other)
    assert (result.faults, result.differences) == ((), ())


def test_a_merged_model_is_compared_as_one(case, tmp_path, out):
    case = case("trainer-z2-lora")
    zero2hf.convert(case.checkpoint, out, merge_lora=True)
    assert zero2hf.verify(case.checkpoint, out).ok
    unmerged = zero2hf.verify(case.checkpoint, shutil.copytree(case.base, tmp_path / "unmerged"))
    assert {difference.name.split(".")[-2] for difference in unmerged.differences} == {"q_proj", "v_proj"}


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize(("error", "is_ok"), [(2**-22, True), (2**-6, False)])
def test_a_merge_from_another_cpu_passes_and_a_wrong_one_does_not(case, out, monkeypatch, dtype, error, is_ok):
    """BLAS libraries sum in different orders, which moves the last places of the product."""
    case, product = case("trainer-z2-lora"), lora_math._product
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(lora_math, "_product", lambda left, right: product(left, right) * (1 + error))
        zero2hf.convert(case.checkpoint, out, merge_lora=True, dtype=dtype)
    if dtype == "fp32":
        here = zero2hf.convert(case.checkpoint, out.with_name("here"), merge_lora=True, dtype=dtype)
        assert not zero2hf.verify(here.model_dir, out).ok
    assert zero2hf.verify(case.checkpoint, out).ok == is_ok


def test_an_adapters_scaling_is_compared(case, out):
    case = case("trainer-z2-lora")
    zero2hf.convert(case.checkpoint, out)
    edit_json(out / "adapter_config.json", lora_alpha=1)
    assert "lora_alpha" in zero2hf.verify(case.checkpoint, out).faults[0]


def test_a_trained_tensor_that_the_export_lacks(case, out):
    case = case("value-head-z3-tied")
    zero2hf.convert(case.checkpoint, out, **case.options).extra_file.unlink()
    assert {d.name for d in zero2hf.verify(case.checkpoint, out).differences} == {
        "v_head.summary.weight",
        "v_head.summary.bias",
    }


def test_an_export_that_lost_its_own_head(case, out):
    case = case("m4-z3")
    zero2hf.convert(case.checkpoint, out)
    rewrite(out, lambda tensors: tensors.pop("lm_head.weight"))
    edit_json(out / "config.json", tie_word_embeddings=True)
    assert [difference.name for difference in zero2hf.verify(case.checkpoint, out).differences] == ["lm_head.weight"]


def test_two_checkpoints(case, out):
    case = case("z3-two-tags")
    zero2hf.strip(case.checkpoint, out)
    assert zero2hf.verify(case.checkpoint, out).ok
    assert len(zero2hf.verify(case.checkpoint / "global_step2", out).differences) == len(case.truth)


def test_two_exports_after_the_same_cast(exported, tmp_path, out):
    zero2hf.convert(exported.checkpoint, tmp_path / "wide", dtype="fp32", format="bin", max_shard_size="9KB")
    assert zero2hf.verify(tmp_path / "wide", out).ok


def test_an_export_in_the_step_folder_is_not_mistaken_for_the_checkpoint(case):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint, case.checkpoint)
    rewrite(case.checkpoint, lambda tensors: tensors["model.norm.weight"].zero_())
    assert not zero2hf.verify(case.checkpoint, case.checkpoint).ok


@pytest.mark.parametrize("lost", ["model.safetensors", "adapter", "config.json", "generation_config.json"])
def test_a_part_of_the_export_that_is_gone(case, out, lost):
    case = case("m4-z2-lora-pissa")
    zero2hf.convert(case.checkpoint, out, adapter_dir=out / "adapter")
    (shutil.rmtree if lost == "adapter" else os.unlink)(out / lost)
    assert not zero2hf.verify(out).ok and not zero2hf.verify(case.checkpoint, out).ok


@pytest.mark.parametrize(
    ("change", "fails_alone"),
    [({"num_hidden_layers": 1}, True), ({"num_hidden_layers": 3}, True), ({"rms_norm_eps": 0.1}, False)],
)
def test_the_exports_config_counts_too(exported, out, change, fails_alone):
    edit_json(out / "config.json", **change)
    alone = zero2hf.verify(out)
    assert alone.ok != fails_alone and "config.json" in alone.warnings[-1]
    assert next(iter(change)) in "".join(zero2hf.verify(exported.checkpoint, out).faults)


def test_an_export_that_would_go_with_its_step(case):
    case = case("trainer-z3")
    outside = zero2hf.convert(case.checkpoint).model_dir
    assert zero2hf.verify(case.checkpoint, outside).ok
    assert f"keep {outside} instead" in zero2hf.verify(case.checkpoint, case.checkpoint / "hf").faults[0]


def test_a_file_without_tensors_is_not_sound(tmp_path):
    torch.save({"state_dict": {"weight": [1.0, 1.0]}}, tmp_path / "nested.pt")
    assert not zero2hf.verify(tmp_path / "nested.pt").ok
