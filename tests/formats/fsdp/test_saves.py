"""What real FSDP saves, against the state dict gathered from the live model. One file, since training is costly."""

import os
import pickle
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import zero2hf
from tests.nodes import on_each
from tests.support import assert_same, bits, cast, edit_json, flip_bit, load_strictly, overwrite, snapshot, tensors_in
from zero2hf import CheckpointError, ModelError, OutputError
from zero2hf.containers import dcp_pickle
from zero2hf.containers.dcp import dump_metadata, read_metadata
from zero2hf.containers.pickles import unpickler
from zero2hf.pipeline import commit

SAVES = [
    *("fsdp2/run", "fsdp2/rank-metadata-3", "fsdp2/safetensors", "fsdp2/last.ckpt", "fsdp2/rank-files"),
    *("fsdp1/dcp", "fsdp1/rank-files", "fsdp1/full", "fsdp1/state.pt", "fsdp1/run"),
    *("hsdp/dcp", "hsdp/verl/global_step_3/actor", "tensor_parallel/dcp", "tensor_parallel/rank-files"),
]
TOKENS = torch.tensor([[3, 1, 4, 15, 9, 2]])


def gathered(folder, name="gathered"):
    return load_file(folder / f"{name}.safetensors")


def assert_refused(source, out, error, words, **options):
    with pytest.raises(error, match=words):
        zero2hf.convert(source, out, **options)
    assert not out.exists()


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("name", SAVES)
def test_the_export_is_the_gathered_model(all_saves, out, name):
    save, folder = all_saves / name, all_saves / name.partition("/")[0]
    result = zero2hf.convert(save, out, config=folder / "base")
    assert_same(tensors_in(out), gathered(folder))
    assert not result.extra_tensors
    load_strictly(out)
    assert zero2hf.verify(result.checkpoint, config=folder / "base").faults == ()
    check = zero2hf.verify(result.checkpoint, out, config=folder / "base")
    assert (check.faults, check.differences) == ((), ())
    report = zero2hf.inspect(result.checkpoint)
    assert report.ok and report.finished and report.precision == "float32"


def test_every_way_out_gives_the_same_tensors(all_saves, tmp_path):
    folder = all_saves / "tensor_parallel"
    save, base, expected = folder / "rank-files", folder / "base", gathered(folder)
    assert_same(dict(zero2hf.open_checkpoint(save)), expected)
    assert_same(dict(zero2hf.iter_weights(save, config=base, dtype="bf16")), cast(expected, torch.bfloat16))
    assert_same(zero2hf.load_model(save, config=base).state_dict(), expected)
    zero2hf.reshard(save, tmp_path / "megatron", config=base, tp=2)
    zero2hf.convert(tmp_path / "megatron", tmp_path / "back", config=base)
    assert_same(tensors_in(tmp_path / "back"), expected)
    assert zero2hf.verify(save, folder / "dcp").ok
    assert not zero2hf.verify(save, all_saves / "hsdp" / "dcp").ok


def test_a_rank_may_hold_a_piece_of_both_halves_of_a_fused_tensor(all_saves):
    found = zero2hf.open_checkpoint(all_saves / "tensor_parallel" / "fused")
    assert_same(dict(found), {"mlp.fused": torch.arange(48.0).view(16, 3)})


def test_the_fast_parse_of_metadata_equals_the_general_one(all_saves, tmp_path, monkeypatch):
    paths = sorted(all_saves.rglob("*.metadata"))
    fast = [read_metadata(path)[1] for path in paths]
    places = dcp_pickle.loads((all_saves / "fsdp2/run/step-3/.metadata").read_bytes()).states[-1]["storage_data"]
    assert sum(isinstance(index, dcp_pickle.Index) for index in places) > len(places) / 2
    for table in fast:  # and so it is for what strip writes
        (tmp_path / ".metadata").write_bytes(data := dump_metadata(table, dcp_pickle.dumps))
        assert read_metadata(tmp_path / ".metadata")[1] == table
        places = dcp_pickle.loads(data).states[-1]["storage_data"]
        sharded = [chunk for entry in table.tensors.values() for chunk in entry.chunks if entry.shape]
        assert sum(isinstance(index, dcp_pickle.Index) for index in places) >= len(sharded) - 4
    monkeypatch.setattr(dcp_pickle, "loads", unpickler.loads)
    assert fast == [read_metadata(path)[1] for path in paths]


