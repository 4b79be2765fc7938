"""Damage that DeepSpeed's converter lets through is caught, named, and leaves nothing behind."""

import os
import shutil

import pytest
import torch

import zero2hf
from tests.support import (
    assert_same,
    bits,
    cast,
    edit_torch_file,
    flip_bit,
    master_span,
    masters_of,
    member_span,
    overwrite,
    snapshot,
    tensors_in,
)
from zero2hf.engine import writer

both_stages = pytest.mark.parametrize("stage", [2, 3])


def refused(case, out, message, **options):
    """Both `convert` and `verify` must say it."""
    before = snapshot(case.checkpoint)
    with pytest.raises(zero2hf.CheckpointError, match=message) as caught:
        zero2hf.convert(case.checkpoint, out, raw=True, **options)
    assert not out.exists() and snapshot(case.checkpoint) == before
    assert not zero2hf.verify(case.checkpoint).ok
    return str(caught.value)


def drop_crcs(case):
    torch.serialization.set_crc32_options(False)
    try:
        for path in case.checkpoint.rglob("*.pt"):
            edit_torch_file(path, lambda state: None)
    finally:
        torch.serialization.set_crc32_options(True)


def overwrite_tag(case, pattern, source="global_step2", target="global_step3"):
    """Gives the overwritten tag. The other is removed, so that only its own files can speak."""
    for path in (case.checkpoint / source).glob(pattern):
        shutil.copy(path, case.checkpoint / target)
    shutil.rmtree(case.checkpoint / source)
    (case.checkpoint / "latest").write_text(target)
    return case.checkpoint / target


def set_times(paths, seconds):
    for path in paths:
        os.utime(path, (seconds, seconds))


def set_master(case, rank, value, index=5):
    edit_torch_file(case.optimizer(rank), lambda state: masters_of(state)[0].data[index].fill_(value))


@both_stages
@pytest.mark.parametrize("where", [0, 0.5, 1])
def test_a_flipped_bit_in_a_master(case, out, stage, where):
    case = case(f"z{stage}-bf16-w2")
    start, length = master_span(case.optimizer(1))
    flip_bit(case.optimizer(1), start + int(where * (length - 4)))  # the lowest bit: no cast would show it
    refused(case, out, f"{case.optimizer(1).name} is damaged.*CRC")


@both_stages
def test_damage_that_makes_a_nan_is_the_files_fault(case, out, stage):
    case = case(f"z{stage}-bf16-w2")
    overwrite(case.optimizer(0), master_span(case.optimizer(0))[0], b"\xff" * 4)
    refused(case, out, f"{case.optimizer(0).name} is damaged")


def test_a_flipped_bit_in_a_frozen_fragment(case, out):
    case = case("z3-frozen")
    path = case.file("zero_pp_rank_2_*model_states.pt")
    fragment = torch.load(path, weights_only=False)["frozen_param_fragments"]["model.embed_tokens.weight"]
    flip_bit(path, path.read_bytes().index(fragment.view(torch.uint8).numpy().tobytes()) + 3)
    refused(case, out, f"{path.name} is damaged")


def test_a_flipped_bit_in_a_pickle(case, out):
    case = case("z3-bf16-w2")
    path = case.file("zero_pp_rank_1_*model_states.pt")
    flip_bit(path, member_span(path, "data.pkl")[0] + 200)
    refused(case, out, f"{path.name} is damaged.*data.pkl")


