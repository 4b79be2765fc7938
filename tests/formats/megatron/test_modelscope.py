"""ModelScope's GPT-3: splitting, merging, and to and from GPT-2."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import zero2hf
from tests.formats.megatron.support import editing
from tests.support import assert_same, edit_json, run_cli, tensors_in


def rank_files(folder):
    states = {path.name: torch.load(path, weights_only=True) for path in folder.glob("mp_rank_*")}
    return {
        f"{name}/{key}": value for name, state in states.items() for key, value in state.get("module", state).items()
    }


def configuration(folder):
    return json.loads((folder / "configuration.json").read_text())


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
def test_cases_become_each_other(case, out, first, second):
    source, wanted = (case(f"gpt3_modelscope_tp{tp}").checkpoint for tp in (first, second))
    (source / "tokenizer.json").write_text("{}")
    assert zero2hf.reshard(source, out, tp=second).format == "modelscope"
    assert_same(rank_files(out / "model"), rank_files(wanted / "model"))
    assert configuration(out) == configuration(wanted)
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in ("config.json", "tokenizer.json"))
    assert zero2hf.verify(source, out).ok and zero2hf.reshard(source, out, tp=second).status == "already resharded"


def test_bare_rank_files_stay_bare(case, tmp_path, out):
    source = case("gpt3_modelscope_tp2")
    bare = shutil.move(source.checkpoint / "model", tmp_path / "bare")
    assert "heads" in zero2hf.reshard(bare, out, tp=4).warnings[0]
    zero2hf.reshard(out, tmp_path / "back", tp=2)
    assert_same(rank_files(tmp_path / "back"), rank_files(bare))
    zero2hf.reshard(bare, out, tp=1, force=True)
    assert [path.name for path in out.iterdir()] == ["mp_rank_00_model_states.pt"]
    with pytest.raises(zero2hf.ModelError, match="--config"):
        zero2hf.convert(out)
    for number, config in enumerate((source.checkpoint, source.root / "expected" / "model")):
        zero2hf.convert(out, tmp_path / str(number), config=config)
        assert_same(tensors_in(tmp_path / str(number)), source.expected("model"))


def test_command_line(case, capsys):
    source = case("gpt3_modelscope_tp2")
    assert "ModelScope GPT-3" in run_cli(capsys, "inspect", source.checkpoint)[1]
    assert run_cli(capsys, source.checkpoint)[0] == run_cli(capsys, source.checkpoint)[0] == 0
    assert_same(tensors_in(source.checkpoint / "hf"), source.expected("model"))
    assert json.loads((source.checkpoint / "hf" / "config.json").read_text())["eos_token_id"] == 1


def test_from_gpt2_and_to_megatron(case, megatron, tmp_path, out):
    source = case("gpt3_modelscope_tp2")
    zero2hf.reshard(source.root / "expected" / "model", out, format="modelscope", tp=2)
    assert_same(rank_files(out / "model"), rank_files(source.checkpoint / "model"))
    assert configuration(out) == configuration(source.checkpoint)
    probe = load_file(source.root / "expected" / "megatron_logits.safetensors")
    torch.save(probe["input_ids"], tmp_path / "tokens.pt")
    result = zero2hf.reshard(out, tmp_path / "megatron", format="torch", layer_spec="local")
    megatron(flags=result.megatron_args, folder=tmp_path, tokens=256)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), probe["logits"], atol=1e-4, rtol=0)


def test_settings_that_change_the_model(case, out):
    source = case("gpt3_modelscope_tp1")
    edit_json(source.checkpoint / "config.json", apply_residual_connection_post_layernorm=True)
    with pytest.raises(zero2hf.ModelError, match="apply_residual_connection_post_layernorm"):
        zero2hf.convert(source.checkpoint, out)
    edit_json(source.checkpoint / "config.json", apply_residual_connection_post_layernorm=False, bias_gelu_fusion=False)
    zero2hf.convert(source.checkpoint, out)
    assert json.loads((out / "config.json").read_text())["activation_function"] == "gelu"


def lose_last_rank(folder):
    (folder / "model" / "mp_rank_01_model_states.pt").unlink()


def lose_last_rank_unrecorded(folder):
    lose_last_rank(folder)
    edit_json(folder / "configuration.json", megatron={})


def change_a_copy(folder):
    with editing(folder / "model" / "mp_rank_01_model_states.pt") as state:
        state["language_model.encoder.final_layernorm.bias"] += 1


def make_another_model(folder):
    torch.save({"bert.pooler.weight": torch.ones(2)}, folder / "model" / "mp_rank_00_model_states.pt")


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lose_last_rank, {}, "says that the model is in 2 files"),
        (lose_last_rank_unrecorded, {}, "give 24 of the attention's 48 columns"),
        (change_a_copy, {}, r"final_layernorm\.bias in .* differs"),
        (make_another_model, {}, "other than GPT-3"),
        (None, {"tp": 8}, "num_attention_heads of 4. Use one of: 1, 2, 4"),
        (None, {"pp": 2}, "--pp does not apply"),
    ],
)
def test_refused(case, out, spoil, options, message):
    source = case("gpt3_modelscope_tp2").checkpoint
    if spoil:
        spoil(source)
    with pytest.raises(zero2hf.Error, match=message):
        zero2hf.reshard(source, out, **options)
    assert not out.exists()
