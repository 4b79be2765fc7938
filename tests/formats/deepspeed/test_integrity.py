"""Damage that DeepSpeed's converter lets through is caught, named, and leaves nothing behind."""

import os
import shutil

import pytest
import torch

import zero2hf
from tests.support import (
    assert_same,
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


def test_one_clamped_parameter_is_only_a_warning(case, out):
    case = case("z2-bf16-w2")
    edit_torch_file(case.file("mp_rank*"), lambda state: state["module"]["lm_head.weight"].clamp_(-0.01, 0.01))
    result = zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    assert "lm_head.weight" in result.warnings[0] and "--weights module" in result.warnings[0]
    assert_same(tensors_in(out), case.truth)


def test_stage_0_masters_that_look_alike_are_not_guessed(case, out):
    case = case("z0-bf16")

    def make_two_norms_round_alike(state):
        for index, name in enumerate(["model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"]):
            state["module"][f"{name}.weight"].fill_(1)
            state["optimizer"]["fp32_groups"][1][index].data.fill_(1 + 1e-4 * (index + 1))

    edit_torch_file(case.file("mp_rank*"), make_two_norms_round_alike)
    assert "2 masters" in zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32").warnings[0]
    assert tensors_in(out)["model.layers.0.input_layernorm.weight"].eq(1).all()


def test_files_saved_without_crcs_convert(case, out):
    case = case("z3-frozen")
    torch.serialization.set_crc32_options(False)
    try:
        for path in case.checkpoint.rglob("*.pt"):
            edit_torch_file(path, lambda state: None)
    finally:
        torch.serialization.set_crc32_options(True)
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32")
    assert_same(tensors_in(out), cast(case.truth, torch.float32))
    assert "no CRCs" in zero2hf.verify(case.checkpoint).warnings[0]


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
