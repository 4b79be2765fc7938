"""Lazy tensors against plain torch, and the engine's arithmetic against zlib and torch."""

import math
import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from tests.support import bits
from zero2hf import tensors as lazily
from zero2hf.engine.checksums import RunningCrc
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.filesystems.files import whole_file
from zero2hf.tensors import DType, lazy
from zero2hf.tensors.bits import bits_of

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def dense(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


class Maker:
    """Makes random pairs of a lazy tensor and the torch tensor that it should equal."""

    def __init__(self, folder, seed):
        self.folder, self.random, self.files = folder, random.Random(seed), 0
        self.generator = torch.Generator().manual_seed(seed)

    def storage(self, values):
        self.files += 1
        path = self.folder / str(self.files)
        path.write_bytes(bits(values))
        return whole_file(path, zlib.crc32(bits(values)))

    def values(self, count, dtype):
        return torch.randn(count, dtype=torch.float64, generator=self.generator).to(dtype)

    def size(self):
        return self.random.choice([0, *[1, 1, 2, 2, 3, 3, 4, 5, 7] * 4])

    def leaf(self, shape):
        dtype, numel, offset = self.random.choice(FLOATS), math.prod(shape), self.random.randrange(4)
        kind = self.random.choice(["stored", "striped"] * 4 + ["constant"])
        if kind == "constant":
            return lazily.Constant(DType.of(dtype), shape, 0.3), torch.full(shape, 0.3, dtype=dtype)
        ranks = 1 if kind == "stored" else self.random.randint(1, 6)
        stripe = math.ceil(numel / ranks)
        flats = [self.values(offset + stripe + 2, dtype) for _ in range(ranks)]
        real = torch.cat([flat[offset : offset + stripe] for flat in flats])[:numel].view(shape)
        storages = tuple(map(self.storage, flats))
        if kind == "stored":
            return lazily.Stored(storages[0], DType.of(dtype), shape, offset), real
        return lazily.Striped(storages, DType.of(dtype), shape, offset), real

    def tree(self):
        tensor, real = self.leaf([self.size() for _ in range(self.random.randrange(4))])
        for _ in range(self.random.randint(1, 6)):
            anywhere = [self.cast, self.reshape, self.permute, self.strided, self.stack, self.computed]
            on_an_axis = [self.narrow, self.take, self.join, self.row_wise] if real.dim() else []
            if real.numel() < 300:
                tensor, real = self.random.choice(anywhere + on_an_axis)(tensor, real)
        return tensor, real

    def cast(self, tensor, real):
        dtype = self.random.choice(FLOATS)
        return lazily.cast(tensor, DType.of(dtype)), real.to(dtype)

    def reshape(self, tensor, real):
        shape, left = [], real.numel()
        for _ in range(self.random.randrange(3)):
            shape.append(self.random.choice([n for n in range(1, 9) if left % n == 0]))
            left //= shape[-1]
        return lazily.reshape(tensor, [*shape, left]), real.reshape(*shape, left)

    def permute(self, tensor, real):
        axes = self.random.sample(range(real.dim()), real.dim())
        return lazily.permute(tensor, *axes), real.permute(axes)

    def strided(self, tensor, real):
        shape = [self.random.randint(1, 4) for _ in range(self.random.randrange(4))]
        strides = [self.random.randrange(7) for _ in shape]
        room = real.numel() - sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if room <= 0:
            with pytest.raises(ValueError, match="beyond"):
                lazily.strided(tensor, shape, strides)
            return tensor, real
        offset = self.random.randrange(room)
        return lazily.strided(tensor, shape, strides, offset), dense(real).as_strided(shape, strides, offset)

    def narrow(self, tensor, real):
        axis = self.random.randrange(real.dim())
        start = self.random.randrange(real.shape[axis] or 1)
        length = self.random.randint(min(1, real.shape[axis]), real.shape[axis] - start)
        return lazily.narrow(tensor, axis, start, length), real.narrow(axis, start, length)

    def take(self, tensor, real):
        axis = self.random.randrange(real.dim())
        indices = [self.random.randrange(real.shape[axis]) for _ in range(self.size() if real.shape[axis] else 0)]
        return lazily.take(tensor, axis, indices), real.index_select(axis, torch.tensor(indices, dtype=torch.long))

    def with_others(self, tensor, real, shapes):
        pairs = [(tensor, real), *(self.leaf(shape) for shape in shapes)]
        self.random.shuffle(pairs)
        dtypes = {real.dtype for _, real in pairs}
        wide = real.dtype if len(dtypes) == 1 else torch.float64 if torch.float64 in dtypes else torch.float32
        return [tensor for tensor, _ in pairs], [real.to(wide) for _, real in pairs]

    def join(self, tensor, real):
        axis = self.random.randrange(real.dim())
        shapes = [(*real.shape[:axis], self.size(), *real.shape[axis + 1 :]) for _ in range(self.random.randrange(3))]
        parts, reals = self.with_others(tensor, real, shapes)
        return lazily.join(parts, axis), torch.cat(reals, axis)

    def stack(self, tensor, real):
        axis = self.random.randint(0, real.dim())
        parts, reals = self.with_others(tensor, real, [real.shape] * self.random.randrange(3))
        return lazily.stack(parts, axis), torch.stack(reals, axis)

    def computed(self, tensor, real):
        other, other_real = self.leaf(real.shape)
        result = lazily.Computed(tensor.dtype, real.shape, torch.sub, tensor, other)
        return result, (real - other_real).to(real.dtype)

    def row_wise(self, tensor, real):
        scales, real_scales = self.leaf(real.shape[:1])
        result = lazily.RowWise(tensor, lambda rows, which, small: rows.mul_(small[which, None]), scales)
        return result, real.float() * real_scales.float().view(len(real), *[1] * (real.dim() - 1))


class Recorder:
    """The plainest loader, which also notes what it is asked for."""

    def __init__(self):
        self.reads = set()

    def read(self, read, out):
        self.reads.add(read)
        assert all(read.offset + read.nbytes <= storage.nbytes for storage in read.storages)
        parts = (storage.file.path.read_bytes()[read.offset :][: read.nbytes] for storage in read.storages)
        out[:] = b"".join(parts)

    def borrow(self, nbytes):
        return nullcontext(memoryview(bytearray(b"\xa5" * nbytes)))

    def whole(self, tensor):
        return tensor.load(0, tensor.numel, self).view(tensor.shape)


@pytest.mark.parametrize("block", [1, 3, 16, 2**20])
def test_any_span_of_any_composition_is_what_torch_gives(tmp_path, monkeypatch, block):
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", block)
    for seed in range(block, block + 200 * 97, 97):
        maker = Maker(tmp_path, seed)
        tensor, real = maker.tree()
        assert (tensor.shape, tensor.dtype.as_torch) == (real.shape, real.dtype), seed
        for _ in range(3 if tensor.numel else 0):
            start, stop = sorted(maker.random.sample(range(tensor.numel + 1), 2))
            dtype, loader = maker.random.choice(FLOATS), Recorder()
            guarded = torch.full((stop - start + 4,), 7, dtype=dtype)
            lazily.cast(tensor, DType.of(dtype)).fill(start, bits_of(guarded[2:-2]), loader)
            assert bits(guarded[2:-2]) == bits(dense(real).view(-1)[start:stop].to(dtype)), seed
            assert guarded[:2].tolist() == guarded[-2:].tolist() == [7, 7], seed
            assert loader.reads == set(tensor.reads(start, stop)), seed


@pytest.mark.parametrize("block", [2, 7, 64, 2**20])
def test_the_engine_loads_many_compositions_in_blocks_on_threads(tmp_path, monkeypatch, block):
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", block)
    maker = Maker(tmp_path, block)
    pairs = {str(index): maker.tree() for index in range(80)}
    loaded = load_tensors({name: tensor for name, (tensor, _) in pairs.items()}, Reader(3))
    for name, (_, real) in pairs.items():
        assert (loaded[name].shape, bits(loaded[name])) == (real.shape, bits(dense(real))), name


@pytest.mark.parametrize("block", [1, 12, 2**20])
def test_column_norms(tmp_path, monkeypatch, block):
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", block)
    tensor, real = Maker(tmp_path, block).leaf((9, 5))
    found = lazily.ColumnNorms(tensor).load(1, 4, Recorder())
    torch.testing.assert_close(found, real.double().norm(dim=0).float()[1:4], rtol=2e-7, atol=0)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda t: lazily.reshape(t, (5,)),
        lambda t: lazily.narrow(t, 1, 2, 2),
        lambda t: lazily.narrow(t, 0, -1, 1),
        lambda t: lazily.narrow(t, -1, 0, 1),
        lambda t: lazily.permute(t, 0, 0),
        lambda t: lazily.permute(t, 1),
        lambda t: lazily.strided(t, (2,), (-1,), 3),
        lambda t: lazily.join([t, t], -1),
        lambda t: lazily.join([t, t], 2),
        lambda t: lazily.join([t, lazily.permute(t, 1, 0)]),
        lambda t: lazily.join([t, lazily.Constant(lazily.UINT8, t.shape)]),
        lambda t: lazily.stack([t, t], -1),
        lambda t: lazily.take(t, 0, [2]),
    ],
)
def test_an_operation_that_does_not_fit_is_refused(misuse):
    with pytest.raises(ValueError):
        misuse(lazily.Constant(lazily.FLOAT32, (2, 3)))


