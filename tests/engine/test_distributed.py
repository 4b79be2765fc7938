"""`--distributed`, on real gloo over loopback."""

import os
import signal
import subprocess
import sys
import time

import pytest

import zero2hf
from tests.nodes import ON_THIS_NODE, free_port, on_each, scatter
from tests.support import edit_torch_file, flip_bit, master_span, masters_of
from zero2hf.engine import writer
from zero2hf.engine.distributed.group import Group, joined
from zero2hf.models.build import ModelBuilder


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "zero2hf.json")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.fixture(autouse=True)
def many_rounds(monkeypatch):
    monkeypatch.setattr("zero2hf.tensors.lazy.BLOCK_ELEMENTS", 96)


@pytest.mark.parametrize(
    ("name", "nodes", "options"),
    [
        ("trainer-z3-qwen3-moe", 2, {}),
        ("z3-frozen", 3, {"dtype": "fp16"}),
        ("z2-bf16-w12", 3, {"format": "bin"}),
        ("autotp-z3-w4", 2, {}),
        ("z3-nvme", 2, {"raw": True}),
        ("z3-non-zip", 2, {"raw": True}),
        ("trainer-z2-dora-gpt2", 2, {"merge_lora": True}),
        ("trainer-z2-p-tuning", 2, {}),
    ],
)
def test_node_local_ranks_give_the_bytes_of_one_process(case, tmp_path, out, name, nodes, options):
    case = case(name)
    options = options | case.options_with_base | {"max_shard_size": "4KB"}
    zero2hf.convert(case.checkpoint, tmp_path / "alone", **options)
    folders = scatter(case.checkpoint, tmp_path, nodes)[::-1]  # the node with the configs is not process 0
    results = on_each(folders, lambda rank: zero2hf.convert(ON_THIS_NODE, out, distributed=True, **options))
    assert [getattr(result, "status", result) for result in results] == ["converted"] * nodes
    assert contents(out) == contents(tmp_path / "alone")
    assert zero2hf.verify(out).ok
    assert zero2hf.convert(case.checkpoint, out, **options).status == "already converted"


def test_each_file_has_one_writer_and_cast_blocks_travel(case, tmp_path, out):
    case = case("z3-bf16-w2")

    def work(rank):
        written, sent, write, exchange = {}, [], writer.FileWriter.write_block, Group.exchange

        def counting_write(self, block):
            path = self.placed[block.number][0]
            written[path.name] = written.get(path.name, 0) + block.stop - block.start
            write(self, block)

        def counting_exchange(self, outgoing):
            sent.extend(len(data) for data in outgoing if isinstance(data, memoryview))
            return exchange(self, outgoing)

        writer.FileWriter.write_block, Group.exchange = counting_write, counting_exchange
        zero2hf.convert(ON_THIS_NODE, out, raw=True, distributed=True, max_shard_size="1KB")
        return written, sum(sent)

    (first, sent_first), (second, sent_second) = on_each(scatter(case.checkpoint, tmp_path, 2), work)
    total = sum(tensor.numel() for tensor in case.truth.values())
    assert not first.keys() & second.keys()
    assert sum(first.values()) + sum(second.values()) == total
    assert sum(first.values()) == pytest.approx(total / 2, rel=0.1)
    assert sent_first + sent_second == pytest.approx(2 * total / 2, rel=0.01)  # half the elements, 2 bytes each


def damage_bit(case):
    flip_bit(case.optimizer(1), master_span(case.optimizer(1))[0] + 8)


def damage_value(case):
    edit_torch_file(case.optimizer(1), lambda state: masters_of(state)[0].data[3].fill_(float("nan")))


@pytest.mark.parametrize(
    ("damage", "message"),
    [(damage_bit, "CRC"), (damage_value, "holds NaN"), (lambda case: case.optimizer(1).unlink(), "lacks rank 1 of 2")],
)
def test_damage_on_one_node_fails_every_process(case, tmp_path, out, damage, message):
    case = case("z3-bf16-w2")
    damage(case)
    folders = scatter(case.checkpoint, tmp_path, 2)
    for outcome in on_each(folders, lambda rank: zero2hf.convert(ON_THIS_NODE, out, raw=True, distributed=True)):
        assert isinstance(outcome, zero2hf.CheckpointError) and message in str(outcome)
    assert not out.exists()


