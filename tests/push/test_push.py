import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import zero2hf
from tests.hub import READER, SIGNATURE, WRITER, Refusal
from tests.support import assert_same, edit_json, flip_bit, run_cli, snapshot, tensors_in
from tests.trainer_runs import best_step, logged, numbers_in, with_logs
from tests.training_runs import RAW, RAW_FLAGS, REPOSITORY, statuses
from zero2hf.hooks import convert_in_background, wait_for_conversions

OLD_LIBRARIES = Path(sys.prefix, "transformers4")
PUSH = {"push_to_hub": "org/model"}


def card_of(repository, branch="main"):
    return ModelCard(repository.files(branch)["README.md"].decode())


def model_by_its_card(card):
    names = {}
    exec(card.text.partition("```python")[2].partition("```")[0], names)
    return names["model"]


def test_one_commit_gives_a_private_model_that_loads_as_its_card_says(hub, trainer_run, out, tmp_path, capsys):
    folder = trainer_run()
    step = folder / "checkpoint-4"
    (out / "notes").mkdir(parents=True)
    (out / "notes/private.txt").write_text("mine")
    status, text, _ = run_cli(capsys, step, out, "--push-to-hub=org/model", "--base-id=org/base")
    repository = hub["org/model"]
    assert status == 0 and "pushed to org/model@main (private)" in text
    assert repository.private and repository.titles() == ["Upload step 4 with zero2hf"]
    assert sorted(repository.files()) == [
        "README.md",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "zero2hf.json",
    ]
    assert zero2hf.verify(step, repository.download(tmp_path / "download")).ok

    card = card_of(repository)
    metadata = {"library_name": "transformers", "base_model": "org/base", "base_model_relation": "finetune"}
    assert metadata.items() <= card.data.to_dict().items()
    for row in ("| step | 4 |", "| dtype | float32 |", f"| `eval_loss` | {logged(folder, 'eval_loss')[4]:.6g} |"):
        assert row in card.text
    assert_same(model_by_its_card(card).state_dict(), tensors_in(step))

    again = zero2hf.convert(step, out, base_id="org/base", **PUSH).push
    assert (again.status, again.commit) == ("already pushed", repository.branches["main"].id)


def test_what_a_loader_would_mix_in_goes_in_the_same_commit(hub, trainer_run, tmp_path):
    folder, repository = trainer_run(), hub.create("org/model", private=False)
    theirs = {"LICENSE": b"MIT", "onnx/model.safetensors": b"other", ".gitignore": b"*.safetensors"}
    repository.commit(theirs | {"pytorch_model.bin": b"old", "adapter_config.json": b"{}"})
    (folder / "checkpoint-2/chat_template.jinja").write_text("old")
    zero2hf.convert(folder / "checkpoint-2", tmp_path / "a", max_shard_size="8kB", **PUSH)
    assert "model.safetensors.index.json" in repository.files()
    assert not zero2hf.convert(folder / "checkpoint-4", tmp_path / "b", **PUSH).push.private
    assert len(repository.titles()) == 3
    assert repository.files().keys() == {*theirs, "README.md", *os.listdir(tmp_path / "b")}
    assert repository.files()["model.safetensors"] == (tmp_path / "b/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("token", "name", "words"),
    [
        (None, "org/model", "needs a token"),
        ("hf_" + "x" * 34, "org/model", "hf auth login"),
        (READER, "org/model", "HTTP 403"),
        (READER, "org/there", "HTTP 403"),
        (WRITER, "stranger/model", "cannot push to stranger/model"),
        (WRITER, "stranger/there", "HTTP 403"),
    ],
)
def test_the_right_to_write_is_checked_before_converting(hub, run, monkeypatch, capsys, token, name, words):
    before = snapshot(run.save(1, 2).folder)
    hub.create("org/there"), hub.create("stranger/there", private=False)
    monkeypatch.setenv("HF_TOKEN", token) if token else monkeypatch.delenv("HF_TOKEN")
    for command in ("convert", "sweep"):
        status, _, error = run_cli(capsys, command, run.folder, "--push-to-hub", name, "--quiet", *RAW_FLAGS)
        assert status == 1 and words in error and error.count("\n") == 1 and str(token) not in error
        assert run_cli(capsys, command, run.folder, "--push-to-hub", name, "--dry-run", *RAW_FLAGS)[0] == 1
    assert snapshot(run.folder) == before and len(hub.repositories) == 2