def every_16_bit_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def awkward_values(dtype):
    """Every 16-bit float, the ties between neighbours, and what lies just beside those ties."""
    if dtype.itemsize == 2:
        return every_16_bit_value(dtype)
    exact = torch.cat([every_16_bit_value(narrow).double() for narrow in FLOATS[2:]])
    ties = torch.cat([(exact[1:] + exact[:-1]) / 2, torch.tensor([65520, 3.4e38, 1e-45, 1e-46])]).to(dtype)
    return torch.cat([exact.to(dtype), ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)])


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_a_cast_gives_the_bits_of_tensor_to(tmp_path, monkeypatch, source, target):
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", 10_007)  # so that vector and scalar loops both have their turn
    values = awkward_values(source)
    stored = lazily.Stored(Maker(tmp_path, 0).storage(values), DType.of(source), values.shape)
    found = load_tensors({"x": lazily.cast(stored, DType.of(target))}, Reader(2))["x"]
    assert torch.equal(found.isnan(), values.isnan())  # torch's own loops differ in a NaN's payload
    assert bits(found[~values.isnan()]) == bits(values.to(target)[~values.isnan()])


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.uint8, torch.float8_e4m3fn], ids=str)
def test_a_cast_leaves_integers_and_codes_alone(dtype):
    assert lazily.cast(lazily.Constant(DType.of(dtype), (2,)), lazily.BFLOAT16).dtype.as_torch == dtype


def test_running_crc_is_zlibs_in_any_order_with_overlaps():
    for seed in range(300):
        rng = random.Random(seed)
        data = rng.randbytes(rng.randrange(120))
        crc, unseen = RunningCrc(), set(range(len(data)))
        while unseen:
            with pytest.raises(AssertionError):
                crc.value(len(data))
            start = max(0, rng.choice(sorted(unseen)) - rng.randrange(8))
            stop = min(len(data), start + rng.randrange(25))
            crc.add(start, memoryview(data)[start:stop])
            unseen -= set(range(start, stop))
            low, high = sorted(rng.choices(range(len(data) + 1), k=2))
            assert [at for gap in crc.gaps(low, high) for at in range(*gap)] == sorted(unseen & {*range(low, high)})
        assert crc.value(len(data)) == zlib.crc32(data), seed


def test_running_crc_from_racing_threads():
    rng = random.Random(0)
    data, crc = memoryview(rng.randbytes(2**22)), RunningCrc()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: crc.add(at, data[at : at + 2**17]), sorted(rng.sample(range(len(data)), 400))))
    for start, stop in crc.gaps(0, len(data)):
        crc.add(start, data[start:stop])
    assert crc.value(len(data)) == zlib.crc32(data)