@pytest.mark.parametrize("name", ["whole", "alone", "verl"])
def test_an_adapter_gives_the_trained_model_alone_and_merged(all_saves, tmp_path, name):
    folder = all_saves / "lora"
    base, settings = folder / "base", folder / "settings" / "lora"
    trained = peft.get_peft_model(load_strictly(base), peft.PeftConfig.from_pretrained(settings))
    trained.load_state_dict(gathered(folder))
    expected = trained.eval()(TOKENS).logits
    options = {} if name == "verl" else {"adapter_config": settings}

    zero2hf.convert(folder / name, tmp_path / "adapter", adapter_only=True, **options)
    assert_same(tensors_in(tmp_path / "adapter"), peft.get_peft_model_state_dict(trained))
    loaded = peft.PeftModel.from_pretrained(load_strictly(base), tmp_path / "adapter")
    assert torch.equal(loaded(TOKENS).logits, expected)

    options |= {"verl": {}, "whole": {"config": base}, "alone": {"base": base}}[name]
    zero2hf.convert(folder / name, tmp_path / "merged", merge_lora=True, **options)
    torch.testing.assert_close(load_strictly(tmp_path / "merged")(TOKENS).logits, expected)
    assert not torch.allclose(load_strictly(base)(TOKENS).logits, expected)
    assert zero2hf.verify(folder / name, tmp_path / "merged", **options).ok


def test_a_trainers_step_is_not_confused_with_the_adapters_beside_it(saves, out):
    folder = saves("lora")
    steps = [folder / "run" / f"checkpoint-{number}" for number in (1, 2)]
    zero2hf.convert(folder / "alone", folder / "run" / "elsewhere", adapter_config=folder / "settings" / "lora")
    (folder / "run" / "elsewhere" / "zero2hf.json").unlink()
    sharded = shutil.copytree(folder / "alone", steps[0])
    full = shutil.copytree(folder / "run" / "elsewhere", steps[1])
    torch.save(tensors_in(full), full / "pytorch_model_fsdp.bin")
    for step in steps:
        (step / "trainer_state.json").write_text("{}")
    assert "--adapter-config" in zero2hf.inspect(sharded).next_command
    zero2hf.convert(sharded, out, adapter_config=folder / "settings" / "lora")
    assert [zero2hf.verify(step, out).faults for step in steps] == [(), ()]


def test_alpha_is_never_guessed(saves, out):
    folder = saves("lora")
    edit_json(folder / "verl/global_step_2/actor/lora_train_meta.json", lora_alpha=0)
    for name in ("whole", "alone", "verl"):
        assert_refused(folder / name, out, ModelError, "--adapter-config", base=folder / "base")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("fsdp2/run/step-3", "__2_0.distcp"),
        ("fsdp2/run/step-3", ".metadata"),
        ("fsdp2/rank-metadata-3", "__3.metadata"),
        ("fsdp2/rank-files", "pytorch_model_fsdp_0_rank3.bin"),
        ("fsdp1/rank-files", "pytorch_model_fsdp_0_rank3.bin"),
        ("fsdp1/rank-files", "pytorch_model_fsdp_0_rank0.bin"),
        ("hsdp/verl/global_step_3/actor", "model_world_size_4_rank_3.pt"),
        ("fsdp2/safetensors", "shard-00002-model-00001-of-00001.safetensors"),
        ("fsdp2/safetensors", "shard-00004-model-00001-of-00001.safetensors"),
    ],
)
def test_a_truncated_or_missing_file_is_named(saves, out, name, file):
    model, _, inner = name.partition("/")
    folder = saves(model)
    path, options = folder / inner / file, {"raw": True, "config": folder / "base"}
    os.truncate(path, path.stat().st_size - 40)
    assert_refused(path.parent, out, CheckpointError, f"{file} is damaged", **options)
    path.unlink()
    assert_refused(path.parent, out, CheckpointError, file.partition("-model")[0], **options)
    assert not zero2hf.verify(path.parent, config=folder / "base").ok


def test_safetensors_shards_are_not_taken_for_whole_without_a_config(all_saves, out):
    assert_refused(all_saves / "fsdp2/safetensors", out, ModelError, "--config", raw=True)


@pytest.mark.parametrize("name", ["run/step-3/__1_0.distcp", "rank-files/pytorch_model_fsdp_0_rank1.bin"])
def test_a_flipped_bit_fails_its_crc(saves, out, name):
    folder = saves("fsdp2")
    rows = gathered(folder)["model.layers.1.self_attn.o_proj.weight"][2:4]
    flip_bit(folder / name, (folder / name).read_bytes().index(bits(rows)))
    assert_refused((folder / name).parent, out, CheckpointError, f"{name} is damaged.*CRC", raw=True)


