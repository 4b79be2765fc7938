"""Whatever path the user has at hand leads to the right tag, and the result to the right place."""

import json
import os
import shutil

import pytest
import torch

import zero2hf
from tests.support import assert_same, cast, edit_torch_file, load_strictly, snapshot, tensors_in


def raw(path, out, **options):
    result = zero2hf.convert(path, out, raw=True, dtype="fp32", force=True, **options)
    return result, tensors_in(out)


def make_run(case, run, numbers):
    for number in numbers:
        shutil.copytree(case.checkpoint, run / f"checkpoint-{number}")
    return run


@pytest.mark.parametrize(
    "inside", ["", "accelerator_state", "accelerator_state/latest", "accelerator_state/pytorch_model", "*optim*"]
)
def test_any_path_into_an_m4_step_converts_that_step(case, inside):
    case = case("m4-z3")
    result = zero2hf.convert(
        case.file(inside)
        if "*" in inside
        else f"{case.checkpoint / inside}/".removesuffix("/" * inside.endswith("latest"))
    )
    assert result.model_dir == case.checkpoint / "unwrapped_model"
    assert_same(tensors_in(result.model_dir), cast(case.expected("model"), torch.bfloat16))


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("trainer-z3", "../hf/checkpoint"),
        ("lightning-z2", "../hf/checkpoint"),
        ("z2-bf16-w2", "hf/global_step3"),
        ("z2-client-state", "hf/best"),
        ("xtuner-z3-full", "hf/iter_3.pth"),
    ],
)
def test_default_output(case, name, default):
    case = case(name)
    assert zero2hf.convert(case.checkpoint, **case.options).model_dir == (case.checkpoint / default).resolve()
    load_strictly(case.checkpoint / default)


def test_tag_overrides_latest(case, out):
    case = case("z2-two-tags")
    assert raw(case.checkpoint, out)[0].step == 3
    result, tensors = raw(case.checkpoint, out, tag="global_step2")
    assert result.step == 2
    assert not torch.equal(tensors["lm_head.weight"], case.truth["lm_head.weight"])


def test_without_latest_the_newest_tag_is_taken_and_named(case, out):
    case = case("z3-two-tags")
    (case.checkpoint / "latest").unlink()
    (case.checkpoint / "global_step3").rename(case.checkpoint / "global_step10")
    result, tensors = raw(case.checkpoint, out)
    assert_same(tensors, case.truth)
    assert "global_step10" in result.notes[0]


def test_tags_that_have_no_order_need_a_choice(case, out):
    case = case("z3-two-tags")
    (case.checkpoint / "latest").unlink()
    (case.checkpoint / "global_step2").rename(case.checkpoint / "best")
    (case.checkpoint / "global_step3").rename(case.checkpoint / "final")
    with pytest.raises(zero2hf.CheckpointError, match=r"best, final.*--tag"):
        raw(case.checkpoint, out)


@pytest.mark.parametrize("nesting", ["", "v0-20260101-120000"])
def test_a_run_folder_gives_its_newest_finished_step(case, tmp_path, nesting):
    run = make_run(case("trainer-z3"), tmp_path / "run" / nesting, [9, 100, 200])
    (run / "checkpoint-200" / "trainer_state.json").unlink()
    result = zero2hf.convert(tmp_path / "run")
    assert result.model_dir == run / "hf" / "checkpoint-100"
    assert "checkpoint-100" in result.notes[0]


def test_a_run_with_no_finished_step_is_busy(case, tmp_path):
    run = make_run(case("trainer-z3"), tmp_path / "run", [1])
    (run / "checkpoint-1" / "trainer_state.json").unlink()
    with pytest.raises(zero2hf.BusyError, match="checkpoint-1"):
        zero2hf.convert(run)
    assert zero2hf.convert(run / "checkpoint-1").status == "converted"


def test_actor_and_critic_need_a_choice(case, tmp_path, out):
    case = case("z2-bf16-w2")
    for role in ("_actor", "_critic"):
        shutil.copytree(case.checkpoint, tmp_path / "ppo" / role)
    with pytest.raises(zero2hf.CheckpointError, match=r"_actor.*_critic"):
        zero2hf.convert(tmp_path / "ppo", out)
    shutil.copytree(case.base, tmp_path / "ppo" / "global_step3_hf")
    assert zero2hf.convert(tmp_path / "ppo" / "_actor", out).model_class == "LlamaForCausalLM"


def test_configs_in_the_run_folder_are_found(case, tmp_path):
    """As axolotl and LLaVA leave them."""
    run = make_run(case("trainer-z3"), tmp_path / "run", [5])
    (run / "checkpoint-5" / "config.json").rename(run / "config.json")
    (run / "tokenizer.json").write_text("{}")
    assert (zero2hf.convert(run / "checkpoint-5").model_dir / "tokenizer.json").exists()


def test_ms_swift_names_its_base_in_args(case, out):
    case = case("z3-exclude-frozen")
    (case.checkpoint / "training_args.bin").touch()
    (case.checkpoint / "args.json").write_text(json.dumps({"model": "org/name", "model_dir": str(case.base)}))
    zero2hf.convert(case.checkpoint, out, dtype="fp32")
    assert_same(tensors_in(out), case.expected("model"))


