"""A wrong URL, bucket, key or permission gives one line, with no secret in it."""

import json
import pickle
import sys
import traceback
from pathlib import Path

import pytest

import zero2hf
from benchmarks import minio
from tests.support import run_cli
from tests.training_runs import RAW, RAW_FLAGS
from zero2hf.filesystems.buckets import file_system
from zero2hf.filesystems.buckets.store import Store
from zero2hf.filesystems.files import absolute, list_folder
from zero2hf.hooks import convert_in_background, wait_for_conversions


def error_of(capsys, *arguments):
    status, _, error = run_cli(capsys, *arguments)
    assert status in (1, 2) and error.count("\n") == 1 and minio.SECRET not in error and minio.KEY not in error
    return error


@pytest.mark.parametrize(
    "given", ["s3://b/run/step", "s3://b/run/step/", "s3://b//run/./x/../step", Path("s3://b/run/step")]
)
def test_a_url_is_a_path_whose_root_is_its_bucket(given):
    path = absolute(given)
    assert [str(each) for each in (path, *path.parents)] == ["s3://b/run/step", "s3://b/run", "s3://b"]
    assert str(path.parent.parent.parent / "x") == "s3://b/x"
    assert Path("/local") / path == path == pickle.loads(pickle.dumps(path)) == absolute(path)
    assert Path("/local") / path.relative_to(path.parents[1]) == Path("/local/run/step")
    assert path.is_relative_to(path.parent) and not path.is_relative_to("/") and path / "/local" == Path("/local")


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("s3://key:hunter2@bucket/run", "holds a login"),
        ("s3://key:hun/ter2@bucket/run", "holds a login"),
        ("az://container/run?sig=hunter2", "holds a login"),
        ("https://user:hunter2@host/run", "Give a local path, or s3://"),
        ("s3a://key:hunter2@bucket/run", "Write s3://BUCKET/KEY"),
        ("gs://", "names no bucket"),
    ],
)
def test_a_url_that_is_refused_is_not_repeated(run, capsys, caplog, url, advice):
    step = run.save(1).step(1)
    for words in ([url], [step, url], [step, "--base", url], ["inspect", url], ["sweep", run.folder, "--output", url]):
        assert advice in (error := error_of(capsys, *words)) and "ter2" not in error
    convert_in_background(url)
    assert "ter2" not in repr(wait_for_conversions()) + caplog.text


@pytest.mark.parametrize(("scheme", "modules"), [("s3", "s3fs.core"), ("gs", "gcsfs"), ("az", "azure.core")])
def test_a_missing_driver_names_its_extra(bucket, capsys, monkeypatch, scheme, modules):
    monkeypatch.setitem(sys.modules, modules, None)
    monkeypatch.delitem(sys.modules, "zero2hf.filesystems.buckets.s3", raising=False)
    monkeypatch.setattr(file_system, "_stores", {})
    assert f"pip install 'zero2hf[{scheme}]'" in error_of(capsys, "inspect", f"{scheme}://bucket/run")


def test_a_wrong_bucket_or_key_is_named(run, bucket, capsys):
    step = run.save(1).step(1)
    for words in (["s3://no-such-bucket/run/step"], ["s3://no-such-bucket"], [step, "s3://no-such-bucket/out"]):
        assert "there is no such bucket" in error_of(capsys, *words, *RAW_FLAGS)
    for command in ("convert", "inspect", "verify", "sweep"):
        assert f"{bucket.url('run/x')} cannot be read: the store has no such" in error_of(
            capsys, command, bucket.url("run/x")
        )


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("AWS_ACCESS_KEY_ID", "hunter2", "does not accept the credentials"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "does not accept the credentials"),
        ("AWS_SESSION_TOKEN", "hunter2", "does not accept the credentials"),
        ("AWS_SECRET_ACCESS_KEY", "", "finds no credentials"),
        ("AWS_ACCESS_KEY_ID", "hunter2\r", "Check the driver's settings"),  # from a file with CRLF
    ],
)
def test_wrong_credentials_are_not_repeated(bucket, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with pytest.raises(zero2hf.BucketError, match=cause) as caught:
        zero2hf.inspect(bucket.url("run"))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_policy_that_opens_one_prefix_for_reading_is_enough(run, bucket, out, capsys, monkeypatch):
    url, arn = bucket.upload(run.save(1).folder, "teams/ours/run"), f"arn:aws:s3:::{bucket.name}"
    within = {"Condition": {"StringLike": {"s3:prefix": ["teams/ours/run/*"]}}}
    rules = [
        {"Action": ["s3:ListBucket"], "Resource": [arn], **within},
        {"Action": ["s3:GetObject"], "Resource": [f"{arn}/teams/ours/run/*"]},
    ]
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow", "Principal": "*", **each} for each in rules]}
    bucket.s3.call_s3("put_bucket_policy", Bucket=bucket.name, Policy=json.dumps(policy))
    monkeypatch.setattr("fsspec.config.conf", {"s3": {"anon": True}})

    assert zero2hf.sweep(url, out / "{step}", **RAW).ok
    run.assert_exported(1, out / "1")
    assert "denies access" in error_of(capsys, f"{url}/checkpoint-1", *RAW_FLAGS)
    assert "does not let these credentials list it" in error_of(capsys, "inspect", bucket.url("teams/theirs"))


def test_what_a_bucket_holds_is_not_replaced_unasked(run, bucket):
    zero2hf.convert(run.save(1, 2).step(1), bucket.url("out"), **RAW)
    before = bucket.files("out")
    with pytest.raises(zero2hf.OutputError, match="would be lost"):
        zero2hf.convert(run.step(2), bucket.url("out"), **RAW)
    with pytest.raises(zero2hf.OutputError, match="is an input"):
        zero2hf.convert(bucket.url("out"), bucket.url("out"), raw=True, dtype="bf16", force=True)
    with pytest.raises(zero2hf.OutputError, match="is not a folder"):
        zero2hf.convert(run.step(2), bucket.url("out/zero2hf.json"), **RAW)
    bucket.relay.reset()
    zero2hf.convert(run.step(2), bucket.url("out"), force=True, dry_run=True, **RAW)
    assert bucket.files("out") == before and {request[:3] for request in bucket.relay.requests} == {"GET"}


def test_a_bucket_is_not_stripped_in_place(run, bucket, capsys):
    url = bucket.upload(run.save(1).folder, "run")
    for words in (["strip", url, "--in-place", "--force"], ["sweep", url, "--strip"]):
        assert "cannot be stripped in place" in error_of(capsys, *words, "--quiet")


def test_a_listing_has_all_its_pages_and_no_folder_markers(bucket):
    names = [f"rank{number:04}" for number in range(1001)]
    bucket.s3.pipe({bucket.url(f"tag/{name}"): b"" for name in (*names, "sub/file")})
    bucket.s3.call_s3("put_object", Bucket=bucket.name, Key="tag/")
    assert list_folder(absolute(bucket.url("tag"))) == [*names, "sub"]


def test_the_listing_that_other_stores_use_agrees(run, bucket):
    """GCS and Azure go through fsspec's common calls."""
    step = absolute(bucket.upload(run.save(1).step(1), "step"))
    store = file_system.store_of(step)
    assert Store.listing(store, step) == store.listing(step) != {}
    assert Store.listing(store, step / "latest") == Store.listing(store, step / "none") == {}