def test_damage_to_the_optimizer_fails_verify_but_no_conversion(saves, out):
    folder = saves("fsdp2")
    step = folder / "run/step-3"
    key = "app.optim.state.lm_head.weight.exp_avg"
    item = read_metadata(step / ".metadata")[1].tensors[key].chunks[0].item
    overwrite(step / item.file, item.offset, bytes(item.nbytes))
    zero2hf.convert(step, out, raw=True)
    assert_same(tensors_in(out), gathered(folder))
    assert key in zero2hf.verify(step).faults[0]


@pytest.mark.parametrize(("shift", "words"), [(-1, "overlap"), (1, "leave a gap")])
def test_chunks_must_cover_their_tensor_exactly(saves, out, shift, words):
    def move(metadata):
        chunk = metadata.state_dict_metadata["lm_head.weight"].chunks[-1]
        place = metadata.storage_data.pop(dcp.metadata.MetadataIndex("lm_head.weight", chunk.offsets))
        chunk.offsets = torch.Size([chunk.offsets[0] + shift, 0])
        metadata.storage_data[dcp.metadata.MetadataIndex("lm_head.weight", chunk.offsets)] = place

    edit_metadata(save := saves("hsdp") / "dcp", move)
    assert_refused(save, out, CheckpointError, f".metadata, the chunks of lm_head.weight {words}", raw=True)


def test_metadata_is_held_to_the_limits_and_to_its_folder(saves, out, monkeypatch):
    save = saves("hsdp") / "dcp"
    for limit in ("PICKLE_BYTES", "PICKLE_OPERATIONS", "NESTING", "ENTRIES", "ELEMENTS"):
        with monkeypatch.context() as patch:
            patch.setattr(f"zero2hf.limits.{limit}", 3)
            assert_refused(save, out, CheckpointError, ".metadata is damaged.*beyond the limit", raw=True)
    edit_metadata(save, lambda table: setattr([*table.storage_data.values()][-1], "relative_path", "../x.distcp"))
    assert_refused(save, out, CheckpointError, "outside its folder", raw=True)


def test_no_pickle_is_run(saves, tmp_path, out):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    edit_metadata(save := saves("hsdp") / "dcp", lambda table: setattr(table, "planner_data", Call()))
    zero2hf.convert(save, out, raw=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("model_world_size_4_rank_2.pt", "replicas of .* that differ"),
        ("extra_state_world_size_4_rank_2.pt", "steps 3 and 2"),
    ],
)
def test_a_verl_rank_from_another_step_is_refused(saves, out, file, words):
    run = saves("hsdp") / "verl"
    shutil.copy(run / "global_step_2/actor" / file, run / "global_step_3/actor")
    assert_refused(run / "global_step_3/actor", out, CheckpointError, f"{file} .*{words}")


def test_a_rank_with_its_own_metadata_from_another_step_is_refused(saves, out):
    folder = saves("fsdp2")
    for path in (folder / "rank-metadata-2").glob("__1*"):
        shutil.copy(path, folder / "rank-metadata-3")
    assert_refused(
        folder / "rank-metadata-3", out, CheckpointError, "__1.metadata are from two different saves", raw=True
    )


def test_ranks_that_were_saved_into_one_folder_at_two_steps_are_refused(saves, out):
    save = saves("fsdp2") / "rank-metadata-3"
    for path in save.with_name("rank-metadata-2").glob("__1*"):
        (save / path.name).write_bytes(path.read_bytes().replace(b"rank-metadata-2", b"rank-metadata-3"))
    assert_refused(save, out, CheckpointError, "__1_0.distcp and .* the steps 2 and 3", raw=True)


def test_a_folder_is_not_torchtitans_by_its_name(saves):
    assert zero2hf.inspect(saves("fsdp2") / "run" / "step-2").trainer == "torch"


def test_a_file_from_another_step_shows_by_the_count_in_it(saves, out):
    run = saves("fsdp2") / "run"
    file = read_metadata(run / "step-3/.metadata")[1].objects["step"].file
    shutil.copytree(run / "step-2", run / "step-9")
    assert zero2hf.inspect(run / "step-9").ok
    shutil.copy(run / "step-2" / file, run / "step-3")
    assert_refused(run / "step-3", out, CheckpointError, "step-3 holds the step count 2", raw=True)


