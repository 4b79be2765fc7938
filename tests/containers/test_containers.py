"""torch's files, pickles and safetensors, against the real libraries; and files that are not what they claim."""

import argparse
import collections
import datetime
import enum
import json
import os
import pickle
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import save_file

import zero2hf
from tests.support import assert_same, bits, edit_torch_file, flip_bit, member_span, overwrite, run_cli, tensors_in
from zero2hf import CheckpointError, compat, limits
from zero2hf.containers.hf_weights import read_weights_file
from zero2hf.containers.layout import FileLayout
from zero2hf.containers.pickles import pickler, unpickler
from zero2hf.containers.pickles.records import as_mapping, is_mapping
from zero2hf.containers.safetensors_file import read_safetensors, safetensors_layout
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.containers.torch_writer import state_dict_layout, zip_layout
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import write_files
from zero2hf.filesystems.files import read_json
from zero2hf.tensors import UINT8, Constant, dtypes, narrow

LEGACY = {"_use_new_zipfile_serialization": False}
PAST_4_GIB = 2**32 + 64


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


def read(path):
    return load_tensors(read_weights_file(path), Reader(2))


def write(path, layout):
    with Reader(2) as reader:
        write_files({path: layout}, reader, FiniteCheck(), lambda nbytes: None)


def every_dtype():
    values = torch.arange(6).view(2, 3)
    return {dtype.name: values.to(dtype.as_torch) for dtype in dtypes.ALL}


def views():
    whole = torch.arange(60.0).view(3, 4, 5)
    return {
        "whole": whole,
        "permuted": whole.permute(2, 0, 1),
        "gapped": whole[1:, ::2, 1::3],
        "expanded": whole[2, :, 1:2].expand(2, 4, 3),
        "overlapping": whole.flatten().unfold(0, 7, 3),
        "scalar": whole[1, 2, 3],
        "empty view": whole[:, 4:],
        "empty": torch.zeros(0, 3),
    }


def parameters():
    marked, plain = torch.nn.Parameter(torch.ones(2)), torch.arange(3.0)
    marked.ds_id = plain.ds_id = 7
    return {"parameter": torch.nn.Parameter(torch.eye(2)), "marked parameter": marked, "marked tensor": plain}


def assortment():
    return every_dtype() | views() | parameters()


def detached(tensors):
    return {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}


# Reading what torch writes


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("container", [{}, LEGACY], ids=["zip", "legacy"])
def test_reads_what_torch_saves(path, container, protocol):
    torch.save(collections.OrderedDict(assortment()), path, pickle_protocol=protocol, **container)
    assert_same(read(path), detached(assortment()))


def test_reads_what_torch_saves_to_a_file_object(path):
    with open(path, "wb") as file:
        torch.save(views(), file)
    assert read_torch_file(path).saved_as == "archive"
    assert_same(read(path), detached(views()))


