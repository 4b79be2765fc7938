"""The checks before a pass. They run on the device, and all processes learn the outcome by reading one number."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

import torch

from zero2hf.engine.distributed.group import Group
from zero2hf.engine.distributed.rounds import shareable
from zero2hf.engine.live.holdings import Held
from zero2hf.engine.live.transfers import Buckets, DeviceGroup
from zero2hf.errors import CheckpointError, Error, UsageError
from zero2hf.tensors import DType

_MOST_WORDS = 2**22
_ODD = (0x2545_F491_4F6C_DD1D, 0x5851_F42D_4C95_7F2D)  # multipliers that spread bits well
_DIFFER = "Check that the optimizer step and its parameter gather have finished, or pass check_replicas=False."


def checksums(tensors: Mapping[str, torch.Tensor], scratch: Buckets) -> dict[str, torch.Tensor]:
    """Each tensor's 32-bit words times a key for each position, summed modulo 2**64.

    Unlike a CRC it is a few tensor operations, and unlike a plain sum it notices values that trade places.
    """
    longest = max((tensor.nbytes for tensor in tensors.values()), default=0)
    most = min(len(scratch.outgoing) // 12, _MOST_WORDS)
    room = min(most, longest // 4 + 1)
    wide, keys = (bucket[: 8 * room].view(torch.int64) for bucket in scratch)
    packed = scratch.outgoing[8 * room : 12 * room]
    torch.arange(1, room + 1, out=keys, device=keys.device)
    for multiplier in _ODD:
        keys.mul_(multiplier).bitwise_xor_(torch.bitwise_right_shift(keys, 29, out=wide))
    keys.bitwise_or_(1)

    sums = {}
    for name, tensor in tensors.items():
        sums[name] = total = keys.new_zeros(())
        data = tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
        for block in torch.split(data, 4 * most) if len(data) else ():
            words = -(-len(block) // 4)
            if len(block) % 4 or block.storage_offset() % 4:
                packed[4 * words - 4 : 4 * words].zero_()
                packed[: len(block)].copy_(block)
                block = packed[: 4 * words]
            total.mul_(_ODD[0]).add_(wide[:words].copy_(block.view(torch.int32)).mul_(keys[:words]).sum())
    return sums


class _Report(NamedTuple):
    """What one process found, for the message."""

    call: str
    error: Error | None
    sums: dict[str, int]


class Checks:
    """One pass's findings in this process, and then the verdict of all."""

    def __init__(self, hosts: Group, replicas: Sequence[Sequence[Held]], dtype: DType) -> None:
        """`replicas` are the sets of tensors that must be equal. Values must be finite in `dtype`."""
        self._hosts, self._replicas, self._dtype = hosts, replicas, dtype
        self._rows = {
            held.name: row for row, each in enumerate(replicas) for held in each if held.process == hosts.rank
        }
        self._extremes: list[tuple[str, Sequence[torch.Tensor]]] = []
        self._sums: dict[str, torch.Tensor] = {}
        self.error: Exception | None = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Keep the first failure for the verdict, so that the others hear of it."""
        try:
            yield
        except Exception as error:
            self.error = self.error or error

    def note_extremes(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.numel() and DType.of(tensor.dtype).castable:
            self._extremes.append((name, torch.aminmax(tensor)))

    def note_sums(self, tensors: Mapping[str, torch.Tensor], scratch: Buckets) -> None:
        if self._rows:
            self._sums = checksums({name: tensors[name] for name in self._rows}, scratch)

    def conclude(self, call: Enum, device: torch.device, devices: DeviceGroup) -> None:
        """Return in every process, or raise the same error in all. All must have made the same `call`."""
        # What must agree is written beside its complement: the two maxima are then complements only if it does.
        with torch.inference_mode(False):
            table = torch.full((len(self._replicas) + 2, 2), -(2**63), dtype=torch.int64, device=device)
        for name, total in self._sums.items():
            row = table[self._rows[name]]
            torch.maximum(row, torch.stack([total, ~total]), out=row)
        number = list(type(call)).index(call)
        table[-2, 0].fill_(number)
        table[-2, 1].fill_(~number)
        table[-1, 0].fill_(self.error is not None)
        table[-1, 1].fill_(~0)
        if self._extremes:
            extremes = torch.stack([value for _, pair in self._extremes for value in pair])
            table[-1, 0].add_(~extremes.to(self._dtype.as_torch).isfinite().all())
        devices.keep_greatest(table)
        if (table[:, 0] != ~table[:, 1]).any():  # the one time that the host waits for the device
            error = shareable(self.error) if self.error else self._nonfinite()
            sums = {name: int(total) for name, total in self._sums.items()}
            raise self._explained(self._hosts.gather(_Report(call.value, error, sums))) from self.error

    def _nonfinite(self) -> Error | None:
        for name, pair in self._extremes:
            extremes = torch.stack(list(pair))
            if not extremes.isfinite().all():
                fault = "holds NaN or infinity: training may have diverged. Go back to an earlier step"
            elif not extremes.to(self._dtype.as_torch).isfinite().all():
                fault = f"holds {float(extremes.abs().max()):.6g}, which overflows {self._dtype}. Use a wider dtype"
            else:
                continue
            return CheckpointError(f"{name} in process {self._hosts.rank} {fault}, or pass allow_nonfinite=True.")
        return None

    def _explained(self, reports: Sequence[_Report]) -> Error:
        for process, (_, error, _) in enumerate(reports):
            if error:
                where = f"process {process}"
                return error if where in str(error) else type(error)(f"{error} (Found in {where}.)")
        if len(calls := sorted({report.call for report in reports})) > 1:
            return UsageError(f"Some processes called {calls[0]} and others {calls[1]}. Call the same in all.")
        one, other = next(
            (first, held)
            for first, *others in self._replicas
            for held in others
            if reports[held.process].sums.get(held.name) != reports[first.process].sums.get(first.name)
        )
        there = f"process {other.process}" + (f", as {other.name}" if other.name != one.name else "")
        return CheckpointError(f"{one.name} differs between process {one.process} and {there}. {_DIFFER}")