def test_a_file_from_another_step_shows_by_the_optimizers_counts(saves, out):
    run = saves("fsdp2") / "run"
    table = read_metadata(run / "step-3/.metadata")[1]
    files = {entry.chunks[0].item.file for key, entry in table.tensors.items() if key.endswith(".step")}
    shutil.copy(run / "step-2" / min(files - {table.objects["step"].file}), run / "step-3")
    assert_refused(run / "step-3", out, CheckpointError, "optimizer is at the steps (2 and 3|3 and 2)", raw=True)


@pytest.mark.parametrize("is_late", [lambda layer, part: layer < 4, lambda layer, part: part == "a"])
def test_parameters_that_were_unfrozen_late_may_fill_a_file(tmp_path, is_late):
    places = [(layer, part) for layer in range(8) for part in "ab"]
    counts = {f"layers.{layer}.{part}": 2.0 if is_late(layer, part) else 9.0 for layer, part in places}
    state = {name: {"step": torch.tensor(count)} for name, count in counts.items()}
    saved = {"model": {name: torch.ones(2) for name in counts}, "optim": {"state": state}}

    dcp.save(saved, checkpoint_id=tmp_path / "save", no_dist=True)
    # As if another rank had been dealt just those that were trained from the start.
    _, table = read_metadata(tmp_path / "save/.metadata")
    shutil.copy(tmp_path / "save/__0_0.distcp", tmp_path / "save/__1_0.distcp")
    for name in (name for name, count in counts.items() if count == 9):
        chunks = table.tensors[f"optim.state.{name}.step"].chunks
        chunks[0] = chunks[0]._replace(item=chunks[0].item._replace(file="__1_0.distcp"))
    (tmp_path / "save/.metadata").write_bytes(dump_metadata(table))
    assert zero2hf.convert(tmp_path / "save", tmp_path / "out", raw=True).tensors == len(counts)


def test_adapters_beside_a_bare_save_are_not_its_own(saves, tmp_path):
    save = shutil.copytree(saves("fsdp2") / "run/step-3", tmp_path / "work/save")
    for name in ("one", "other"):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"])).save_pretrained(save.parent / name)
    zero2hf.convert(save, tmp_path / "model", raw=True)
    assert zero2hf.verify(save, tmp_path / "model").ok


def test_tied_copies_that_differ_need_a_config_that_keeps_them_apart(saves, out):
    folder = saves("fsdp1")
    state = torch.load(folder / "full/pytorch_model_fsdp.bin")
    state["lm_head.weight"] = state["lm_head.weight"] + 1
    torch.save(state, folder / "full/pytorch_model_fsdp.bin")
    assert_refused(folder / "full", out, CheckpointError, "copies in .* differ", config=folder / "base")
    edit_json(folder / "base/config.json", tie_word_embeddings=False)
    zero2hf.convert(folder / "full", out, config=folder / "base")
    assert_same(tensors_in(out), state)


def test_flat_parameters_are_refused_under_any_name(saves, out):
    save = saves("fsdp1") / "local"
    assert_refused(save, out, CheckpointError, "rank0.bin holds .*LOCAL_STATE_DICT|rank[1-3].bin holds", raw=True)
    for path in list(save.iterdir()):
        path.rename(path.with_name(path.name.replace("fsdp_0", "fsdp")))
    assert_refused(save, out, CheckpointError, "fsdp_rank0.bin holds .*LOCAL_STATE_DICT", raw=True)


@pytest.mark.parametrize(("name", "pattern"), [("run/step-3", "__[13]_*"), ("rank-files", "*rank[13].bin")])
def test_ranks_on_another_nodes_disk(saves, tmp_path, out, name, pattern):
    folder = saves("fsdp2")
    nodes = [tmp_path / "node0", tmp_path / "node1"]
    shutil.copytree(folder / name, nodes[0] / "step-3")
    (nodes[1] / "step-3").mkdir(parents=True)
    for path in list((nodes[0] / "step-3").glob(pattern)):
        path.rename(nodes[1] / "step-3" / path.name)
    assert_refused(nodes[0] / "step-3", out, CheckpointError, "--also", raw=True)
    assert_refused(nodes[0] / "step-3", out, CheckpointError, "different steps", also=folder / "run/step-2", raw=True)

    zero2hf.convert(nodes[0] / "step-3", out, also=nodes[1] / "step-3", raw=True)
    assert_same(tensors_in(out), gathered(folder))
    together = tmp_path / "together"
    outcomes = on_each(nodes, lambda _: zero2hf.convert("/proc/self/cwd/step-3", together, raw=True, distributed=True))
    assert [getattr(each, "status", each) for each in outcomes] == ["converted"] * 2
    assert_same(tensors_in(together), gathered(folder))