@pytest.mark.skipif(not hasattr(torch.serialization, "set_crc32_options"), reason="this torch always writes CRCs")
def test_reads_a_file_saved_without_crcs(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(views(), path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert {storage.crc for storage in read_torch_file(path).storages.values()} == {None}
    assert_same(read(path), detached(views()))


@pytest.mark.parametrize("container", [{}, LEGACY], ids=["zip", "legacy"])
def test_reads_storages_of_a_gpu(path, monkeypatch, container):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    torch.save(views(), path, **container)
    assert b"cuda:3" in path.read_bytes()
    assert_same(read(path), detached(views()))


def test_reads_a_legacy_file_that_holds_a_whole_module(path):
    torch.save({"ema": torch.nn.Linear(2, 2), "w": torch.eye(2)}, path, **LEGACY)
    assert_same(read(path), {"w": torch.eye(2)})


def test_names_of_one_tensor_stay_tied(path):
    weight = torch.eye(3)
    torch.save({"a": weight, "b": weight.detach(), "transposed": weight.t()}, path)
    tensors = read_weights_file(path)
    assert tensors["a"] is tensors["b"] is not tensors["transposed"]


@pytest.mark.skipif(not hasattr(torch.serialization, "skip_data"), reason="this torch cannot write sparse files")
def test_reads_a_member_over_4_gib_and_one_behind_it(path):
    with torch.serialization.skip_data():  # leaves holes, and never touches the memory
        torch.save({"large": torch.empty(PAST_4_GIB, dtype=torch.uint8), "behind": torch.empty(4).byte()}, path)
    (large_at, length), (behind_at, _) = member_span(path, "data/0"), member_span(path, "data/1")
    overwrite(path, large_at + length - 4, b"tail")
    overwrite(path, behind_at, b"next")
    tensors = read_weights_file(path)
    ends = {"large": narrow(tensors["large"], 0, PAST_4_GIB - 4, 4), "behind": tensors["behind"]}
    found = load_tensors(ends, Reader(checksums=False))
    path.unlink()
    assert (bits(found["large"]), bits(found["behind"])) == (b"tail", b"next")


# Writing what torch and safetensors read


@pytest.mark.parametrize("options", [{"weights_only": False}, {"weights_only": True}, {"mmap": True}], ids=str)
def test_torch_loads_what_we_write(path, tmp_path, options):
    tensors = assortment() | {"größe ✓": torch.ones(1)}
    torch.save(tensors, path)
    write(tmp_path / "ours.bin", state_dict_layout(read_weights_file(path)))
    assert_same(torch.load(tmp_path / "ours.bin", **options), detached(tensors))
    with zipfile.ZipFile(tmp_path / "ours.bin") as archive:
        assert archive.testzip() is None


def test_torch_and_zipfile_read_our_zip64(path):
    layout = state_dict_layout({"large": Constant(UINT8, (PAST_4_GIB,)), "behind": Constant(UINT8, (4,))})
    large, behind = layout.placements
    content = [(large.offset + PAST_4_GIB - 4, b"tail"), (behind.offset, b"next")]
    closing = layout.closing([0x1234, zlib.crc32(b"next")])
    write(path, FileLayout(layout.size, [*layout.pieces, *content, *closing]))  # the rest is a hole
    with zipfile.ZipFile(path) as archive:
        info = archive.getinfo("archive/data/0")
        assert (info.file_size, info.CRC, archive.read("archive/data/1")) == (PAST_4_GIB, 0x1234, b"next")
    loaded, ours = torch.load(path, mmap=True, weights_only=True), read_torch_file(path).storages
    path.unlink()
    assert (bits(loaded["large"][-4:]), bits(loaded["behind"])) == (b"tail", b"next")
    assert (ours["0"].nbytes, ours["1"].offset) == (PAST_4_GIB, behind.offset)


def test_torch_and_zipfile_read_more_members_than_16_bits_count(path):
    layout = zip_layout("archive", {}, dict.fromkeys(map(str, range(2**16)), ("", Constant(UINT8, (0,)))))
    path.write_bytes(b"".join(data for _, data in sorted([*layout.pieces, *layout.closing([0] * 2**16)])))
    with zipfile.ZipFile(path) as archive:
        assert len(archive.namelist()) == len(torch._C.PyTorchFileReader(str(path)).get_all_records()) == 2**16 + 3


@pytest.mark.parametrize("name", [*("x" * length for length in range(1, 9)), 'ü"\\\n\x1f\x7f\u2028😀', "Z", ""])
def test_safetensors_files_are_the_librarys_byte_for_byte(tmp_path, name):
    tensors = detached(assortment()) | {name: torch.ones(3), "\uffff": torch.ones(1)}
    theirs, ours = tmp_path / "theirs.safetensors", tmp_path / "ours.safetensors"
    save_file(tensors, theirs, {"format": "pt"})
    assert_same(read(theirs), tensors)
    write(ours, safetensors_layout(dict(reversed(read_safetensors(theirs).items()))))
    assert ours.read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("name", ["__metadata__", "\udc80"], ids=ascii)
def test_a_name_that_would_make_a_safetensors_file_unreadable_is_refused(name):
    with pytest.raises(CheckpointError, match="cannot hold"):
        safetensors_layout({name: Constant(UINT8, (1,))})


# Pickles


class Colour(enum.Enum):
    RED = 1


class Tagged(list):
    class Inner(argparse.Namespace):
        pass


class Keyworded(int):
    def __new__(cls, *, number):
        return super().__new__(cls, number)

    def __getnewargs_ex__(self):
        return (), {"number": int(self)}


class Größe(argparse.Namespace):
    pass


class Node:
    __slots__ = ("peers",)


def round_trip(value, protocol):
    once = pickler.dumps(unpickler.loads(pickle.dumps(value, protocol)))
    return pickle.loads(pickler.dumps(unpickler.loads(once)))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_foreign_objects_survive_a_round_trip(protocol):
    values = [
        *(None, True, 0, -1, 255, 2**31, -(2**200), -0.0, float("inf"), 1 + 2j, "", "é\n\udc80", b"", b"\xff\x00"),
        *(bytearray(b"\xfe"), (), (1,), (1, 2, 3, 4), {1, 2}, frozenset({(1, "a")}), list(range(2500)), range(3)),
        *(dict.fromkeys(range(2500)), {(1, 2): 3, None: 4, Colour.RED: 5}, Colour.RED, len, torch.bfloat16),
        *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), collections.Counter("aab")),
        *(collections.deque([1], 4), argparse.Namespace(data=Path("a/b")), datetime.date(2024, 2, 29)),
        *(Tagged([1]), Tagged.Inner(a=1), Keyworded(number=3), numpy.float32(1.5), torch.Size([2, 3])),
        *([Größe(a=1)] if protocol > 3 else []),
    ]
    assert [(type(value), value) for value in round_trip(values, protocol)] == [(type(v), v) for v in values]
    array = numpy.arange(6.0).reshape(2, 3).T
    numpy.testing.assert_array_equal(round_trip(array, protocol), array, strict=True)