def test_bad_input_and_dry_runs_create_nothing(hub, run, trainer_run, out, capsys):
    diverged = with_logs(run, trainer_run("nan")).step(8)
    for arguments, status, words in [
        ([run.step(2), "--dry-run"], 0, "would be pushed to org/model@main (private)"),
        ([diverged], 1, "has diverged, so it is not pushed"),
        ([run.folder / "absent"], 1, "cannot be read"),
        ([run.step(2), "--revision=a b"], 2, "name of a branch"),
        ([run.step(2), "--revision={epoch}"], 2, "name of a branch"),
        ([run.step(2), "--push-to-hub=https://huggingface.co/org/model"], 2, "such as org/model"),
    ]:
        found, *printed = run_cli(capsys, "--push-to-hub=org/model", *RAW_FLAGS, arguments[0], out, *arguments[1:])
        assert found == status and words in "".join(printed)
    assert run_cli(capsys, run.step(2), "--public")[0] == 2
    assert not hub.repositories and not out.exists()


def test_a_new_repository_is_public_only_on_request(hub, run, out):
    assert not zero2hf.convert(run.save(1).folder, out, push_to_hub="model", public=True, **RAW).push.private
    assert not hub["tester/model"].private
    hub.create("org/model")
    assert "stays private" in zero2hf.convert(run.folder, out, public=True, **PUSH, **RAW).warnings[0]


@pytest.mark.parametrize("route", ["upload", "commit"])
def test_a_failed_push_leaves_no_model_under_the_wrong_name(hub, trainer_run, tmp_path, route):
    folder = trainer_run()
    zero2hf.convert(folder / "checkpoint-2", tmp_path / "a", **PUSH)
    before = hub["org/model"].files()
    hub.refuse(route, 400, f"see {hub.url}/storage?X-Amz-Signature={SIGNATURE}")
    for revision in ("main", "step-{step}"):
        with pytest.raises(zero2hf.OutputError, match="The push to org/model failed") as failure:
            zero2hf.convert(folder / "checkpoint-4", tmp_path / "b", revision=revision, **PUSH)
        assert SIGNATURE not in str(failure.value)
    assert hub["org/model"].files() == before and not hub["org/model"].files("step-4")
    hub.before.clear()
    zero2hf.convert(folder / "checkpoint-4", tmp_path / "b", revision="step-{step}", **PUSH)
    assert_same(model_by_its_card(card_of(hub["org/model"], "step-4")).state_dict(), tensors_in(tmp_path / "b"))


def test_a_commit_is_refused_if_the_branch_or_the_export_changed_meanwhile(hub, run, out):
    repository = hub.create("org/model")
    hub.before["batch"] = lambda: repository.commit({"model-00001-of-00002.safetensors": b"theirs"})
    with pytest.raises(zero2hf.OutputError, match="Someone else committed"):
        zero2hf.convert(run.save(1).folder, out, **PUSH, **RAW)
    hub.before["batch"] = lambda: flip_bit(out / "model.safetensors", 500)
    with pytest.raises(zero2hf.CheckpointError, match="changed while"):
        zero2hf.convert(run.folder, out, **PUSH, **RAW)
    assert repository.titles() == ["by hand"]


