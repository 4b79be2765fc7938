"""Joins the launcher's processes, and the few collectives that everything else is made of."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from zero2hf.errors import Error, UsageError

TIMEOUT_VARIABLE = "ZERO2HF_TIMEOUT"
_DEFAULT_TIMEOUT = 300.0
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Kept until Python exits. If rank 0 closed its store after a call, a faster rank's next call could join the old one.
_stores: dict[tuple[object, ...], tuple[Any, int, int]] = {}


class PeerLost(Error):
    """Another process died or did not answer."""


def _peer_lost(cause: Exception) -> PeerLost:
    return PeerLost(
        f"A process of this run died or did not answer in time ({str(cause).strip()[:200]}). Nothing was "
        f"published. See that process's log, or raise {TIMEOUT_VARIABLE} (seconds), and run again."
    )


def timeout_seconds() -> float:
    try:
        return float(os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT))
    except ValueError as error:
        raise UsageError(f"{TIMEOUT_VARIABLE} is not a number. Set it to a number of seconds.") from error


def _first_slurm_host() -> str:
    """The address of the node that `srun` starts task 0 on. Its name in SLURM need not resolve."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "localhost")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    with suppress(OSError, subprocess.SubprocessError):
        node = subprocess.run(["scontrol", "show", "node", first], capture_output=True, text=True, timeout=60)
        if address := re.search(r"\bNodeAddr=(\S+)", node.stdout):
            return address[1]
    return first


def _rendezvous() -> dict[str, Any]:
    env = os.environ
    if all(name in env for name in _LAUNCHER_VARIABLES):
        return {"url": "env://"}
    if "SLURM_PROCID" in env and "SLURM_STEP_NUM_TASKS" in env:
        # Below the ephemeral range, and different for steps that share a node.
        port = 20000 + (97 * int(env.get("SLURM_JOB_ID", 0)) + int(env.get("SLURM_STEP_ID", 0))) % 9000
        address = f"tcp://{env.get('MASTER_ADDR') or _first_slurm_host()}:{env.get('MASTER_PORT', port)}"
        return {"url": address, "rank": int(env["SLURM_PROCID"]), "world_size": int(env["SLURM_STEP_NUM_TASKS"])}
    raise UsageError("--distributed needs a launcher. Start zero2hf with torchrun or srun, or leave the option out.")


def _init_default_group(timeout: timedelta) -> None:
    job = (os.getpid(), *map(os.environ.get, _LAUNCHER_VARIABLES))
    if job not in _stores:
        _stores[job] = next(rendezvous(**_rendezvous(), timeout=timeout))
    store, rank, size = _stores[job]
    store.set_timeout(timeout)
    # Each call has keys of its own, since the store still holds the addresses that gloo had in the last.
    call = store.add(f"zero2hf/calls/{rank}", 1)
    store = dist.PrefixStore(f"zero2hf/{call}", store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


class Group:
    """The collectives. All processes make the same calls in the same order, one thread at a time."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.rank, self.size = dist.get_rank(handle), dist.get_world_size(handle)
        self._lost: PeerLost | None = None

    def close(self) -> None:
        """End gloo's threads. One that lets go of a tensor while Python exits would abort the process."""
        if dist.is_initialized():  # or the program has destroyed all groups
            dist.destroy_process_group(self._handle)
        del self._handle

    @contextmanager
    def _collective(self) -> Iterator[None]:
        if self._lost:  # after one failure the processes are out of step for good
            raise self._lost
        try:
            yield
        except RuntimeError as error:
            self._lost = _peer_lost(error)
            raise self._lost from error

    def exchange(self, outgoing: Sequence[bytes | memoryview]) -> list[memoryview]:
        """Send `outgoing[r]` to each process `r`, and return what each sent here."""
        lengths = [len(data) for data in outgoing]
        sent = torch.frombuffer(bytearray().join([*outgoing, b"\0"]), dtype=torch.uint8)[:-1]
        with self._collective():
            sizes = torch.empty(self.size, dtype=torch.int64, device="cpu")
            dist.all_to_all_single(sizes, torch.tensor(lengths, device="cpu"), group=self._handle)
            received = torch.empty(int(sizes.sum()), dtype=torch.uint8, device="cpu")
            dist.all_to_all_single(received, sent, sizes.tolist(), lengths, group=self._handle)
        return [part.numpy().data for part in torch.split(received, sizes.tolist())]

    def exchange_objects(self, outgoing: Sequence[Any]) -> list[Any]:
        """`exchange` for objects. Plans hold closures, hence cloudpickle; it passes only within this run."""
        pickled = {id(value): value for value in outgoing}
        pickled = {key: cloudpickle.dumps(value) for key, value in pickled.items()}
        return [cloudpickle.loads(data) for data in self.exchange([pickled[id(value)] for value in outgoing])]

    def gather(self, value: Any) -> list[Any]:
        return self.exchange_objects([value] * self.size)

    def broadcast(self, value: Any, source: int) -> Any:
        with self._collective():
            data = cloudpickle.dumps(value) if self.rank == source else b""
            size = torch.tensor([len(data)], device="cpu")
            dist.broadcast(size, source, group=self._handle)
            buffer = bytearray(data) or bytearray(int(size))
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, group=self._handle)
        return value if self.rank == source else cloudpickle.loads(buffer)


@contextmanager
def joined() -> Iterator[Group]:
    """Join the launcher's processes, or those of the program's own process group if it has one."""
    timeout, own = timedelta(seconds=timeout_seconds()), not dist.is_initialized()
    try:
        if own:
            _init_default_group(timeout)
        # Never the default group: modules that are imported later keep that alive, and its threads with it.
        group = Group(dist.new_group(backend="gloo", timeout=timeout))
    except RuntimeError as error:
        raise _peer_lost(error) from error
    try:
        yield group
    finally:
        group.close()
        if own:
            dist.destroy_process_group()