@pytest.mark.parametrize("protocol", [2, 4])
def test_cycles_and_sharing_survive_a_round_trip(protocol):
    in_tuple, in_dict, node, tagged = ([], 1, 2, 3), {}, Node(), Tagged()
    in_tuple[0].append(in_tuple)
    in_dict["self"] = in_dict
    node.peers = frozenset([node])
    tagged.append(tagged)
    tagged.other = in_dict
    in_tuple, in_dict, peers, tagged = round_trip([in_tuple, in_dict, node.peers, tagged], protocol)
    assert in_tuple[0][0] is in_tuple
    assert in_dict["self"] is in_dict is tagged.other
    assert next(iter(peers)).peers is peers
    assert tagged[0] is tagged


@pytest.mark.parametrize("empty", [{}, collections.OrderedDict(), collections.defaultdict(dict)], ids=type)
def test_an_empty_dictionary_is_a_dictionary(empty):
    record = unpickler.loads(pickle.dumps(empty))
    assert is_mapping(record) and as_mapping(record) == {}


class OldOrderedDict:
    def __reduce__(self):
        return collections.OrderedDict, ([["w", torch.ones(1)]],)


@pytest.mark.parametrize("mapping", [OldOrderedDict(), collections.UserDict(w=torch.ones(1))], ids=["argument", "data"])
def test_a_dictionary_with_its_entries_elsewhere_does_not_pass_for_empty(path, mapping):
    torch.save(mapping, path)
    with pytest.raises(CheckpointError, match="where a dictionary belongs"):
        read(path)


# Malformed files


