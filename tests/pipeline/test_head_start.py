"""Writing may begin before transformers has confirmed the names. It must never change the outcome."""

import math
import shutil
import sys
import threading
import time

import pytest
import torch

import zero2hf
from tests.support import assert_same, cast, edit_json, edit_torch_file, flip_bit, master_span, snapshot, tensors_in
from zero2hf.containers.layout import FileLayout, Placement
from zero2hf.engine.writer import FileWriter
from zero2hf.filesystems.files import whole_file
from zero2hf.models.peft.lora_math import add_update
from zero2hf.pipeline import head_start
from zero2hf.tensors import BFLOAT16, BLOCK_ELEMENTS, FLOAT32, Constant, Stored


@pytest.fixture
def claimed(monkeypatch):
    """Makes tiny checkpoints get a head start, and lists how many files each one could use."""
    counts, claim = [], head_start.HeadStart.claim

    def counting(*arguments):
        files = claim(*arguments)
        counts.append(len(files))
        return files

    monkeypatch.setattr(head_start, "WORTH_IT_BYTES", 0)
    monkeypatch.setattr(head_start, "import_is_pending", lambda: True)
    monkeypatch.setattr(head_start.HeadStart, "claim", counting)
    before = sys.getswitchinterval()
    yield counts
    assert sys.getswitchinterval() == pytest.approx(before, abs=2e-6)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("zero2hf-head-start")]


@pytest.mark.parametrize(
    ("name", "limit", "files"),
    [("trainer-z3", "5GB", 1), ("m4-z3", "6KB", 2), ("trainer-z2-llava", "5GB", 0), ("value-head-z3-tied", "5GB", 0)],
)
def test_a_right_guess_is_used_and_a_wrong_one_is_not(case, out, claimed, name, limit, files):
    case = case(name)
    zero2hf.convert(case.checkpoint, out, max_shard_size=limit, **case.options)
    assert claimed == [files]
    assert_same(tensors_in(out), cast(case.expected("model"), torch.bfloat16))
    assert zero2hf.verify(out).ok and not list(out.glob(".*"))


def test_a_merge_gets_a_head_start_and_the_same_bytes(case, tmp_path, claimed, monkeypatch):
    checkpoint = case("m4-z3-lora").checkpoint
    early = zero2hf.convert(checkpoint, tmp_path / "early", merge_lora=True)
    monkeypatch.setattr(head_start, "import_is_pending", lambda: False)
    late = zero2hf.convert(checkpoint, tmp_path / "late", merge_lora=True)
    assert claimed == [1] and (early.notes, early.warnings) == (late.notes, late.warnings)
    assert len({(tmp_path / folder / "model.safetensors").read_bytes() for folder in ("early", "late")}) == 1


def test_a_merge_with_another_scale_factor_or_orientation_is_not_the_same(tmp_path):
    (tmp_path / "file").write_bytes(bytes(128))

    def merged(scale=2.0, transposed=False, offset=16):
        weight, a, b = (Stored(whole_file(tmp_path / "file"), FLOAT32, (4, 4), at) for at in (0, 8, offset))
        return FileLayout(64, (), [Placement("x", add_update(weight, a, b, scale, transposed), 0)])

    assert head_start._same(merged(), merged())
    assert not any(head_start._same(merged(), other) for other in (merged(1.0), merged(2.0, True), merged(offset=0)))


def test_damage_is_still_caught(case, out, claimed):
    case = case("trainer-z3")
    flip_bit(case.optimizer(0), master_span(case.optimizer(0))[0])
    with pytest.raises(zero2hf.CheckpointError, match="CRC"):
        zero2hf.convert(case.checkpoint, out)
    assert claimed == [0] and not out.exists()


def test_a_disk_that_fills_meanwhile_is_reported_for_the_whole_export(case, out, claimed, monkeypatch):
    case, usage = case("trainer-z3"), shutil.disk_usage(out.parent)
    free = iter([usage.free])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=next(free, 0)))
    with pytest.raises(zero2hf.OutputError, match="only 0 B is free") as early:
        zero2hf.convert(case.checkpoint, out)
    with pytest.raises(zero2hf.OutputError) as from_the_start:
        zero2hf.convert(case.checkpoint, out)
    assert str(early.value) == str(from_the_start.value) and not out.exists()


def test_a_refused_config_leaves_nothing(case, claimed):
    case = case("m4-z3")
    edit_json(case.file("config.json"), num_hidden_layers=1)
    before = snapshot(case.root)
    with pytest.raises(zero2hf.ModelError):
        zero2hf.convert(case.checkpoint)
    assert snapshot(case.root) == before


def test_nan_is_still_named(case, out, claimed):
    case = case("trainer-z3")
    edit_torch_file(
        case.optimizer(0), lambda root: root["optimizer_state_dict"]["fp32_flat_groups"][0].data.fill_(math.nan)
    )
    with pytest.raises(zero2hf.CheckpointError, match="holds NaN"):
        zero2hf.convert(case.checkpoint, out)
    assert claimed == [0] and not out.exists()


def test_a_wrong_guess_is_abandoned_and_not_waited_for(tmp_path, monkeypatch):
    large, blocks = Constant(BFLOAT16, (2**36,)), []
    monkeypatch.setattr(FileWriter, "_write", lambda *_: (blocks.append(1), time.sleep(0.001)))
    early = head_start.HeadStart(tmp_path, {"file": FileLayout(large.nbytes, (), [Placement("x", large, 0)])}, 1)
    while not blocks:
        time.sleep(0.001)
    assert early.claim({}, print) == {}
    assert len(blocks) < large.numel // BLOCK_ELEMENTS and not list(tmp_path.iterdir())
