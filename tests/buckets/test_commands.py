"""Every command gives from and to a bucket what it gives on a disk."""

import json
import os
import re
import shutil
from pathlib import Path

import fsspec
import peft
import pytest
import torch
import transformers

import zero2hf
from benchmarks.minio import Relay
from benchmarks.zero_files import ZeroFiles
from tests.nodes import ON_THIS_NODE, on_each, scatter
from tests.support import assert_same, edit_json, flip_bit, master_span, run_cli, tensors_in
from tests.training_runs import RAW, statuses
from zero2hf.filesystems import uploads
from zero2hf.hooks import convert_in_background, wait_for_conversions


def write_large_run(folder, ranks):
    masters = {f"layers.{number}.weight": torch.randn(300, 401) for number in range(64)}
    files = ZeroFiles(folder / "global_step10", 3, ranks, {name: each.shape for name, each in masters.items()})
    files.create()
    for rank in range(ranks):
        files.save_optimizer(rank, files.partition(masters.values(), rank))
    files.save_models(torch.empty(0))
    return masters


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def but_manifests(files):
    return {name: data for name, data in files.items() if not name.endswith("zero2hf.json")}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("trainer-z3", {"max_shard_size": "4kB"}),
        ("trainer-z2", {"format": "bin", "max_shard_size": "4kB"}),
        ("trainer-z2-lora", {}),
        ("trainer-z3-lora", {"merge_lora": True}),
        ("m4-z3", {}),
        ("z3-frozen", RAW),
        ("z2-non-zip", RAW),
    ],
)
def test_a_conversion_gives_the_same_bits(case, bucket, out, name, options):
    saved = case(name)
    url, root = bucket.upload(saved.root, "in"), str(saved.root)
    options = options | (saved.options_with_base if "merge_lora" in options else saved.options)
    zero2hf.convert(saved.checkpoint, out, **options)
    shutil.rmtree(saved.root)

    options |= {key: str(value).replace(root, url) for key, value in options.items() if isinstance(value, Path)}
    result = zero2hf.convert(f"{url}/checkpoint", bucket.url("out"), **options)
    assert str(result.model_dir or result.adapter_dir) == bucket.url("out")
    assert but_manifests(bucket.files("out")) == but_manifests(files_in(out))
    assert bucket.unfinished_uploads() == []
    assert zero2hf.convert(f"{url}/checkpoint", bucket.url("out"), **options).status == "already converted"
    assert zero2hf.verify(bucket.url("out")).ok


def test_a_zero3_checkpoint_is_fetched_in_few_requests_without_its_moments(tmp_path, bucket, out, monkeypatch):
    masters = write_large_run(tmp_path / "run", ranks=4)
    url = bucket.upload(tmp_path / "run", "in")
    monkeypatch.setattr("zero2hf.tensors.lazy.BLOCK_ELEMENTS", 2**14)
    monkeypatch.setattr(uploads, "PART_BYTES", 5 * 2**20)  # the least that S3 takes
    scratch, real = [], uploads.write_at
    monkeypatch.setattr(uploads, "write_at", lambda fd, at, data: (scratch.append(at + len(data)), real(fd, at, data)))

    zero2hf.convert(url, bucket.url("out"), format="bin", max_shard_size="11MB", **RAW)
    requests = bucket.relay.requests
    assert_same(tensors_in(bucket.download("out", out)), masters)
    assert bucket.relay.fetched < 0.4 * sum(path.stat().st_size for path in (tmp_path / "run").rglob("*.pt"))
    assert sum(request.startswith("GET") and "optim_states" in request for request in requests) < 4 * len(masters) / 2
    assert sum("partNumber=2" in request for request in requests) >= 3
    assert max(scratch) < 2 * 11e6 < sum(tensor.nbytes for tensor in masters.values())


