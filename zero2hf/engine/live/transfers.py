"""Moves boxes between processes, in rounds of one all-to-all whose two buffers have a bounded size."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from zero2hf.engine.distributed.group import Group, timeout_seconds
from zero2hf.engine.live.boxes import Box, copy_box
from zero2hf.tensors import DType, contiguous_strides

ALIGNMENT = 16  # of each process's part of a bucket, so that it can be viewed as any dtype
Read = Callable[[Hashable], torch.Tensor]  # gives the tensor of a `Move.source`
Targets = Mapping[int, torch.Tensor]  # by number; what is meant for another number is dropped


class DeviceGroup(Group):
    """All processes on the job's own back end. It is given only contiguous uint8 and int64 tensors, as NCCL needs."""

    def __init__(self) -> None:
        super().__init__(dist.new_group(timeout=timedelta(seconds=timeout_seconds())))
        self.bytes_received = 0
        backends = dict(pair.split(":") for pair in dist.get_backend_config(self._handle).split(","))
        kinds = (kind for kind, backend in backends.items() if kind != "cpu" and backend != "gloo")
        self.accelerator = next((kind for kind in kinds if torch.get_device_module(kind).is_available()), None)

    def device_for(self, tensors: Sequence[torch.Tensor]) -> torch.device:
        """NCCL and its like work on the current device. gloo follows the tensors."""
        if self.accelerator:
            return torch.device(self.accelerator, torch.get_device_module(self.accelerator).current_device())
        return next((each.device for each in tensors if not (each.is_cpu or each.is_meta)), torch.device("cpu"))

    def all_to_all(self, buckets: Buckets, sent: list[int], received: list[int]) -> None:
        outgoing, incoming = buckets.outgoing[: sum(sent)], buckets.incoming[: sum(received)]
        with self._collective():
            dist.all_to_all_single(incoming, outgoing, received, sent, group=self._handle)
        self.bytes_received += len(incoming)

    def keep_greatest(self, values: torch.Tensor) -> None:
        with self._collective():
            dist.all_reduce(values, dist.ReduceOp.MAX, group=self._handle)


class Buckets(NamedTuple):
    outgoing: torch.Tensor
    incoming: torch.Tensor

    @staticmethod
    def on(device: torch.device, nbytes: int) -> Buckets:
        with torch.inference_mode(False):  # gloo writes from threads of its own
            return Buckets(*(torch.empty(nbytes, dtype=torch.uint8, device=device) for _ in range(2)))


class Move(NamedTuple):
    """A box that a process wants."""

    holder: int
    source: Hashable  # what the holder calls the tensor
    target: int  # the number of the tensor that it goes into
    box: Box
    dtype: DType  # of the source
    roundings: tuple[DType, ...] = ()

    @property
    def travels_as(self) -> DType:
        """The holder rounds, and the receiver widens."""
        return (self.dtype, *self.roundings)[-1]

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.travels_as.itemsize


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class _Copy(NamedTuple):
    """A box of one of this process's sources, which goes into a target or else into the outgoing bucket."""

    target: int | None
    box: Box
    dtype: torch.dtype  # in the bucket
    roundings: tuple[DType, ...]


class Round(NamedTuple):
    copies: dict[Hashable, list[_Copy]]  # by source, so that a computed one is made once
    sent: list[int]  # bytes, by process
    received: list[int]
    arrivals: list[tuple[int, Box, torch.dtype]]  # from the incoming bucket
    is_collective: bool  # some process sends something

    def send(self, group: DeviceGroup, buckets: Buckets, read: Read | None, targets: Targets) -> None:
        """A process without `read` only takes part. Without `targets` it still serves the others."""
        with torch.inference_mode():  # which also lets an engine's inference tensors be written
            for key, copies in self.copies.items():
                source = read(key) if read else None
                for number, box, dtype, roundings in copies:
                    target = buckets.outgoing.view(dtype) if number is None else targets.get(number)
                    if source is not None and target is not None:
                        copy_box(source, target, box, roundings)
        if self.is_collective:
            group.all_to_all(buckets, self.sent, self.received)

    def unpack(self, buckets: Buckets, targets: Targets) -> None:
        with torch.inference_mode():
            for number, box, dtype in self.arrivals:
                if (target := targets.get(number)) is not None:
                    copy_box(buckets.incoming.view(dtype), target, box)


