"""Runs the rounds of a pass whose checks have passed in every process."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch

from zero2hf.engine.distributed.group import PeerLost
from zero2hf.engine.live.transfers import Buckets, DeviceGroup, Read, Round, Targets
from zero2hf.tensors import LazyTensor


class Wave(NamedTuple):
    """Rounds, and the numbers of the tensors that they fill in this process."""

    numbers: Sequence[int]
    rounds: Sequence[Round]


class Delivery:
    def __init__(
        self, tensors: Mapping[str, LazyTensor], waves: Sequence[Wave], group: DeviceGroup, buckets: Buckets, read: Read
    ) -> None:
        self._planned, self._waves = list(tensors.items()), waves
        self._group, self._buckets, self._read = group, buckets, read
        self._pending = deque(each for wave in waves for each in wave.rounds)

    @contextmanager
    def _serving_to_the_end(self) -> Iterator[None]:
        """If this process stops early, the others still need what it holds."""
        try:
            yield
        except (GeneratorExit, Exception):
            with suppress(PeerLost):
                for each in self._pending:
                    each.send(self._group, self._buckets, self._read, {})
            raise

    def _run(self, wave: Wave, targets: Targets) -> None:
        for each in wave.rounds:
            each.send(self._group, self._buckets, self._read, targets)
            self._pending.popleft()
            each.unpack(self._buckets, targets)

    def fill(self, targets: Targets) -> None:
        with self._serving_to_the_end():
            for wave in self._waves:
                self._run(wave, targets)

    def new_tensors(self, device: torch.device | str | None) -> Generator[tuple[str, torch.Tensor] | None, None, None]:
        """Yield each tensor, but first `None`: a generator that was never started cannot act on being closed."""
        own = self._buckets.incoming.device
        with self._serving_to_the_end():
            yield None
            for wave in self._waves:
                targets = {}
                for number in wave.numbers:
                    _, tensor = self._planned[number]
                    targets[number] = torch.empty(tensor.shape, dtype=tensor.dtype.as_torch, device=own)
                self._run(wave, targets)
                for number in wave.numbers:
                    yield self._planned[number][0], targets.pop(number).to(device or own)
