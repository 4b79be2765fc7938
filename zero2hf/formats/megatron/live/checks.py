"""The checks of a conversion, for weights in the memory of a running job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from zlib_ng import zlib_ng

from zero2hf.engine.blocks import storages_of
from zero2hf.errors import CheckpointError
from zero2hf.formats.megatron.live.job import Job, Replicas
from zero2hf.tensors import DType, Storage, lazy

_DIFFER = "Check that the optimizer step and its parameter gather have finished, or pass check_replicas=False."


def require_finite(name: str, flat: torch.Tensor, dtype: DType | None) -> None:
    if not flat.is_floating_point():
        return
    extremes = torch.stack(torch.aminmax(flat))
    if not extremes.isfinite().all():
        fault = "holds NaN or infinity: training may have diverged. Go back to an earlier step"
    elif dtype and not extremes.to(dtype.as_torch).isfinite().all():
        fault = f"holds {float(extremes.abs().max()):.6g}, which overflows {dtype}. Use a wider dtype"
    else:
        return
    raise CheckpointError(f"{name} {fault}, or pass allow_nonfinite=True.")


def checksum(flat: torch.Tensor) -> int:
    crc = 0
    for block in torch.split(flat, lazy.BLOCK_ELEMENTS):
        crc = zlib_ng.crc32(block.cpu().view(torch.uint8).numpy().data, crc)
    return crc


class ReplicaCheck:
    """Data-parallel replicas, what tensor and expert ranks each have whole, and a tied output must all be equal."""

    def __init__(self, job: Job, everyone: Sequence[Replicas]) -> None:
        self._sets = list(zip(everyone, job.storages, strict=True))
        self._pairs: list[tuple[str, Storage, Storage]] = []
        for name, used, other in job.state.copies:
            if (used.shape, used.dtype) != (other.shape, other.dtype):
                raise CheckpointError(f"{name} has different shapes or dtypes in different processes. Use one model.")
            self._pairs += [(name, *pair) for pair in zip(storages_of([used]), storages_of([other]), strict=True)]
        self.needed = {storage for _, *pair in self._pairs for storage in pair}
        self.needed.update(s for replicas, storages in self._sets if len(replicas.processes) > 1 for s in storages)

    def _differences(self, by_process: Sequence[Sequence[int | None]]) -> Iterable[tuple[str, object, object]]:
        crcs: dict[Storage, int | None] = {}
        for replicas, storages in self._sets:
            first, *others = replicas.processes
            crcs.update(zip(storages, by_process[first], strict=True))
            for process in others:
                odd = (s for s, crc in zip(storages, by_process[process], strict=True) if crc != crcs[s])
                yield from ((storage.name, storage.file.path, f"process {process}") for storage in odd)
        yield from ((name, a.file.path, b.file.path) for name, a, b in self._pairs if crcs[a] != crcs[b])

    def require_equal(self, by_process: Sequence[Sequence[int | None]]) -> None:
        """`by_process` has the checksum of each of a process's tensors that is `needed`."""
        for name, one, other in self._differences(by_process):
            raise CheckpointError(f"{name} differs between {one} and {other}. {_DIFFER}")
