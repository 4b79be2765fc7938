"""The shortcuts that thousands of ranks need: they give the right values, do little work, and still catch damage."""

import hashlib
import os
import pickle
import random
import shutil
import zipfile
import zlib
from collections import OrderedDict
from itertools import combinations

import pytest
import torch

import zero2hf
from benchmarks.inputs import Llama
from benchmarks.many_ranks import require_truth, write_step
from benchmarks.zero_files import ZeroFiles, placeholders
from tests.support import assert_same, count_in_flight, flip_bit, member_span
from zero2hf import CheckpointError
from zero2hf.containers import read_ahead, torch_file, zip_reader
from zero2hf.containers.bundle import Bundle, bundle_of, edges_of, read_storage
from zero2hf.containers.pickles import unpickler
from zero2hf.containers.pickles.cache import PrefixCache, ZipRecord
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core.checkpoint import fingerprint
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.filesystems.files import whole_file
from zero2hf.options import Options
from zero2hf.pipeline.load import open_checkpoint_at
from zero2hf.tensors import FLOAT32, Striped, join, narrow, origin_of, permute, reshape, stack

RANKS = 12
FRAGMENT = "data/300"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    step = tmp_path_factory.mktemp("many") / "checkpoint-10"
    return step, write_step(step, Llama(hidden=64, layers=14, vocabulary=99), 3, RANKS, frozen=True)


@pytest.fixture
def step(written, tmp_path):
    """LoRA with its frozen base. Every rank's pickle differs, and its zip has too many members to list at once."""
    return shutil.copytree(written[0], tmp_path / "checkpoint-10")


def model_file(step, rank):
    return step / "global_step10" / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt"


def tensors_of(path):
    return open_checkpoint_at(path, Options.parse("convert", {"quiet": True})).checkpoint.tensors


def calls_of(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (calls.append(arguments), real(*arguments))[1])
    return calls


def test_a_frozen_base_converts_with_one_parse_and_a_few_reads_of_each_file(step, written, out, monkeypatch):
    prefixes = calls_of(monkeypatch, unpickler.ParsedPrefix, "__init__")
    whole_pickles, reads = calls_of(monkeypatch, unpickler, "loads"), calls_of(monkeypatch, read_ahead, "read_at")
    data_reads = calls_of(monkeypatch, os, "preadv")
    zero2hf.convert(step, out)
    require_truth(out, written[1])
    assert len(prefixes) == 1 and len(whole_pickles) == 8  # the optimizer files of 8 GPUs
    assert len(reads) < 16 * RANKS and 0 < len(data_reads) < 16 * RANKS
    assert zero2hf.verify(step, out).ok


def test_the_fingerprint_is_that_of_the_single_storages(step, monkeypatch):
    bundled = tensors_of(step)
    monkeypatch.setattr(torch_file, "MANY_MEMBERS", 10**6)
    single = tensors_of(step)
    assert any(isinstance(storage, Bundle) for storage in storages_of(bundled.values()))
    assert not any(isinstance(storage, Bundle) for storage in storages_of(single.values()))

    def uses(tensors):
        chosen = [tensors[name] for name in sorted(tensors, reverse=True)]
        return [*(narrow(tensor, 0, 5, 2) for tensor in chosen[::3]), *chosen[::2]]

    witnesses = "".join(f"{storage.nbytes} {storage.crc};" for storage in storages_of(uses(single)))
    assert fingerprint(uses(bundled)) == fingerprint(uses(single)) == hashlib.sha256(witnesses.encode()).hexdigest()


@pytest.mark.parametrize("name", ["z3-frozen", "z3-lora", "z3-empty-params", "z3-non-zip", "autoep-z3-w4"])
def test_the_shortcuts_change_nothing_for_real_checkpoints(corpus_root, monkeypatch, name):
    path = corpus_root / name / "checkpoint"
    expected, stamp = dict(zero2hf.open_checkpoint(path)), fingerprint(tensors_of(path).values())
    monkeypatch.setattr(torch_file, "MANY_MEMBERS", 4)
    assert_same(dict(zero2hf.open_checkpoint(path)), expected)
    assert fingerprint(tensors_of(path).values()) == stamp


def in_directory(distance):
    return lambda path: flip_bit(path, path.read_bytes().rindex(f"{path.stem}/{FRAGMENT}".encode()) - 46 + distance)


def in_header(distance):
    return lambda path: flip_bit(path, path.read_bytes().index(f"{path.stem}/{FRAGMENT}".encode()) - 30 + distance)


def in_member(name, distance):
    return lambda path: flip_bit(path, member_span(path, name)[0] + distance % member_span(path, name)[1])


