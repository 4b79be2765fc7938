"""ZeRO's partition arithmetic, against partitioners that cut real tensors as DeepSpeed does."""

import random
import zlib

import pytest
import torch

from tests.support import assert_same, bits
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.filesystems.files import whole_file
from zero2hf.formats.deepspeed.read import partitions
from zero2hf.tensors import FLOAT32, Constant, Stored, lazy, strided

PADDING = -1.0  # no parameter holds it


def random_parameters(rng):
    """Every element has a value of its own."""
    parameters, used = {}, 0
    for index in range(rng.randint(1, 7)):
        shape = torch.Size(rng.choice([0, 1, 1, 2, 2, 3, 3, 5, 8]) for _ in range(rng.randrange(4)))
        parameters[f"p{index}"] = torch.arange(used, used + shape.numel()).float().view(shape)
        used += shape.numel()
    return parameters


def shapes_of(parameters):
    return {name: tuple(value.shape) for name, value in parameters.items()}


def padded_to_multiple(values, multiple):
    while len(values) % multiple:
        values.append(PADDING)
    return values


def cut(values, ranks):
    length = len(values) // ranks
    return [values[rank * length :][:length] for rank in range(ranks)]


def end_to_end(parameters, paddings, ranks, keep_padding):
    values = []
    for parameter, padding in zip(parameters.values(), paddings, strict=True):
        values += parameter.flatten().tolist() + [PADDING - 1] * padding
    shares = cut(padded_to_multiple(values, 2 * ranks), ranks)
    return shares if keep_padding else [[value for value in share if value != PADDING] for share in shares]


def striped(parameters, ranks):
    shares = [[] for _ in range(ranks)]
    for parameter in parameters.values():
        for rank, stripe in enumerate(cut(padded_to_multiple(parameter.flatten().tolist(), ranks), ranks)):
            shares[rank] += stripe
    return shares


def saved(folder, shares, rng):
    """At one offset in all ranks, at different ones, or with gaps between the elements."""
    layout, flats = rng.choice(["aligned", "aligned", "shifted", "gapped"]), []
    for rank, share in enumerate(shares):
        offset, step = rank % 3 if layout == "shifted" else 1, 2 if layout == "gapped" else 1
        whole = torch.full((offset + step * len(share),), PADDING)
        whole[offset::step] = torch.tensor(share)
        (folder / str(rank)).write_bytes(bits(whole))
        storage = whole_file(folder / str(rank), zlib.crc32(bits(whole)))
        flats.append(strided(Stored(storage, FLOAT32, whole.shape), (len(share),), (step,), offset))
    return flats


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 16])
def test_stages_1_and_2(tmp_path, monkeypatch, ranks):
    for seed in range(40):
        rng = random.Random(f"{ranks} {seed}")
        monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", rng.choice([5, 32, 2**20]))
        parameters, aligned = random_parameters(rng), rng.random() < 0.3
        paddings = [rng.randrange(4) if aligned else 0 for _ in parameters]
        shares, shapes = end_to_end(parameters, paddings, ranks, rng.random() < 0.5), shapes_of(parameters)
        flats = saved(tmp_path, shares, rng)
        split = dict(partitions.split_end_to_end(flats, shapes, paddings if aligned else ()))
        tensors = {name: partitions.assemble(pieces, shapes[name], flats[0]) for name, pieces in split.items()}
        assert_same(load_tensors(tensors, Reader(2)), parameters)
        for name, pieces in split.items():
            for rank, start, values in pieces:
                assert set(parameters[name].flatten()[start : start + values.numel].tolist()) <= set(shares[rank])


@pytest.mark.parametrize("ranks", [1, 2, 3, 7, 16])
def test_stage_3(tmp_path, monkeypatch, ranks):
    for seed in range(40):
        rng = random.Random(f"{ranks} {seed}")
        monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", rng.choice([5, 32, 2**20]))
        parameters = random_parameters(rng)
        shares, shapes = striped(parameters, ranks), shapes_of(parameters)
        assert partitions.striped_length(shapes, ranks) == len(shares[0])
        tensors = dict(partitions.split_striped(saved(tmp_path, shares, rng), shapes))
        assert_same(load_tensors(tensors, Reader(2)), parameters)


@pytest.mark.parametrize(
    ("split", "lengths", "culprit"),
    [
        (partitions.split_end_to_end, [7, 8, 5], 0),
        (partitions.split_end_to_end, [8, 9, 5], 1),
        (partitions.split_end_to_end, [8, 8, 4], 2),
        (partitions.split_end_to_end, [8, 8, 9], 2),
        (partitions.split_striped, [8, 7, 8], 1),
        (partitions.split_striped, [8, 8, 9], 2),
    ],
)
def test_a_rank_of_the_wrong_length_is_named(split, lengths, culprit):
    with pytest.raises(partitions.WrongLength) as refusal:
        list(split([Constant(FLOAT32, (length,)) for length in lengths], {"a": (4, 4), "b": (5,)}))
    assert refusal.value.rank == culprit