@pytest.mark.parametrize(("victim", "fate"), [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, None)])
def test_a_dead_or_hung_process_fails_the_run_and_a_rerun_succeeds(case, tmp_path, out, victim, fate):
    case = case("z3-bf16-w2")

    def work(rank):
        if rank == victim:
            writer.FileWriter.write_block = lambda *_: (
                os.kill(os.getpid(), fate) if fate else (time.sleep(5), os._exit(1))
            )
        return zero2hf.convert(case.checkpoint, out, raw=True, distributed=True, max_shard_size="4KB")

    outcomes = on_each([tmp_path] * 2, work, timeout=60 if fate else 3)
    assert outcomes[victim] is None and "died or did not answer" in str(outcomes[1 - victim])
    assert not list(out.glob("model*"))
    zero2hf.convert(case.checkpoint, out, raw=True)
    assert sorted(os.listdir(out)) == ["model.safetensors", "zero2hf.json"]


def test_planning_may_outlast_the_timeout(case, tmp_path, out, monkeypatch):
    case, assemble = case("z3-bf16-w2"), ModelBuilder.build
    monkeypatch.setattr(ModelBuilder, "build", lambda *arguments: time.sleep(4) or assemble(*arguments))
    results = on_each([tmp_path] * 2, lambda rank: zero2hf.convert(case.checkpoint, out, raw=True, distributed=True), 3)
    assert [result.status for result in results] == ["converted"] * 2


def under_torchrun(*command):
    launcher = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher, *command],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ZERO2HF_TIMEOUT": "60"},
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_under_real_torchrun(case, tmp_path, out):
    case = case("trainer-z3")
    zero2hf.convert(case.checkpoint, tmp_path / "alone", max_shard_size="4KB")
    printed = under_torchrun("-m", "zero2hf", case.checkpoint, out, "--distributed", "--max-shard-size=4KB")
    assert printed.count("Converted") == 1 and contents(out) == contents(tmp_path / "alone")


@pytest.mark.parametrize("slow", [0, 1])
def test_a_process_may_start_the_next_call_before_another_has_left_the_last(tmp_path, slow):
    def twice(rank):
        answers = []
        for call in range(2):
            with joined() as group:
                answers.append(group.gather((call, rank)))
                time.sleep(rank == slow)
        return answers

    assert on_each([tmp_path] * 2, twice, timeout=20) == [[[(0, 0), (0, 1)], [(1, 0), (1, 1)]]] * 2


JOIN_IN_TURNS = """
import os, time
from zero2hf.engine.distributed.group import joined

for late in "0101":
    time.sleep(0.5 * (os.environ["RANK"] == late))
    with joined() as group:
        os.write(1, b"%d " % sum(group.gather(1)))
"""


def test_a_call_does_not_find_the_addresses_that_the_last_left_in_torchruns_store():
    assert under_torchrun("--no-python", sys.executable, "-c", JOIN_IN_TURNS).split() == ["2"] * 8


def test_the_program_can_make_its_own_process_group_afterwards(tmp_path):
    def work(rank):
        import torch.distributed as dist

        with joined() as group:
            group.gather(rank)
        dist.init_process_group("gloo")
        with joined() as group:
            return group.gather(rank)

    assert on_each([tmp_path] * 2, work, timeout=20) == [[0, 1]] * 2


def test_it_is_never_implied_and_needs_a_launcher(case, out, monkeypatch):
    case = case("z3-bf16-w2")
    with pytest.raises(zero2hf.UsageError, match="torchrun or srun"):
        zero2hf.convert(case.checkpoint, out, raw=True, distributed=True)
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert zero2hf.convert(case.checkpoint, out, raw=True).status == "converted"


COUNT_THREADS = """
from pathlib import Path
from zero2hf.engine.distributed.group import joined

def count():
    return sum("gloo_run" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))

with joined() as group:
    import torch.distributed.nn  # as transformers does; its default arguments hold on to the default group
    group.broadcast(1, 0)
    print(count())
print(count())
"""


def test_the_threads_that_carried_tensors_end_before_python_does():
    launcher = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    printed = subprocess.check_output([sys.executable, "-c", COUNT_THREADS], env=os.environ | launcher)
    during, after = map(int, printed.split())
    assert after < during