def edited(change):
    def edit(path):
        change(state := torch.load(path, "cpu", weights_only=True))
        torch.save(state, path)

    return edit


def shorten_a_fragment(state):
    name, fragment = state["frozen_param_fragments"].popitem()
    state["frozen_param_fragments"][name] = fragment[1:].clone()


DAMAGE = {
    "fragment": (in_member(FRAGMENT, 1), "CRC-32"),
    "shared part of the pickle": (in_member("data.pkl", 5000), "data.pkl .* CRC-32"),
    "own part of the pickle": (in_member("data.pkl", -9), "data.pkl .* CRC-32"),
    "entry's magic": (in_directory(0), "garbled"),
    "entry's method": (in_directory(10), "compressed"),
    "entry's CRC": (in_directory(16), "CRC-32"),
    "entry's size": (in_directory(24), "compressed"),
    "entry's offset": (in_directory(42), "garbled"),
    "entry's folder": (in_directory(46), "top folder"),
    "header's magic": (in_header(0), "garbled"),
    "header's padding": (in_header(28), "CRC-32"),
    "header's name": (in_header(33), "garbled"),
    "step": (edited(lambda state: state.update(global_steps=9)), "disagree on the step"),
    "names": (edited(lambda state: state["frozen_param_shapes"].popitem()), "disagree on the names"),
    "length": (edited(shorten_a_fragment), "does not fit"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_damage_to_a_rank_that_is_like_the_others_is_caught(step, out, monkeypatch, damage, message):
    monkeypatch.setattr("zero2hf.formats.deepspeed.read.rank_set.READS_IN_FLIGHT", 1)  # so that rank 7 is not the first
    damage(model_file(step, 7))
    with pytest.raises(CheckpointError, match=rf"rank_7_mp_rank_00_model_states\.pt.*{message}"):
        zero2hf.convert(step, out, raw=True, num_proc=1)


def test_verify_reads_what_a_conversion_has_no_need_of(step):
    flip_bit(model_file(step, 7), member_span(model_file(step, 7), "version")[0])
    in_directory(0)(model_file(step, 3))
    faults = "\n".join(zero2hf.verify(step).faults)
    assert "rank_7_mp_rank_00_model_states/version does not match" in faults
    assert "rank_3_mp_rank_00_model_states.pt is damaged" in faults


def test_inspect_counts_the_fragments_of_every_rank(step):
    archives = [zipfile.ZipFile(model_file(step, rank)) for rank in range(RANKS)]
    expected = sum(info.file_size for archive in archives for info in archive.infolist() if "/data/" in info.filename)
    assert zero2hf.inspect(step).sizes["copies"] == expected


def test_an_outline_gives_what_parsing_does(step, monkeypatch):
    files, templates = [read_torch_file(model_file(step, rank), lazily=True) for rank in (1, 2, 10, 11)], {}
    expected, parses = [file.extents() for file in files], calls_of(monkeypatch, zip_reader.Zip, "_parse")
    assert [file.extents(templates) for file in files] == expected
    assert len(parses) == 2


def test_a_file_that_changes_before_its_directory_is_read_is_refused(step):
    file = read_torch_file(model_file(step, 1), lazily=True)
    shutil.copy(model_file(step, 2), model_file(step, 1))
    with pytest.raises(CheckpointError, match="changed while"):
        dict(file.storages)


@pytest.mark.parametrize("gap", [3, 5000])
def test_any_range_of_a_bundle_is_that_of_its_members_end_to_end(tmp_path, gap):
    rng = random.Random(gap)
    members = [rng.randbytes(rng.randrange(1, 9)) for _ in range(6)]
    (tmp_path / "file").write_bytes(content := b"".join(bytes(gap) + member for member in members))
    edges, whole = edges_of(map(len, members)), b"".join(members)
    extents = {str(n): (edges[n] + gap * (n + 1), len(member), zlib.crc32(member)) for n, member in enumerate(members)}
    bundle = bundle_of(whole_file(tmp_path / "file").file, extents, list(extents), edges)
    assert (bundle.nbytes, bundle.crc) == (len(whole), zlib.crc32(whole))

    def read_into(_, offset, out):
        out[:] = content[offset : offset + len(out)]

    for start, stop in combinations(range(len(whole) + 1), 2):
        read_storage(bundle.file, bundle, start, found := memoryview(bytearray(stop - start)), read_into)
        assert found == whole[start:stop]


def test_tiny_tensors_on_many_ranks_are_read_together_however_much_is_padding(tmp_path, monkeypatch):
    values = torch.arange(2500.0)
    (tmp_path / "file").write_bytes(values.numpy().tobytes())
    storages = tuple(whole_file(tmp_path / "file") for _ in range(1024))
    tensors = {str(n): Striped(storages, FLOAT32, (1,), n) for n in range(len(values))}
    reads = calls_of(monkeypatch, os, "preadv")
    assert torch.equal(torch.cat(list(load_tensors(tensors, Reader(2)).values())), values)
    assert len(reads) == 2 * 1024


# Pickles that begin alike


def with_tail(operations):
    """A dictionary whose first entry is a list with the memo index 2."""
    return b"\x80\x02}q\x00(X\x01\0\0\0aq\x01]q\x02X\x04\0\0\0ownsq\x03" + operations + b"u."


TAILS = {
    "plain": b"K\x01",
    "refers to the prefix": b"h\x02",
    "adds to the prefix": b"h\x02K\x07a",
    "adds to it on the stack": b"0K\x07aX\x01\0\0\0bN",
    "holds itself": b"h\x00",
    "counts its memo": b"]\x940h\x04",
    "reuses an index": b"]q\x02K\x08a0h\x02",
}


def test_pickles_that_begin_alike_read_as_they_do_alone(tmp_path):
    cache, found = PrefixCache(first_own="owns"), {}
    for name, tail in TAILS.items():
        (tmp_path / "pickle").write_bytes(data := with_tail(tail))
        with open(tmp_path / "pickle", "rb") as stream:
            member = ZipRecord(read_ahead.ReadAhead(stream, len(data)), name, 0, len(data), zlib.crc32(data))
            found[name] = cache.load(member)
    assert found["plain"]["a"] is found["refers to the prefix"]["owns"]
    for name, tail in TAILS.items():
        assert repr(found[name]) == repr(pickle.loads(with_tail(tail))), name


def test_the_end_of_a_shared_pickle_is_bounded_too():
    prefix = unpickler.ParsedPrefix(with_tail(b"")[:-2])
    with pytest.raises(ValueError, match="nesting is beyond"):
        prefix.complete(b")" + b"\x85" * 10**4 + b"u.")


# Slow storage


@pytest.fixture
def most_in_flight(monkeypatch):
    """Makes every read of metadata wait, and records how many did at once."""
    counts = count_in_flight(monkeypatch, read_ahead, "read_at", 0.02)
    return lambda: max(counts)


def test_many_ranks_are_read_at_once_even_on_one_thread(step, most_in_flight):
    zero2hf.open_checkpoint(step, num_proc=1)
    assert most_in_flight() > 8


def test_the_headers_of_one_large_file_are_read_at_once(tmp_path, most_in_flight):
    torch.save(OrderedDict((str(n), torch.full((2**15,), n / 2)) for n in range(40)), tmp_path / "file.pt")
    storages = read_torch_file(tmp_path / "file.pt").storages
    assert [(s.offset, s.nbytes) for s in storages.values()] == [
        member_span(tmp_path / "file.pt", f"data/{key}") for key in storages
    ]
    assert most_in_flight() > 8


# Experts


def test_experts_that_are_fused_and_saved_apart_are_the_stored_tensors_again(tmp_path):
    (tmp_path / "file").write_bytes(bytes(4 * 6 * 12))
    gates, ups = (
        [Striped((whole_file(tmp_path / "file"),), FLOAT32, (3, 4), 12 * n) for n in numbers]
        for numbers in (range(3), range(3, 6))
    )
    fused = join([stack(gates), stack(ups)], 1)

    def expert(number, first_row):
        return reshape(narrow(narrow(fused, 1, first_row, 3), 0, number, 1), (3, 4))

    assert [origin_of(expert(number, row)) for row in (0, 3) for number in range(3)] == gates + ups
    for other in (expert(1, 1), reshape(permute(expert(1, 0), 1, 0), (3, 4)), reshape(expert(1, 0), (4, 3)), fused):
        assert origin_of(other) is other


# The benchmark's files


def test_the_benchmark_writes_pickles_as_large_as_deepspeeds(corpus_root, tmp_path):
    real = next((corpus_root / "z3-frozen").rglob("zero_pp_rank_1_mp_rank_00_model_states.pt"))
    state = torch.load(real, weights_only=False)
    files = ZeroFiles(tmp_path, 3, 3, state["param_shapes"][0])
    frozen = {key: state[key] for key in ("frozen_param_shapes", "frozen_param_fragments")}
    files.save_model(1, placeholders(state["module"]), **frozen)
    ours, theirs = (member_span(path, "data.pkl")[1] for path in (files.model_path(1), real))
    assert ours == pytest.approx(theirs, rel=0.05)