def rezip(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = change({name: archive.read(name) for name in archive.namelist()})
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            if data is not None:
                archive.writestr(name, data)


def with_member(name, data):
    return lambda path: rezip(path, lambda members: members | {name: data})


def with_pickle(operations):
    return with_member("file/data.pkl", b"\x80\x04" + operations)


def patched(marker, distance, data):
    return lambda path: overwrite(path, path.read_bytes().rindex(marker) + distance, data)


def cut_to(length):
    return lambda path: path.write_bytes(path.read_bytes()[:length])


def holding(value):
    return lambda path: torch.save({"w": value}, path)


def with_layout(offset, shape, strides):
    class Claim:
        def __reduce__(self):
            maker, (storage, _, _, _, *rest) = torch.ones(6).__reduce_ex__(2)
            return maker, (storage, offset, shape, strides, *rest)

    return holding(Claim())


def replaced_by(make):
    return lambda path: (path.unlink(), make(path))


def long1(number):
    return pickle.dumps(number, 2)[2:-1]


HUGE = struct.pack("<Q", 2**62)
MALFORMED_ZIPS = {
    "empty": (cut_to(0), "it is empty"),
    "text": (lambda path: path.write_text("version https://git-lfs"), "not written by torch.save"),
    "missing": (Path.unlink, "cannot be read"),
    "folder": (replaced_by(os.mkdir), "not a regular file"),
    "pipe": (replaced_by(os.mkfifo), "not a regular file"),
    "magic alone": (cut_to(4), "truncated"),
    "last byte gone": (cut_to(-1), "truncated"),
    "zero tail": (patched(b"PK\x01\x02", 0, bytes(400)), "truncated"),
    "zip64 record": (patched(b"PK\x06\x06", 0, b"XX"), "zip64 directory"),
    "zip64 locator": (patched(b"PK\x06\x07", 8, HUGE), "ends early"),
    "directory offset": (patched(b"PK\x06\x06", 48, HUGE), "beyond its end"),
    "directory entry": (patched(b"PK\x01\x02", 0, b"XX"), "garbled"),
    "member size": (patched(b"PK\x01\x02", 20, struct.pack("<2I", 2**20, 2**20)), "beyond the end"),
    "no zip64 field": (patched(b"PK\x01\x02", 20, b"\xff" * 8), "damaged"),
    "local header": (patched(b"PK\x03\x04", 30, b"X"), "garbled"),
    "compressed": (lambda path: rezip(path, dict, zipfile.ZIP_DEFLATED), "compressed"),
    "two folders": (with_member("other/x", b"x"), "more than one top folder"),
    "big-endian": (with_member("file/byteorder", b"big"), "big-endian"),
    "no pickle": (with_member("file/data.pkl", None), "lacks the entry 'data.pkl'"),
    "no storage": (with_member("file/data/0", None), "lacks the entry '0'"),
    "short storage": (with_member("file/data/0", bytes(20)), "beyond its storage"),
    "bit in the pickle": (lambda path: flip_bit(path, member_span(path, "data.pkl")[0] + 9), "data.pkl .* CRC"),
    "bit in a storage": (lambda path: flip_bit(path, member_span(path, "data/0")[0]), "data/0 .* CRC"),
    "no end of the pickle": (with_pickle(b"}"), "malformed"),
    "unknown operation": (with_pickle(b"\xff."), "malformed"),
    "extension code": (with_pickle(b"\x82\x01."), "EXT1 is not supported"),
    "empty stack": (with_pickle(b"R."), "malformed"),
    "no mark": (with_pickle(b"t."), "malformed"),
    "unknown memo": (with_pickle(b"h\x05."), "malformed"),
    "list as key": (with_pickle(b"}]Ns."), "malformed"),
    "key without value": (with_pickle(b"}(Nu."), "malformed"),
    "state of a number": (with_pickle(b"K\x01Nb."), "no object"),
    "vast string": (with_pickle(b"\x8e" + HUGE + b"."), "malformed"),
    "no dictionary": (with_pickle(b"]."), "where a dictionary belongs"),
    "view past the end": (with_layout(1, (6,), (1,)), "beyond its storage"),
    "negative stride": (with_layout(5, (6,), (-1,)), "size or count"),
    "too few strides": (with_layout(0, (2, 3), (1,)), "do not agree"),
    "sparse": (holding(torch.eye(2).to_sparse()), "not supported"),
    "meta": (holding(torch.ones(2, device="meta")), "not supported"),
    "complex128": (holding(torch.ones(2, dtype=torch.complex128)), "safetensors cannot hold"),
    "conjugated": (holding(torch.ones(2, dtype=torch.complex64).conj()), "conjugated"),
    "too many members": (patched(b"PK\x06\x06", 32, struct.pack("<Q", limits.ENTRIES + 1)), "members is beyond"),
    "directory too large": (patched(b"PK\x06\x06", 40, struct.pack("<Q", limits.HEADER_BYTES + 1)), "ory is beyond"),
    "too many axes": (with_layout(0, (1,) * (limits.AXES + 1), (1,) * (limits.AXES + 1)), "axes is beyond"),
    "too many elements": (with_layout(0, (limits.ELEMENTS + 1,), (0,)), "elements is beyond"),
    "too many marks": (with_pickle(b"(" * 10**6), "nesting is beyond"),
    "nested too deep": (with_pickle(b")" + b"\x85" * 10**5 + b"."), "nesting is beyond"),
    "vast memo index": (with_pickle(b"Nr\xff\xff\xff\x7f."), "index is beyond"),
    "key that doubles": (with_pickle(b"})" + b"2\x86" * 80 + b"Ns."), "key is beyond"),
    "keys that collide": (
        with_pickle(b"}" + b"".join(long1(n * sys.hash_info.modulus) + b"Ns" for n in range(1000)) + b"."),
        "one hash is beyond",
    ),
}
MALFORMED_LEGACY = {
    "bare pickle": (lambda path: path.write_bytes(pickle.dumps({})), "not written by torch.save"),
    "cut in the pickle": (cut_to(150), "malformed"),
    "cut in the data": (cut_to(-1), "truncated"),
    "wrong length": (patched(struct.pack("<q", 6), 0, b"\x05"), "does not have the length"),
    "big-endian": (patched(b"little_endianq\x02", 15, pickle.NEWFALSE), "big-endian"),
    "pickle too large": (lambda path: path.write_bytes(b"\x80\x04\x8e" + HUGE), "size is beyond"),
}


@pytest.mark.parametrize(
    ("container", "damage", "message"),
    [
        *(pytest.param({}, *row, id=name) for name, row in MALFORMED_ZIPS.items()),
        *(pytest.param(LEGACY, *row, id=f"legacy, {name}") for name, row in MALFORMED_LEGACY.items()),
    ],
)
def test_a_malformed_torch_file_is_refused_by_name(path, container, damage, message):
    torch.save({"w": torch.arange(6.0)}, path, **container)
    damage(path)
    with pytest.raises(CheckpointError, match=rf"file\.pt .*{message}"):
        read(path)


def safetensors_bytes(header, data=bytes(8)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | changes


MALFORMED_SAFETENSORS = {
    "empty": (b"", "ends early"),
    "cut in the header": (safetensors_bytes({"w": entry()})[:20], "ends early"),
    "cut in the data": (safetensors_bytes({"w": entry()})[:-1], "its header promises"),
    "trailing bytes": (safetensors_bytes({"w": entry()}) + b"x", "its header promises"),
    "no JSON": (safetensors_bytes(b"{\xff"), "damaged"),
    "no object": (safetensors_bytes([]), "damaged"),
    "nested too deep": (safetensors_bytes(b"[" * 10**6), "damaged"),
    "no offsets": (safetensors_bytes({"w": {}}), "lacks the entry"),
    "unknown dtype": (safetensors_bytes({"w": entry(dtype="F5")}), "dtype of w"),
    "wrong shape": (safetensors_bytes({"w": entry(shape=[3])}), "offsets of w"),
    "negative shape": (safetensors_bytes({"w": entry(shape=[-1, -2])}), "size or count"),
    "overlap": (safetensors_bytes({"v": entry(), "w": entry()}), "offsets of w"),
    "gap": (safetensors_bytes({"w": entry(data_offsets=[4, 12])}, bytes(12)), "offsets of w"),
    "header too large": (struct.pack("<Q", limits.HEADER_BYTES + 1), "header is beyond"),
}


@pytest.mark.parametrize(("content", "message"), MALFORMED_SAFETENSORS.values(), ids=MALFORMED_SAFETENSORS)
def test_a_malformed_safetensors_file_is_refused_by_name(path, content, message):
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=rf"file\.pt .*{message}"):
        read_safetensors(path)


@pytest.mark.parametrize(
    ("limit", "value", "save", "reader"),
    [
        ("PICKLE_BYTES", 100, torch.save, read_torch_file),
        ("PICKLE_OPERATIONS", 100, torch.save, read_torch_file),
        ("ENTRIES", 10, lambda tensors, path: torch.save(tensors, path, **LEGACY), read_torch_file),
        ("ENTRIES", 10, save_file, read_safetensors),
        ("HEADER_BYTES", 100, lambda tensors, path: path.write_text(json.dumps(dict.fromkeys(tensors))), read_json),
    ],
)
def test_limits_that_only_a_large_file_reaches(path, monkeypatch, limit, value, save, reader):
    save(every_dtype(), path)
    reader(path)
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(CheckpointError, match=f"beyond the limit of {value}"):
        reader(path)


def test_a_claim_of_too_many_ranks_is_refused(case, out):
    case = case("z3-bf16-w1")
    claim = {"partition_count": limits.RANKS + 1}
    edit_torch_file(case.optimizer(0), lambda state: state["optimizer_state_dict"].update(claim))
    with pytest.raises(CheckpointError, match="outside the limit"):
        zero2hf.convert(case.checkpoint, out, raw=True)


def test_a_flat_master_with_axes_is_read_in_the_order_of_its_elements(case):
    case = case("z0-fp16-flat")
    expected = dict(zero2hf.open_checkpoint(case.checkpoint))

    def add_an_axis(state):
        state["optimizer"]["fp32_groups_flat"] = [flat[None] for flat in state["optimizer"]["fp32_groups_flat"]]

    edit_torch_file(case.file("*model_states.pt"), add_an_axis)
    assert_same(dict(zero2hf.open_checkpoint(case.checkpoint)), expected)


# Pickles that ask to run code


class MakesFolder:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("where", ["model file", "optimizer file", "legacy file", "base", "training arguments"])
def test_a_pickle_that_asks_to_run_code_runs_none(case, tmp_path, capsys, where):
    case, marker = case("trainer-z2-lora"), tmp_path / "marker"
    payload, host = {"payload": MakesFolder(marker)}, case.optimizer(1)
    if where == "base":
        host = case.base / "pytorch_model.bin"
        torch.save(tensors_in(case.base) | payload, host)
        (case.base / "model.safetensors").unlink()
    elif where == "training arguments":
        torch.save(payload, host := case.file("training_args.bin"))
    else:
        host = case.file("*model_states.pt") if where == "model file" else host
        edit_torch_file(host, lambda state: state.update(payload))
        if where == "legacy file":
            torch.save(torch.load(host, weights_only=False) | payload, host, **LEGACY)
            marker.rmdir()

    base = ("--base", case.base)
    for command in (
        ("convert", case.checkpoint, tmp_path / "merged", "--merge-lora", *base),
        ("inspect", case.checkpoint),
        ("inspect", case.base),
        ("verify", case.checkpoint),
        ("verify", case.base),
        ("verify", case.checkpoint, tmp_path / "merged", *base),
        ("strip", case.checkpoint, tmp_path / "stripped"),
        ("strip", case.checkpoint, "--in-place", "--force"),
    ):
        status, printed, errors = run_cli(capsys, *command)
        assert status == 0, (command, printed, errors)
    assert dict(zero2hf.open_checkpoint(case.checkpoint))
    assert compat.get_fp32_state_dict_from_zero_checkpoint(case.checkpoint)
    assert not marker.exists()
    torch.load(host, weights_only=False)
    assert marker.exists()  # so the payload was live all along