def _dealt(moves: Sequence[Move], rounds: int) -> list[tuple[int, list[tuple[Move, int]]]]:
    """What one process wants of another, in equal shares: each round's bytes, and its moves with their offsets."""
    total = _aligned(sum(move.nbytes for move in moves))
    share = _aligned(-(-total // rounds))
    dealt: list[list[tuple[Move, int]]] = [[] for _ in range(rounds)]
    position = 0
    for move in sorted(moves, key=lambda move: -move.travels_as.itemsize):  # which aligns each without padding
        itemsize, numel, done = move.travels_as.itemsize, move.box.numel, 0
        while done < numel:
            number, offset = divmod(position + done * itemsize, share)
            stop = min(numel, done + (share - offset) // itemsize)
            for box in move.box.span(done, stop):
                dealt[number].append((move._replace(box=box), offset))
                offset += box.numel * itemsize
            done = stop
        position += move.nbytes
    return [(min(max(total - number * share, 0), share), each) for number, each in enumerate(dealt)]


def _from_bucket(box: Box, offset: int, dtype: DType) -> Box:
    return box.with_source(offset // dtype.itemsize, contiguous_strides(box.shape))


def _rounds(
    wanted: Sequence[Sequence[Move]], asked: Sequence[Sequence[Move]], rank: int, count: int, is_collective: bool
) -> list[Round]:
    """`wanted` is by holder, and `asked` by receiver. Both sides of a pair cut its moves alike."""
    rounds = [Round({}, [], [], [], is_collective) for _ in range(count)]
    for process, (incoming, outgoing) in enumerate(zip(wanted, asked, strict=True)):
        is_other = process != rank
        for each, (nbytes, moves) in zip(rounds, _dealt(outgoing if is_other else incoming, count), strict=True):
            start = sum(each.sent) if moves else 0
            for move, offset in moves:
                dtype = move.travels_as
                box = _from_bucket(move.box.flipped(), start + offset, dtype).flipped() if is_other else move.box
                copy = _Copy(None if is_other else move.target, box, dtype.as_torch, move.roundings)
                each.copies.setdefault(move.source, []).append(copy)
            each.sent.append(nbytes * is_other)
        for each, (nbytes, moves) in zip(rounds, _dealt(incoming if is_other else (), count), strict=True):
            start = sum(each.received) if moves else 0
            for move, offset in moves:
                dtype = move.travels_as
                each.arrivals.append((move.target, _from_bucket(move.box, start + offset, dtype), dtype.as_torch))
            each.received.append(nbytes)
    return rounds


def schedule(waves: Sequence[Sequence[Move]], group: Group, bucket_size: int) -> Iterator[list[Round]]:
    """The rounds of each wave of moves. All processes ask at once, and all get as many waves and rounds."""
    processes = range(group.size)
    wanted: list[list[list[Move]]] = [[[] for _ in processes] for _ in range(max(group.gather(len(waves))))]
    for by_holder, moves in zip(wanted, waves, strict=False):
        for move in moves:
            by_holder[move.holder].append(move)
    requests = [[wave[holder] if holder != group.rank else [] for wave in wanted] for holder in processes]
    asked = list(zip(*group.exchange_objects(requests), strict=True))

    def nbytes(by_process: Sequence[Sequence[Move]]) -> int:
        return sum(move.nbytes for process in processes if process != group.rank for move in by_process[process])

    loads = group.gather([max(map(nbytes, pair)) for pair in zip(wanted, asked, strict=True)])
    room = bucket_size - 2 * ALIGNMENT * group.size  # each pair's total and share are rounded up
    for incoming, outgoing, *load in zip(wanted, asked, *loads, strict=True):
        yield _rounds(incoming, outgoing, group.rank, max(1, -(-max(load) // room)), any(load))
