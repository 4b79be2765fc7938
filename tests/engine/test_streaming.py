"""What makes streaming fast must not change its result: few imports, write-back, and many reads in flight."""

import errno
import os
import resource
import subprocess
import sys
import threading
import time
import zlib

import pytest
import torch

import zero2hf
from tests.support import assert_same, bits, cast, count_in_flight, tensors_in
from zero2hf.engine import pool
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.filesystems import write_back
from zero2hf.filesystems.files import whole_file
from zero2hf.tensors import FLOAT32, RowWise, Striped, lazy

LIST_MODULES = """
import sys
from zero2hf.cli import main
try:
    sys.exit(main(sys.argv[1:]))
finally:
    print(*sys.modules)
"""


def imported_by(*words):
    done = subprocess.run([sys.executable, "-c", LIST_MODULES, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_help_imports_no_command():
    modules = imported_by("--help")
    assert "zero2hf.cli.parser" in modules and not modules & {"numpy", "zero2hf.api", "zero2hf.pipeline"}


@pytest.mark.parametrize("name", ["z2-bf16-w2", "z3-bf16-w2"])
def test_raw_bfloat16_needs_no_torch(case, out, name):
    case = case(name)
    assert "torch" not in imported_by(case.checkpoint, out, "--raw")
    assert_same(tensors_in(out), cast(case.expected("model"), torch.bfloat16))


def test_every_public_name_can_be_found():
    assert all(getattr(zero2hf, name) for name in zero2hf.__all__) and set(zero2hf.__all__) <= set(dir(zero2hf))
    assert zero2hf.hooks.wait_for_conversions and not hasattr(zero2hf, "no_such_name")


def test_output_is_settled_window_by_window(case, out, monkeypatch):
    case, settled = case("z3-bf16-w2"), []
    monkeypatch.setattr(write_back, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(os, "fdatasync", settled.append)
    zero2hf.convert(case.checkpoint, out, raw=True)
    assert len(settled) > 2
    assert_same(tensors_in(out), cast(case.expected("model"), torch.bfloat16))


def test_a_fault_in_write_back_is_not_lost(case, out, monkeypatch):
    """The kernel reports it once, so the final sync would succeed."""

    def fail(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(write_back, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(zero2hf.OutputError, match="Input/output error"):
        zero2hf.convert(case("z3-bf16-w2").checkpoint, out, raw=True)
    assert not out.exists()


@pytest.fixture
def striped(tmp_path, monkeypatch):
    """100 tensors on 16 ranks, each a task of its own, and their values."""
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", 64)
    values, storages = torch.randn(100, 16, 4), []
    for rank in range(16):
        (tmp_path / str(rank)).write_bytes(data := bits(values[:, rank].contiguous()))
        storages.append(whole_file(tmp_path / str(rank), zlib.crc32(data)))
    return {str(n): Striped(tuple(storages), FLOAT32, (16, 4), 4 * n) for n in range(100)}, values


@pytest.fixture
def in_flight(monkeypatch):
    return count_in_flight(monkeypatch, os, "preadv", 0.01)


def test_reads_in_flight_do_not_follow_the_cores(striped, in_flight, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    tensors, values = striped
    loaded = load_tensors(tensors, Reader())
    assert torch.equal(torch.stack(list(loaded.values())), values)
    assert max(in_flight) > pool.THREADS
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("zero2hf-read")]


def test_a_limit_on_address_space_means_fewer_threads(striped, in_flight, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (2**30, 2**30))
    load_tensors(dict(list(striped[0].items())[:40]), Reader())
    assert max(in_flight) <= pool.THREADS + 8


def test_a_helper_thread_reports_its_fault(striped, in_flight, tmp_path):
    os.truncate(tmp_path / "13", 0)
    with pytest.raises(zero2hf.CheckpointError, match="13 changed"):
        load_tensors(striped[0], Reader())


def test_threads_beyond_the_cores_start_only_for_waiting_work():
    used = set()
    pool.run_all(lambda _: (used.add(threading.get_ident()), time.sleep(0.001)), range(200), 1000, lambda: False)
    assert len(used) <= pool.busy_threads()


def test_arithmetic_gets_no_more_threads_on_slow_storage(striped, in_flight, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", 64)
    used = set()

    def double(rows, _):
        used.add(threading.get_ident())
        return rows * 2

    tensors, values = striped
    loaded = load_tensors({name: RowWise(tensors[name], double) for name in list(tensors)[:40]}, Reader())
    assert torch.equal(torch.stack(list(loaded.values())), values[:40] * 2)
    assert 1 < len(used) <= pool.busy_threads()
