"""The native kernel and its NumPy reference against torch. EVERY_FLOAT32=1 tries all 2^32 inputs, in some minutes."""

import importlib.util
import itertools
import math
import os
import subprocess
import sysconfig
from pathlib import Path

import numpy
import pytest
import torch

from zero2hf.tensors import BFLOAT16, FLOAT16, FLOAT32, casts
from zero2hf.tensors.bits import as_tensor
from zero2hf.tensors.dtypes import BY_NAME, FLOAT64

DTYPES = (FLOAT32, BFLOAT16, FLOAT16)
PAIRS = list(itertools.permutations(DTYPES, 2))
CHUNK = 2**22


@pytest.fixture(scope="module")
def baseline_kernel(tmp_path_factory):
    """The loops that run on ARM, and on x86 without AVX2."""
    source, built = Path(casts.__file__).with_name("_kernel.c"), tmp_path_factory.mktemp("kernel") / "_kernel.so"
    flags = ["-O3", "-Wall", "-Werror", "-shared", "-fPIC", "-DBASELINE_ONLY", "-I", sysconfig.get_path("include")]
    subprocess.run(["cc", *flags, source, "-o", built], check=True)
    specification = importlib.util.spec_from_file_location("_kernel", built)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    assert module.INSTRUCTIONS == "baseline"
    return module


@pytest.fixture(params=["installed", "baseline", "numpy"])
def implementation(request, monkeypatch):
    if request.param == "installed":
        assert casts.kernel, "the kernel was not built: run bin/setup test"
    else:
        kernel = request.getfixturevalue("baseline_kernel") if request.param == "baseline" else None
        monkeypatch.setattr(casts, "kernel", kernel)


def inputs(dtype):
    """All 16-bit values. Of float32, each place where a 16-bit rounding turns, and a seeded sample."""
    halves = numpy.arange(2**16, dtype=numpy.uint32)
    if dtype.itemsize == 2:
        yield halves.astype(numpy.uint16)
    elif os.environ.get("EVERY_FLOAT32"):
        yield from (numpy.arange(CHUNK, dtype=numpy.uint32) + start for start in range(0, 2**32, CHUNK))
    else:
        lows = [(step * 0x1000 + off) % 2**16 for step in range(16) for off in (-1, 0, 1)]
        yield (halves[:, None] << 16 | numpy.array(lows, numpy.uint32)).ravel()
        yield numpy.random.default_rng(0).integers(2**32, size=2**20, dtype=numpy.uint32)


def converted(source, source_dtype, dtype):
    out = numpy.empty(len(source), f"u{dtype.itemsize}")
    return out, casts.convert(source.copy(), source_dtype, out, dtype)


@pytest.mark.parametrize(("source_dtype", "dtype"), PAIRS, ids=str)
def test_the_bits_are_torchs(implementation, source_dtype, dtype):
    for source in inputs(source_dtype):
        out, is_finite = converted(source, source_dtype, dtype)
        wanted = as_tensor(source, source_dtype).to(dtype.as_torch)
        differs = out != wanted.view(getattr(torch, f"uint{8 * dtype.itemsize}")).numpy()
        if torch.backends.cpu.get_cpu_capability() != "AVX2":  # each of torch's loops has a NaN of its own
            differs &= ~(wanted.isnan() & as_tensor(out, dtype).isnan()).numpy()
        assert not differs.any(), hex(source[differs][0])
        assert is_finite == bool(wanted.isfinite().all())


@pytest.mark.parametrize(("source_dtype", "dtype"), PAIRS, ids=str)
def test_the_kernel_and_numpy_agree_on_every_nan(monkeypatch, source_dtype, dtype):
    source = next(inputs(source_dtype))
    native = converted(source, source_dtype, dtype)[0]
    monkeypatch.setattr(casts, "kernel", None)
    assert numpy.array_equal(native, converted(source, source_dtype, dtype)[0])


def unaligned(values):
    return numpy.frombuffer(bytearray(1) + values.view(torch.uint8).numpy().data, f"u{values.itemsize}", offset=1)


@pytest.mark.parametrize(("source_dtype", "dtype"), [*PAIRS, (FLOAT64, FLOAT16), (BFLOAT16, FLOAT64)], ids=str)
def test_one_bad_value_is_found_at_any_place(implementation, source_dtype, dtype):
    """Vectorised loops treat the last few elements apart."""
    largest = torch.finfo(source_dtype.as_torch).max
    overflowing = [largest, -largest] if largest > torch.finfo(dtype.as_torch).max else []
    for length in (1, 7, 33, 100):
        good = torch.linspace(-65280, 65280, length).to(source_dtype.as_torch)
        assert converted(unaligned(good), source_dtype, dtype)[1]
        assert casts.all_finite(unaligned(good).data, source_dtype)
        for place, bad in itertools.product(range(length), [math.nan, -math.nan, math.inf, -math.inf, *overflowing]):
            source = unaligned(good.index_fill(0, torch.tensor(place), bad))
            assert casts.all_finite(source.data, source_dtype) == math.isfinite(bad)
            assert not casts.convert(source, source_dtype, unaligned(good.to(dtype.as_torch)), dtype)


def test_integers_are_not_taken_for_floats():
    assert casts.all_finite(numpy.array([math.nan], numpy.float32).data, BY_NAME["int32"])


def test_a_flush_of_subnormals_elsewhere_changes_nothing():
    source = next(inputs(FLOAT32))
    before = converted(source, FLOAT32, FLOAT16)[0]
    torch.set_flush_denormal(True)
    try:
        after = converted(source, FLOAT32, FLOAT16)[0]
        widened = converted(after, FLOAT16, FLOAT32)[0]
    finally:
        torch.set_flush_denormal(False)
    assert numpy.array_equal(before, after) and numpy.array_equal(widened, converted(before, FLOAT16, FLOAT32)[0])


MEMORY = memoryview(bytearray(16))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((bytes(8), "F32", bytearray(2), "BF16"), "lengths"),
        ((bytes(8), "F32", bytearray(6), "BF16"), "lengths"),
        ((bytes(8), "F16", bytearray(15), "F32"), "lengths"),
        ((bytes(9), "F32", bytearray(4), "F16"), "within an element"),
        ((bytes(8), "F64", bytearray(2), "F16"), "must be F32"),
        ((bytes(8), "F16", bytearray(8), "F16"), "must differ"),
        ((MEMORY[:8], "F32", MEMORY[6:10], "F16"), "overlap"),
        ((bytes(8), "F32", bytes(4), "F16"), "read-write"),
        ((MEMORY[::2], "F32", bytearray(4), "F16"), "contiguous"),
    ],
)
def test_the_kernel_refuses_buffers_that_do_not_fit(arguments, cause):
    with pytest.raises((ValueError, TypeError, BufferError), match=cause):
        casts.kernel.convert(*arguments)