def test_a_flipped_bit_is_refused(case, bucket):
    saved = case("z3-bf16-w2")
    flip_bit(saved.optimizer(1), master_span(saved.optimizer(1))[0] + 9)
    url = bucket.upload(saved.checkpoint, "in")
    with pytest.raises(zero2hf.CheckpointError, match=f"^{url}/.*rank_1_.* does not match its CRC-32"):
        zero2hf.convert(url, bucket.url("out"), **RAW)
    assert (bucket.files("out"), bucket.unfinished_uploads()) == ({}, [])
    assert not zero2hf.verify(url).ok


def test_a_flipped_bit_in_an_export_is_found_and_mended(run, bucket, out):
    step, url = run.save(1).step(1), bucket.url("out")
    zero2hf.convert(step, url, **RAW)
    weights = bytearray(bucket.read("out/model.safetensors"))
    weights[-1] ^= 1
    bucket.s3.pipe_file(f"{url}/model.safetensors", bytes(weights))
    assert not zero2hf.verify(url).ok
    assert not zero2hf.verify(step, url).ok
    zero2hf.convert(step, url, force=True, **RAW)
    run.assert_exported(1, bucket.download("out", out))


def test_a_bit_that_flips_on_its_way_to_the_store_is_not_published(run, bucket):
    bucket.relay.on_request = lambda request: "model.safetensors?" in request and request[:3] == "PUT" and Relay.FLIP
    with pytest.raises(zero2hf.BucketError, match=r"model\.safetensors cannot be used"):
        zero2hf.convert(run.save(1).step(1), bucket.url("out"), **RAW)
    assert bucket.files("out") == {}


@pytest.mark.parametrize("moment", ["GET .*rank_1_.*optim", "POST .*uploads"], ids=["metadata", "weights"])
def test_an_object_that_changes_while_it_is_read_is_refused(case, bucket, moment):
    saved = case("z2-non-zip")  # it has no CRCs that would tell
    url, path = bucket.upload(saved.checkpoint, "in"), saved.optimizer(1)
    flip_bit(path, master_span(path)[0])

    def overwrite(request):
        if re.match(moment, request):
            bucket.s3.pipe_file(f"{url}/{path.relative_to(saved.checkpoint)}", path.read_bytes())

    bucket.relay.on_request = overwrite
    with pytest.raises(zero2hf.CheckpointError, match=r"rank_1_.* changed while it was being read"):
        zero2hf.convert(url, bucket.url("out"), **RAW)
    assert bucket.files("out") == {}


def test_inspect_and_verify_name_urls(run, bucket, capsys):
    url = bucket.upload(run.save(1, 2).folder, "my run/lr=1e-4+x")
    status, printed, _ = run_cli(capsys, "inspect", f"{url}/")
    assert status == 0 and "checkpoint-2" in printed and os.getcwd() not in printed
    assert json.loads(run_cli(capsys, "inspect", url, "--json")[1])["path"] == url
    result = zero2hf.convert(Path(url), **RAW)
    assert str(result.model_dir) == f"{url}/hf/checkpoint-2"
    assert zero2hf.verify(f"{url}/checkpoint-2", result.model_dir).ok
    assert not zero2hf.verify(f"{url}/checkpoint-1", result.model_dir).ok


def test_the_loading_line_loads(case, bucket, tmp_path, monkeypatch):
    saved = case("trainer-z1-lora-tied")
    result = zero2hf.convert(saved.checkpoint, bucket.url("runs/out"), **saved.options_with_base)
    monkeypatch.chdir(tmp_path)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    exec(result.load_with, names := {"fsspec": fsspec, "peft": peft, "transformers": transformers})
    assert isinstance(names["model"], peft.PeftModel)


def test_an_adapter_may_go_to_a_disk_and_its_model_to_a_bucket(case, bucket, out, tmp_path):
    saved = case("m4-z3-lora")
    zero2hf.convert(saved.checkpoint, bucket.url("out"), adapter_dir=out, dtype="fp32", **saved.options_with_base)
    assert_same(tensors_in(out), saved.expected("adapter"))
    assert_same(tensors_in(bucket.download("out", tmp_path / "model")), saved.expected("model"))


