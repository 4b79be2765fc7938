"""Every command gives from and to a bucket what it gives on a disk."""

import shutil
from pathlib import Path

import pytest

import zero2hf
from tests.training_runs import RAW


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def but_manifests(files):
    return {name: data for name, data in files.items() if not name.endswith("zero2hf.json")}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("trainer-z3", {"max_shard_size": "20kB"}),
        ("trainer-z2", {"format": "bin", "max_shard_size": "20kB"}),
        ("trainer-z2-lora-two-adapters", {}),
        ("trainer-z3-lora", {"merge_lora": True}),
        ("m4-z3", {}),
        ("z3-frozen", RAW),
        ("z2-non-zip", RAW),
        ("z3-universal", RAW),
    ],
)
def test_a_conversion_gives_the_same_bits(case, bucket, out, name, options):
    saved = case(name)
    url, root = bucket.upload(saved.root, "in"), str(saved.root)
    options = options | (saved.options_with_base if "merge_lora" in options else saved.options)
    zero2hf.convert(saved.checkpoint, out, **options)
    shutil.rmtree(saved.root)

    options = {
        key: str(value).replace(root, url) if isinstance(value, Path) else value for key, value in options.items()
    }
    result = zero2hf.convert(f"{url}/checkpoint", bucket.url("out"), **options)
    assert str(result.model_dir or result.adapter_dir) == bucket.url("out")
    assert but_manifests(bucket.files("out")) == but_manifests(files_in(out))
    assert bucket.unfinished_uploads() == []
    assert zero2hf.convert(f"{url}/checkpoint", bucket.url("out"), **options).status == "already converted"
    assert zero2hf.verify(bucket.url("out")).ok