def test_a_step_is_finished_once_it_has_its_metadata(saves, out):
    folder = saves("fsdp2")
    (folder / "run/step-3/.metadata").unlink()
    assert zero2hf.convert(folder / "run", out, raw=True).step == 2
    assert_same(tensors_in(out), gathered(folder, "gathered-2"))


def test_a_verl_run_is_swept_up_to_its_tracker(saves, out):
    run = saves("hsdp") / "verl"
    (run / "latest_checkpointed_iteration.txt").write_text("2")
    with pytest.raises(CheckpointError, match=r"global_step_2 holds several models \(actor, critic\)"):
        zero2hf.convert(run, out)
    assert zero2hf.convert(run, out, tag="critic").checkpoint == run / "global_step_2/critic"
    statuses = {(step.step, step.status) for step in zero2hf.sweep(run).steps}
    assert statuses == {(3, "saving"), (2, "converted"), (1, "converted")}
    assert_same(tensors_in(run / "hf/global_step_2/critic"), tensors_in(out))
    os.truncate(run / "global_step_2/actor/model_world_size_4_rank_1.pt", 100)
    assert [step.checkpoint for step in zero2hf.sweep(run).steps if step.status == "failed"] == [
        run / "global_step_2/actor"
    ]


@pytest.mark.parametrize("name", ["fsdp2/run/step-3", "hsdp/verl/global_step_3/actor", "fsdp1/run/step=1.ckpt"])
def test_a_stripped_save_keeps_its_model_and_loses_its_optimizer(saves, tmp_path, name):
    model, _, inner = name.partition("/")
    folder = saves(model)
    save, before = folder / inner, snapshot(folder)
    result = zero2hf.strip(save, tmp_path / "copy")
    assert result.bytes_after < result.bytes_before and snapshot(folder) == before
    assert zero2hf.strip(save, tmp_path / "copy").status == "already stripped"
    with pytest.raises(OutputError, match="--force"):
        zero2hf.strip(save, in_place=True)
    zero2hf.strip(save, in_place=True, force=True)
    assert zero2hf.strip(save, in_place=True).status == "already stripped"

    copy = tmp_path / "copy" / ("" if model == "fsdp2" else save.name)
    for number, stripped in enumerate((save, copy)):
        assert not zero2hf.inspect(stripped).sizes.get("optimizer")
        assert zero2hf.verify(stripped).faults == ()
        zero2hf.convert(stripped, tmp_path / str(number), config=folder / "base")
        assert_same(tensors_in(tmp_path / str(number)), gathered(folder))


def test_torch_loads_what_an_interrupted_strip_leaves(saves, tmp_path, monkeypatch):
    folder = saves("fsdp2")
    step = folder / "run/step-3"

    def interrupt(*_):
        raise KeyboardInterrupt

    for stage, keys in (("sync_folder", {"model", "optim"}), ("remove", {"model"})):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(commit, stage, interrupt)
            zero2hf.strip(step, in_place=True, force=True)
        dcp_to_torch_save(step, tmp_path / "state.pt")
        state = torch.load(tmp_path / "state.pt")
        assert state["app"].keys() == keys and state["step"] == 3
        assert_same(state["app"]["model"], gathered(folder))
    zero2hf.strip(step, in_place=True, force=True)
    assert all(path.name.endswith((".weights.distcp", ".metadata")) for path in step.iterdir())


def test_a_sweep_strips_all_but_the_newest_two(saves):
    folder = saves("fsdp2")
    result = zero2hf.sweep(folder / "run", strip=True, config=folder / "base")
    assert [(step.step, step.status, step.stripped) for step in result.steps] == [
        (3, "converted", False),
        (2, "converted", False),
        (1, "converted", True),
    ]
    assert_same(tensors_in(folder / "run/hf/step-1"), gathered(folder, "gathered-1"))
    again = zero2hf.sweep(folder / "run", config=folder / "base")
    assert {step.status for step in again.steps} == {"already converted"}


def test_frozen_weights_that_were_left_out_come_from_the_base_on_request(saves, out):
    folder = saves("partly_frozen")
    assert_refused(folder / "dcp", out, ModelError, "frozen and left out, pass --base", config=folder / "base")
    assert_refused(folder / "safetensors", out, zero2hf.Error, "lacks", base=folder / "base")  # as if a file were lost
    zero2hf.convert(folder / "dcp", out, base=folder / "base")
    assert_same(tensors_in(out), gathered(folder))
    assert zero2hf.verify(folder / "dcp", out).ok