def test_xtuner_has_its_base_and_lora_in_its_pickled_config(case, out):
    case = case("xtuner-z2-lora")
    text = f"""
model = dict(
    llm=dict(pretrained_model_name_or_path={str(case.base)!r}, type='AutoModelForCausalLM.from_pretrained'),
    llm_lora=dict(r=3, lora_alpha=6, task_type='CAUSAL_LM', type='peft.LoraConfig'),
    type='xtuner.model.LLaVAModel')
"""
    edit_torch_file(case.file("mp_rank*"), lambda state: state["meta"].update(cfg=text))
    result = zero2hf.convert(case.checkpoint, out, dtype="fp32", merge_lora=True)
    torch.testing.assert_close(tensors_in(out), case.expected("merged"), rtol=0, atol=1e-6)
    assert result.extra_tensors and all(name.startswith("projector.") for name in result.extra_tensors)


def test_a_single_file_step_is_not_mistaken_for_its_neighbour(case, out):
    case = case("xtuner-z3-full")
    torch.save({"state_dict": {}}, case.checkpoint / "iter_9.pth")
    with pytest.raises(zero2hf.CheckpointError, match=r"iter_9\.pth holds no model"):
        raw(case.checkpoint / "iter_9.pth", out)


@pytest.mark.parametrize("content", ["global_step9", "", "../checkpoint/global_step3", "/etc"])
def test_latest_that_leads_nowhere_or_outside(case, out, content):
    case = case("z2-bf16-w2")
    (case.checkpoint / "latest").write_text(content)
    with pytest.raises(zero2hf.CheckpointError, match=r"latest names the tag.*--tag.*global_step3"):
        raw(case.checkpoint, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (".metadata", "is damaged"),
        ("model.safetensors", "Hugging Face weights"),
        ("notes.txt", "no DeepSpeed checkpoint"),
    ],
)
def test_other_folders_are_refused_by_name(tmp_path, file, message):
    (tmp_path / file).touch()
    with pytest.raises(zero2hf.CheckpointError, match=message):
        zero2hf.convert(tmp_path)


@pytest.mark.parametrize("name", ["z2-bf16-w12", "z3-frozen", "z3-nvme", "moe-z2-w4", "autotp-z3-w4"])
def test_ranks_scattered_over_nodes(case, tmp_path, out, name):
    case = case(name)
    tag = case.checkpoint / "global_step3"
    second = tmp_path / "node2" / "global_step3"
    second.mkdir(parents=True)
    for path in [*tag.glob("*zero_pp_rank_1_*"), *tag.glob("offloaded_tensors/rank01")]:
        (second / path.relative_to(tag)).parent.mkdir(exist_ok=True)
        path.rename(second / path.relative_to(tag))
    for path in tag.glob("mp_rank*"):
        shutil.copy(path, second)
    with pytest.raises(zero2hf.CheckpointError, match=r"lacks rank 1 of \d+: \S*zero_pp_rank_1_.*--also"):
        raw(case.checkpoint, out)
    assert_same(raw(case.checkpoint, out, also=second.parent)[1], cast(case.truth, torch.float32))


def test_missing_ranks_are_all_named(case, out):
    case = case("z2-bf16-w12")
    for rank in (3, 4, 5, 11):
        case.optimizer(rank).unlink()
    with pytest.raises(zero2hf.CheckpointError, match="ranks 3-5, 11 of 12"):
        raw(case.checkpoint, out)


def test_folders_that_disagree_on_a_rank(case, out):
    case = case("z3-two-tags")
    with pytest.raises(zero2hf.CheckpointError, match="disagree"):
        raw(case.checkpoint, out, also=case.checkpoint / "global_step2")


@pytest.mark.parametrize(
    "content",
    [b"global_step3\n", b"global_step3\r\n", b"\xef\xbb\xbfglobal_step3\r\n", "global_step3\r\n".encode("utf-16")],
)
def test_latest_as_editors_leave_it(case, out, content):
    case = case("z2-bf16-w2")
    (case.checkpoint / "latest").write_bytes(content)
    assert_same(raw(case.checkpoint, out)[1], case.truth)


def test_an_untidy_step_gives_the_same_files(case, tmp_path):
    case = case("trainer-z3")
    clean = zero2hf.convert(case.checkpoint, tmp_path / "clean").model_dir
    step = shutil.copytree(case.checkpoint, tmp_path / "mon modèle [v2] *" / "checkpoint-3")
    tag, rank = step / "global_step3", case.optimizer(0).name
    for litter in (f"._{rank}", ".nfs000000001", f".{rank}.Xy12Za", f"{rank}.partial", f"{rank}~", ".DS_Store"):
        (tag / litter).write_bytes(b"\0\5\26\7")
    (tag / rank).rename(tmp_path / "blob")
    (tag / rank).symlink_to(tmp_path / "blob")
    for name in ("config.json", "generation_config.json"):
        (step / name).write_bytes(b"\xef\xbb\xbf" + (step / name).read_bytes())
    (tmp_path / "link").symlink_to(step)
    for path in [*step.rglob("*"), step]:
        os.chmod(path, 0o555 if path.is_dir() else 0o444)
    before = snapshot(step)

    untidy = zero2hf.convert(f"{tmp_path / 'link'}/", tmp_path / "résultat [1]").model_dir
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        assert (untidy / name).read_bytes() == (clean / name).read_bytes()
    assert snapshot(step) == before