def test_the_unused_rest_of_a_storage_is_checked_too(case, out):
    case = case("m4-z3-idefics3-dora")
    start, length = master_span(case.optimizer(0))
    flip_bit(case.optimizer(0), start + length // 2)
    with pytest.raises(zero2hf.CheckpointError, match="CRC"):
        zero2hf.convert(case.checkpoint, out, raw=True, prefix="model.text_model.layers.1")


@both_stages
def test_damaged_moments_do_not_stop_a_conversion_but_verify_finds_them(case, out, stage):
    case = case(f"z{stage}-bf16-w2")
    flip_bit(case.optimizer(0), member_span(case.optimizer(0), "data/1")[0] + 9)
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    assert_same(tensors_in(out), case.truth)
    assert "data/1 does not match its CRC-32" in zero2hf.verify(case.checkpoint).faults[0]


@pytest.mark.parametrize(
    ("stage", "pattern"), [(2, "*rank_1_*optim*"), (3, "*rank_1_*optim*"), (3, "*rank_1_*model_states*")]
)
def test_a_rank_from_another_step(case, out, stage, pattern):
    case = case(f"z{stage}-two-tags")
    stale = next((case.checkpoint / "global_step2").glob(pattern))
    shutil.copy(stale, case.checkpoint / "global_step3")
    refused(case, out, rf"{stale.name}.* disagree on .*step \(2(\.0)? against 3")


@pytest.mark.parametrize("pattern", ["*rank_1_*optim*", "mp_rank*"])
def test_without_moments_the_16_bit_copy_still_tells_another_step(case, out, pattern):
    case = case("z2-two-tags")
    for tag in ("global_step2", "global_step3"):
        zero2hf.strip(case.checkpoint, in_place=True, tag=tag, force=True)
    shutil.copy(next((case.checkpoint / "global_step2").glob(pattern)), case.checkpoint / "global_step3")
    refused(case, out, r"zero_pp_rank_1_\S* disagree with the 16-bit copy.*--weights")
    trusted = "module" if "optim" in pattern else "masters"
    zero2hf.convert(case.checkpoint, out, raw=True, weights=trusted)
    assert_same(tensors_in(out), cast(case.truth, torch.bfloat16))


@pytest.mark.parametrize("name", ["z2-bf16-w2", "z3-bf16-w2", "z2-non-zip"])
def test_two_ranks_swapped(case, out, name):
    case = case(name)
    first, second = case.optimizer(0), case.optimizer(1)
    first.rename(out)
    second.rename(first)
    out.rename(second)
    assert first.name in refused(case, out, "swapped|16-bit copy") or second.name in refused(case, out, "swapped")


@both_stages
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
@pytest.mark.parametrize("zero_filled", [False, True])
def test_a_lost_tail(case, out, stage, kept, zero_filled):
    case = case(f"z{stage}-bf16-w2")
    path, size = case.optimizer(1), case.optimizer(1).stat().st_size
    os.truncate(path, int(kept * size))
    os.truncate(path, size if zero_filled else int(kept * size))
    refused(case, out, f"{path.name} is damaged")


@both_stages
def test_a_zeroed_block(case, out, stage):
    case = case(f"z{stage}-bf16-w2")
    overwrite(case.optimizer(0), master_span(case.optimizer(0))[0] + 512, bytes(512))
    refused(case, out, f"{case.optimizer(0).name} is damaged")


@pytest.mark.parametrize(
    ("name", "other", "pattern"),
    [
        ("z2-bf16-w2", "z2-gpt2-tied", "*rank_1_*optim*"),
        ("z2-bf16-w2", "z3-bf16-w2", "*rank_1_*optim*"),
        ("z3-bf16-w2", "z3-frozen", "*rank_1_*optim*"),
        ("z3-bf16-w2", "z3-llava", "*rank_1_*model_states*"),
        ("z3-bf16-w2", "z3-exclude-frozen", "*rank_1_*optim*"),
        ("z3-bf16-w2", "z3-frozen", "*rank_2_*optim*"),
        ("z3-bf16-w2", "z3-fp16", "*rank_1_*optim*"),
        ("z3-bf16-w2", "z2-bf16-w2", "mp_rank*"),
        ("z2-bf16-w2", "trainer-z2", "scheduler.pt"),
    ],
)
def test_a_foreign_file(case, out, name, other, pattern):
    case, foreign = case(name), case(other).file(pattern)
    target = case.optimizer(1) if pattern == "scheduler.pt" else case.optimizer(0).with_name(foreign.name)
    shutil.copy(foreign, target)
    with pytest.raises(zero2hf.CheckpointError, match=target.name):
        zero2hf.convert(case.checkpoint, out, raw=True)


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("z2-bf16-w2", "mp_rank*"),
        ("z3-bf16-w2", "zero_pp_rank_0*"),
        ("z3-bf16-w2", "zero_pp_rank_1*"),
        ("z3-bf16-w1", "*optim*"),
        ("autotp-z2-w4", "mp_rank_01*"),
        ("moe-z2-w4", "layer_0_expert_3*"),
        ("z3-nvme", "0_2.tensor.swp"),
        ("z2-universal", "model.norm.weight/fp32.pt"),
    ],
)
def test_a_missing_file(case, out, name, pattern):
    case = case(name)
    path = case.file(pattern)
    path.unlink()
    refused(case, out, path.name.removeprefix("bf16_"))