def test_no_local_path_gets_into_the_manifest(run, bucket, out):
    zero2hf.convert(run.save(1).step(1), bucket.url("out"), **RAW)
    assert run.folder.parent.name.encode() not in bucket.read("out/zero2hf.json")
    zero2hf.convert(url := bucket.upload(run.step(1), "in"), out, **RAW)
    assert json.loads((out / "zero2hf.json").read_text())["source"]["path"] == f"{url}/global_step1"


def test_a_sweep_converts_each_step_once(run, bucket, tmp_path):
    url, log = bucket.upload(run.save(1, 2).folder, "run"), tmp_path / "log"
    then = ["sh", "-c", f'echo "$0" >> {log}', "{output}"]
    assert statuses(zero2hf.sweep(url, then=then, **RAW)) == [(2, "converted"), (1, "converted")]
    bucket.upload(run.save(3).step(3), "run/checkpoint-3")
    again = zero2hf.sweep(url, then=then, **RAW)
    assert statuses(again) == [(3, "converted"), (2, "already converted"), (1, "already converted")]
    assert log.read_text().split() == [f"{url}/hf/checkpoint-{number}" for number in (1, 2, 3)]
    run.assert_exported(3, bucket.download("run/hf/checkpoint-3", tmp_path / "3"))


def test_a_watch_sees_a_step_arrive(run, bucket):
    url, seen = bucket.upload(run.save(1).folder, "run"), []

    def on_step(step):
        seen.append(str(step.output_dir))
        if step.step == 2:
            raise KeyboardInterrupt
        bucket.upload(run.save(2).step(2), "run/checkpoint-2")

    zero2hf.sweep(url, bucket.url("step-{step}"), watch=True, interval=0.01, on_step=on_step, **RAW)
    assert seen == [bucket.url("step-1"), bucket.url("step-2")]


def test_a_hook_writes_to_a_bucket(run, bucket, out):
    convert_in_background(run.save(1).step(1), bucket.url("hook/{step}"), **RAW)
    assert [str(step.output_dir) for step in wait_for_conversions().steps] == [bucket.url("hook/1")]
    run.assert_exported(1, bucket.download("hook/1", out))


@pytest.mark.parametrize(
    ("command", "options"),
    [
        (zero2hf.strip, {}),
        (zero2hf.reshard, {"format": "torch_dist", "tp": 2}),
        (zero2hf.reshard, {"format": "vllm", "tp": 2}),
        (zero2hf.reshard, {"world_size": 3}),
    ],
    ids=["strip", "megatron", "vllm", "zero"],
)
def test_other_outputs_have_the_same_bits(case, bucket, out, command, options):
    saved = case("trainer-z3")
    command(saved.checkpoint, out, **options)
    command(bucket.upload(saved.checkpoint, "checkpoint"), bucket.url("out"), **options)
    assert bucket.files("out") == files_in(out)
    assert command(bucket.url("checkpoint"), bucket.url("out"), **options).status.startswith("already")


def test_a_models_own_code_is_imported_from_a_bucket(case, bucket, out, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    step = case("trainer-z3").checkpoint
    (step / "modeling_own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass")
    edit_json(step / "config.json", architectures=["Own"], auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    assert zero2hf.convert(bucket.upload(step, "in"), out, trust_remote_code=True).model_class == "Own"


@pytest.mark.parametrize("source_is_in_bucket", [False, True])
def test_processes_on_several_nodes_use_a_bucket(case, bucket, tmp_path, out, source_is_in_bucket):
    saved = case("z3-bf16-w2")
    source = bucket.upload(saved.checkpoint, "in") if source_is_in_bucket else ON_THIS_NODE
    output = out if source_is_in_bucket else bucket.url("out")
    nodes = scatter(saved.checkpoint, tmp_path, 2)
    results = on_each(nodes, lambda rank: zero2hf.convert(source, output, distributed=True, **RAW))
    assert [getattr(result, "status", result) for result in results] == ["converted"] * 2
    assert_same(tensors_in(bucket.download("out", out)), saved.truth)