def test_no_local_path_or_credential_is_sent(hub, trainer_run, tmp_path):
    step, secret = trainer_run() / "checkpoint-4", "hf_" + "s" * 34
    home = str(tmp_path / "alice")
    labels = {"0": "/Arts/Music", "1": "/m/09x0r"}
    cached = f"{home}/.cache/hub/models--org--clip/snapshots/{'a' * 40}"
    edit_json(step / "config.json", _name_or_path=f"{home}/base", mm_vision_tower=cached, id2label=labels)
    edit_json(
        step / "config.json", notes={"data_dir": "alice/data", "api_key": "alice's", "url": "https://alice:pw@host/x"}
    )
    edit_json(step / "generation_config.json", log=[f"{home}/log", "s3://alice-runs/llama"])
    tokenizer = {"name_or_path": "alice/local", "vocab_file": f"{home}/vocab", "token": secret, "eos_token": "/a/b"}
    (step / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    (step / "tokenizer.model").write_bytes(b"\x12\x40" + os.fsencode(step.parent / "corpus.txt"))
    (step / "README.md").write_text(
        f"---\nbase_model: {home}/base\nlicense: mit\ntags:\n- base_model:adapter:{home}/base\n- sft\n---\n"
        f"Tuned from [{home}/base](https://huggingface.co/{home}/base) with {WRITER}. POST to /v1/chat/completions.",
        "utf-8-sig",
        newline="\r\n",
    )
    result = zero2hf.convert(step, tmp_path / "alice/out", **PUSH)
    files = hub["org/model"].files()
    for name, content in [*files.items(), *(each for each in hub.received if each[0] != "info")]:
        assert not any(word.encode() in content for word in ("alice", str(tmp_path), secret, WRITER)), name

    config = json.loads(files["config.json"])
    assert (config["mm_vision_tower"], config["id2label"]) == ("org/clip", labels) and "_name_or_path" not in config
    assert json.loads(files["tokenizer_config.json"]) == {"eos_token": "/a/b"}
    assert len(files["tokenizer.model"]) == (step / "tokenizer.model").stat().st_size
    assert card_of(hub["org/model"]).data.to_dict() == {"license": "mit", "tags": ["sft"]}
    assert b"/v1/chat/completions" in files["README.md"] and any("data_dir" in each for each in result.warnings)
    assert zero2hf.verify(hub["org/model"].download(tmp_path / "download")).ok
    assert home in (result.model_dir / "config.json").read_text(), "the export itself is not edited"


@pytest.mark.parametrize("line", ["TOKEN = 'hf_{secret}'", "DATA = '{run}/data'"])
def test_code_with_a_secret_is_refused(hub, trainer_run, out, line):
    step = trainer_run() / "checkpoint-4"
    edit_json(step / "config.json", auto_map={"AutoProcessor": "own.Processor"})
    (step / "own.py").write_text(line.format(secret="s" * 34, run=step.parent))
    with pytest.raises(zero2hf.OutputError, match=r"own\.py holds"):
        zero2hf.convert(step, out, **PUSH)
    assert not hub["org/model"].files() and not hub.objects


def test_an_adapter_names_a_base_that_others_can_load(hub, trainer_run, tmp_path):
    step, repository = trainer_run("lora") / "checkpoint-4", hub.create("org/model")
    base = json.loads((step / "adapter_config.json").read_text())["base_model_name_or_path"]
    zero2hf.convert(base, tmp_path / "base", push_to_hub="org/base")

    def push(**options):
        result = zero2hf.convert(step, tmp_path / "out", force=True, **PUSH, **options)
        assert not any(b"alice" in content for content in repository.files().values())
        (config,) = (json.loads(data) for name, data in repository.files().items() if "adapter_config" in name)
        return result, config["base_model_name_or_path"]

    result, named = push()
    assert named is None and "--base-id" in result.warnings[-1]
    assert push(base_id="org/base")[1] == "org/base"
    card = card_of(repository)
    assert (card.data.library_name, card.data.base_model, card.data["base_model_relation"]) == (
        "peft",
        "org/base",
        "adapter",
    )
    tokens = torch.arange(8)[None]
    assert torch.equal(model_by_its_card(card)(tokens).logits, trained(step, base)(tokens).logits)

    assert push(base=base)[1] == "org/model" and "adapter_model.safetensors" not in repository.files()
    assert torch.equal(model_by_its_card(card_of(repository))(tokens).logits, trained(step, base)(tokens).logits)

    for name in ("org/base", f"/home/alice/.cache/huggingface/hub/models--org--base/snapshots/{'a' * 40}"):
        edit_json(step / "adapter_config.json", base_model_name_or_path=name)
        assert push()[1] == card_of(repository).data.base_model == "org/base"
    assert "config.json" not in repository.files()


def trained(step, base):
    return peft.PeftModel.from_pretrained(transformers.LlamaForCausalLM.from_pretrained(base), step)


def test_a_card_that_someone_wrote_on_the_hub_stays(hub, trainer_run, tmp_path):
    folder, repository = trainer_run(), hub.create("org/model")
    repository.commit({"README.md": b"---\nlicense: mit\n---\n"})
    for step in (2, 4):
        zero2hf.convert(folder / f"checkpoint-{step}", tmp_path / str(step), **PUSH)
        assert card_of(repository).data.license == "mit" and f"| step | {step} |" in card_of(repository).text
    repository.commit({"README.md": (edited := repository.files()["README.md"].replace(b"# model", b"# Mine"))})
    assert "stays" in zero2hf.convert(folder / "checkpoint-6", tmp_path / "6", **PUSH).notes[-1]
    assert repository.files()["README.md"] == edited


def test_a_card_in_the_export_follows_its_weights_until_it_is_edited(trainer_run, out, monkeypatch):
    folder, path = trainer_run(), out / "README.md"
    zero2hf.convert(folder / "checkpoint-2", out, dtype="fp32", model_card=True)
    zero2hf.average(folder, out, last=2, force=True)
    assert "| mean of steps | 8, 10 |" in path.read_text() and "alice" not in path.read_text()
    monkeypatch.chdir(out)
    assert_same(model_by_its_card(ModelCard.load(path)).state_dict(), tensors_in(out))
    path.write_text(edited := path.read_text() + "Mine.")
    zero2hf.convert(folder / "checkpoint-4", out, dtype="fp32", model_card=True, force=True)
    assert path.read_text() == edited and zero2hf.verify(out).ok


def test_a_sweep_gives_each_branch_its_newest_sound_step(hub, run, trainer_run):
    folder = with_logs(run, trainer_run("nan")).folder
    for revision, pushed in [("step-{step}", {"step-2": 2, "step-4": 4}), ("main", {"main": 4})]:
        result = zero2hf.sweep(folder, revision=revision, **PUSH, **RAW)
        assert not result.ok and [step.step for step in result.steps if step.status == "diverged"] == [10, 8, 6]
        for branch, step in pushed.items():
            assert hub["org/model"].titles(branch) == [f"Upload step {step} with zero2hf"]
            run.assert_exported(step, hub["org/model"].download(folder.parent / branch, branch))
    assert len(hub["org/model"].branches) == 3


def test_the_models_of_several_runs_do_not_replace_each_other(hub, run):
    root = run.folder
    for version in ("v0", "v1"):
        run.folder = root / version
        run.save(1)
    with pytest.raises(zero2hf.UsageError, match="several models"):
        zero2hf.sweep(root, revision="{step}", **PUSH, **RAW)
    assert zero2hf.sweep(root, revision="{name}", **PUSH, **RAW).ok
    assert sorted(hub["org/model"].branches) == ["main", "v0/checkpoint-1", "v1/checkpoint-1"]


def test_the_best_stays_on_the_hub_when_its_trainer_deletes_it(hub, trainer_run):
    folder = trainer_run()
    best = best_step(folder)
    hub.refuse("commit", 400)
    assert statuses(zero2hf.sweep(folder, best="eval_loss", **PUSH)) == [(best, "failed")]
    hub.before.clear()
    weights = tensors_in(folder / f"checkpoint-{best}")
    shutil.rmtree(folder / f"checkpoint-{best}")
    for status in ("pushed", "already pushed"):
        (step,) = zero2hf.sweep(folder, best="eval_loss", **PUSH).steps
        assert (step.step, step.push.status) == (best, status)
    assert_same(model_by_its_card(card_of(hub["org/model"])).state_dict(), weights)
    flip_bit(step.output_dir / "model.safetensors", 5000)
    assert not zero2hf.sweep(folder, best="eval_loss", **PUSH).ok and len(hub["org/model"].titles()) == 1


def test_a_step_whose_push_fails_loses_nothing(hub, run):
    def refuse_the_oldest():
        if b"step 1 " in hub.received[-1][1]:
            raise Refusal(400, "refused")

    hub.before["commit"] = refuse_the_oldest
    options = {"revision": "{step}", "keep": 1, "delete_checkpoints": True, **PUSH, **RAW}
    assert not zero2hf.sweep(run.save(1, 2, 3, 4).folder, **options).ok
    assert (numbers_in(run.folder), numbers_in(run.folder / "hf")) == ([1, 3, 4], [1, 4])
    hub.before.clear()
    assert zero2hf.sweep(run.folder, **options).ok
    assert (numbers_in(run.folder), numbers_in(run.folder / "hf")) == ([3, 4], [4])
    for step in (1, 2, 3, 4):
        run.assert_exported(step, hub["org/model"].download(run.folder.parent / str(step), str(step)))


def test_a_hook_pushes_each_step_in_turn(hub, run):
    for step in (1, 2):
        convert_in_background(run.save(step).step(step), **PUSH, **RAW)
    assert wait_for_conversions().ok
    assert hub["org/model"].titles() == [f"Upload step {step} with zero2hf" for step in (1, 2)]
    run.assert_exported(2, hub["org/model"].download(run.folder.parent / "download"))


@pytest.mark.parametrize("libraries", ["", OLD_LIBRARIES], ids=["huggingface_hub 2", "huggingface_hub 0"])
def test_from_a_bucket_to_the_hub(hub, bucket, run, trainer_run, tmp_path, libraries):
    if libraries and not libraries.exists():
        pytest.skip("bin/setup installs the older libraries")
    url, best = bucket.upload(with_logs(run, trainer_run()).folder, "llama"), best_step(run.folder)
    hub.create("org/model").commit({"pytorch_model.bin": b"old", ".gitignore": b"*.safetensors"})
    command = [sys.executable, "-m", "zero2hf", "sweep", url, "--best", "eval_loss", "--push-to-hub", "org/model"]
    environment = os.environ | {"PYTHONPATH": f"{REPOSITORY}:{libraries}"}
    done = subprocess.run([*command, *RAW_FLAGS], env=environment, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and "pushed to org/model@main" in done.stdout, done.stderr
    assert hub["org/model"].titles()[1:] == [f"Upload step {best} with zero2hf"]
    run.assert_exported(best, hub["org/model"].download(tmp_path / "download"))
    assert not any(bucket.name.encode() in content for content in hub["org/model"].files().values())