def test_a_missing_layer_of_a_pipeline(case, out):
    case = case("pipeline-z1")
    case.file("layer_03*").unlink()
    refused(case, out, r"layer file that holds 3\.weight")


def test_without_any_optimizer_file_only_the_16_bit_copy_is_on_offer(case, out):
    case = case("z2-bf16-w2")
    for path in case.checkpoint.rglob("*optim*"):
        path.unlink()
    refused(case, out, "--weights module", dtype="fp32")
    assert "optim_states" in zero2hf.convert(case.checkpoint, out, raw=True).warnings[0]
    assert_same(tensors_in(out), cast(case.truth, torch.bfloat16))


@pytest.mark.parametrize("name", ["z1-frozen", "z2-llama-tied", "moe-z2-w4", "autotp-z2-w4", "autoep-z2-w4", "z0-bf16"])
def test_the_16_bit_copy_can_be_chosen(case, out, name):
    case = case(name)
    zero2hf.convert(case.checkpoint, out, raw=True, weights="module", dtype="fp32")
    assert_same(tensors_in(out), cast(cast(case.truth, torch.bfloat16), torch.float32))


def test_stage_3_has_no_16_bit_copy(case, out):
    with pytest.raises(zero2hf.CheckpointError, match="keeps no 16-bit copy"):
        zero2hf.convert(case("z3-bf16-w2").checkpoint, out, raw=True, weights="module")


@both_stages
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "infinity")])
def test_a_parameter_that_diverged(case, out, stage, value, word):
    case = case(f"z{stage}-bf16-w2")
    set_master(case, 0, value)
    refused(case, out, rf"model\.embed_tokens\.weight holds {word}.*--allow-nonfinite")
    result = zero2hf.convert(case.checkpoint, out, raw=True, allow_nonfinite=True)
    assert "model.embed_tokens.weight" in result.warnings[0]
    assert not tensors_in(out)["model.embed_tokens.weight"].isfinite().all()


def test_overflow_in_the_cast(case, out):
    case = case("z3-bf16-w2")
    set_master(case, 1, -70000)
    with pytest.raises(zero2hf.CheckpointError, match=r"embed_tokens\.weight holds -70000, which overflows float16"):
        zero2hf.convert(case.checkpoint, out, config=case.base, dtype="fp16")
    zero2hf.convert(case.checkpoint, out, config=case.base, dtype="bf16")


@pytest.mark.parametrize(("value", "fine"), [(-torch.inf, True), (torch.inf, True), (-1e9, True), (1e9, False)])
def test_masks_in_buffers_may_be_infinite(case, out, value, fine):
    case = case("z2-buffers")
    edit_torch_file(case.file("mp_rank*"), lambda state: state["module"]["transposed"].fill_(value))
    if fine:
        assert not zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp16").warnings
    else:
        with pytest.raises(zero2hf.CheckpointError, match=r"transposed .* overflows"):
            zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp16")


def test_what_training_clamped_is_exported_as_training_used_it(case, out):
    case = case("z2-bf16-w2")
    edit_torch_file(case.file("mp_rank*"), lambda state: state["module"]["lm_head.weight"].clamp_(min=-0.0625))
    master = case.truth["lm_head.weight"]
    used = torch.where(master.bfloat16() < -0.0625, -0.0625, master)
    assert not torch.equal(used, master)
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    assert_same(tensors_in(out), case.truth | {"lm_head.weight": used})
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32", weights="masters", force=True)
    assert_same(tensors_in(out), case.truth)


@pytest.mark.parametrize("name", ["z1-bf16-w2", "z2-non-zip", "z0-bf16", "z2-universal", "autotp-z2-w4"])
def test_without_crcs_the_16_bit_copy_shows_one_wrong_value(case, out, name, monkeypatch):
    case = case(name)
    monkeypatch.setattr("zero2hf.formats.deepspeed.read.copies.SAMPLE_ELEMENTS", 8)
    if name != "z2-non-zip":
        drop_crcs(case)
    zero2hf.convert(case.checkpoint, case.root / "sound", raw=True)
    values = bits(case.truth["model.embed_tokens.weight"].flatten()[300:304])
    path = next(path for path in sorted(case.checkpoint.rglob("*.pt")) if values in path.read_bytes())
    overwrite(path, path.read_bytes().index(values), bytes(4))
    refused(case, out, rf"{path.name} disagree with the 16-bit copy.*embed_tokens.*--weights module")
    zero2hf.convert(case.checkpoint, out, raw=True, weights="module")
    assert_same(tensors_in(out), cast(case.truth, torch.bfloat16))


@pytest.mark.parametrize("name", ["z2-bf16-w2", "moe-z2-w4", "autotp-z2-w4", "ds0.18.4-ulysses-z1"])
def test_the_16_bit_copy_does_without_a_truncated_optimizer_file(case, out, name):
    case = case(name)
    path = case.file("*zero_pp_rank_1_*optim*")
    os.truncate(path, path.stat().st_size // 2)
    refused(case, out, f"{path.name} is damaged.*--weights module")
    zero2hf.convert(case.checkpoint, out, raw=True, weights="module")
    assert_same(tensors_in(out), cast(case.truth, torch.bfloat16))


def test_stage_3_is_not_advised_to_take_a_copy_that_it_lacks(case, out):
    case = case("z3-bf16-w2")
    os.truncate(case.optimizer(1), 100)
    assert "--weights" not in refused(case, out, "is damaged")


@pytest.mark.parametrize(("name", "pattern"), [("z3-two-tags", "*model_states*"), ("z3-skipped", "*optim*")])
def test_a_half_of_stage_3_from_an_earlier_step(case, out, name, pattern):
    case = case(name)
    overwrite_tag(case, pattern)
    refused(case, out, r"not from the same save: they count \d and \d updates")


def test_a_stage_3_save_that_was_killed_before_its_optimizer_files(case, out):
    case = case("z3-two-tags")
    tag = overwrite_tag(case, "*model_states*", "global_step3", "global_step2")
    set_times([tag, *tag.glob("*optim*")], 1e9)
    refused(case, out, "they count 3 and 2 updates")


def test_stage_3_optimizer_files_that_were_restored_from_an_earlier_tag(case, out):
    case = case("z3-two-tags")
    for path in (case.checkpoint / "global_step2").glob("*optim*"):
        shutil.copy(path, case.checkpoint / "global_step3")
    refused(case, out, "they count 3 and 2 updates")


@pytest.mark.parametrize("pattern", ["*rank_1_*optim*", "*rank_1_*", "*optim*", "*model_states*"])
def test_stage_3_files_of_a_run_with_another_config(case, out, pattern):
    case = case("z3-bf16-w2")
    for path in case.checkpoint.rglob(pattern):
        edit_torch_file(path, lambda state: state["ds_config"].update(gradient_clipping=0.5))
    refused(case, out, "config")


def test_the_loss_scaler_tells_another_step_once_the_moments_are_stripped(case, out):
    case = case("z3-skipped")
    for tag in ("global_step2", "global_step3"):
        zero2hf.strip(case.checkpoint, in_place=True, tag=tag, force=True)
    overwrite_tag(case, "*rank_1_*optim*")
    refused(case, out, "loss scaler's step")


@pytest.mark.parametrize("name", ["z3-resumed", "z3-skipped", "ds0.12.6-z3"])
@pytest.mark.parametrize("last", ["*model_states*", "*optim*", "*rank_0*"])
def test_an_ordinary_stage_3_save_may_be_copied_in_any_order(case, out, name, last):
    case = case(name)
    tag = case.checkpoint / "global_step3"
    set_times(tag.iterdir(), 1e9)
    set_times([tag, *tag.glob(last)], 1e9 + 3600)
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    assert_same(tensors_in(out), cast(case.truth, torch.float32))


def test_a_config_and_release_that_came_back_as_client_state_are_no_sign_of_mixing(case, out):
    case = case("z3-two-tags")
    for path in (case.checkpoint / "global_step3").glob("*model_states*"):
        earlier = torch.load(case.checkpoint / "global_step2" / path.name, weights_only=False)
        inherited = {"global_samples": earlier["global_samples"], "ds_version": "0.19.2"}
        inherited["ds_config"] = earlier["ds_config"] | {"gradient_clipping": 0.5}
        edit_torch_file(path, lambda state, inherited=inherited: state.update(inherited))
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    assert_same(tensors_in(out), case.truth)


@pytest.mark.parametrize("name", ["autotp-z2-w4", "ds0.16.9-autotp-llama"])
@pytest.mark.parametrize("weights", [None, "masters", "module"])
def test_replicas_that_drifted_apart(case, out, name, weights):
    case = case(name)
    edit_torch_file(case.file("mp_rank_01*"), lambda state: state["module"]["model.norm.weight"].mul_(2))

    def double_the_norm(state):
        for masters, slices in zip(
            masters_of(state), state["optimizer_state_dict"]["param_slice_mappings"], strict=True
        ):
            if address := slices.get("model.norm.weight"):
                masters.data[address.start : address.start + address.numel] *= 2

    for path in case.checkpoint.rglob("*mp_rank_01_optim*"):
        edit_torch_file(path, double_the_norm)
    with pytest.raises(zero2hf.CheckpointError, match=r"different values of model\.norm\.weight,"):
        zero2hf.convert(case.checkpoint, out, config=case.base, weights=weights)


def test_stage_0_masters_in_another_order_than_the_models_are_not_guessed(case, out):
    case = case("z0-alike-norms")
    edit_torch_file(case.file("mp_rank*"), lambda state: state["optimizer"]["fp32_groups"][0].reverse())
    with pytest.raises(zero2hf.CheckpointError, match=r"masters.*--weights module"):
        zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    zero2hf.convert(case.checkpoint, out, raw=True)
    assert_same(tensors_in(out), cast(case.truth, torch.bfloat16))


def test_fewer_expert_files_than_autoep_placed(case, out):
    case = case("autoep-z0-bf16")
    case.file("layer_0_expert_3*").unlink()
    edit_torch_file(case.file("mp_rank*"), lambda state: state.update(num_experts=[3]))
    refused(case, out, "mp_rank_00_model_states.pt is damaged")


def test_a_missing_rank_of_ulysses(case, out):
    case = case("ds0.19.2-ulysses-z3")
    case.file("*rank_3_*optim*").unlink()
    refused(case, out, "lacks rank 3 of 4")


def test_tensor_parallel_ranks_are_not_taken_for_ulysses(case, out):
    case = case("autotp-z3-w4")
    for path in (*case.checkpoint.rglob("*rank_0_mp_rank_01*"), *case.checkpoint.rglob("*rank_1_mp_rank_00*")):
        path.unlink()
    refused(case, out, "lacks")


def test_deepspeed_before_0_6_is_refused_by_name(case, out):
    case = case("ds0.6.5-z2")
    edit_torch_file(case.optimizer(0), lambda state: state.update(param_shapes={}))
    refused(case, out, r"before 0\.6")


def test_files_saved_without_crcs_convert(case, out):
    case = case("z3-frozen")
    drop_crcs(case)
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    assert_same(tensors_in(out), cast(case.truth, torch.float32))
    assert "No CRC" in zero2hf.verify(case.checkpoint).warnings[0]


@pytest.mark.parametrize("change", [lambda path: os.utime(path, ns=(1, 1)), os.unlink])
@pytest.mark.parametrize("pattern", ["*rank_1_*optim*", "*rank_1_*model_states*"])
def test_a_source_that_changes_while_it_is_read(case, out, monkeypatch, change, pattern):
    case, write_block = case("z3-bf16-w2"), writer.FileWriter.write_block
    pending = [case.file(pattern)]

    def change_once(self, block):
        write_block(self, block)
        if pending:
            change(pending.pop())

    monkeypatch.setattr(writer.FileWriter, "write_block", change_once)
    with pytest.raises(zero2hf.CheckpointError, match=r"rank_1_\S* (changed while|cannot be read)"):
        zero2hf.convert(case.checkpoint, out, raw=True, num_proc=1)
    assert not out.exists()


def test_many_ranks_under_few_descriptors(case, out, monkeypatch):
    case = case("z3-bf16-w12")
    monkeypatch.setattr("resource.getrlimit", lambda _: (8, 8))
    before = len(os.listdir("/proc/self/fd"))
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    assert_same(tensors_in(out), case.truth)
    assert len(os.listdir("/proc/self/fd")) == before
