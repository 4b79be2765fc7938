"""Random lazy tensors, whose leaves lie in random processes, against plain torch. LIVE_DRAWS sets how many."""

import math
import os
from functools import partial

import torch

from tests.resharding.probes import PROCESSES, engine_for
from tests.support import bits
from tests.tensors.test_lazy_tensors import FLOATS, Maker
from zero2hf import tensors as lazily
from zero2hf.engine.distributed.group import joined
from zero2hf.engine.live.delivery import Delivery, Wave
from zero2hf.engine.live.holdings import Holdings
from zero2hf.engine.live.sources import Memory, Sources
from zero2hf.engine.live.transfers import Buckets, DeviceGroup, schedule

_BUCKET = 256


class InProcesses(Maker):
    def __init__(self, process):
        super().__init__(None, 0)
        self.holdings, self.memory = Holdings(process), Memory(torch.device("cpu"), {})

    def leaf(self, shape):
        dtype, name = self.random.choice(FLOATS), str(self.files)
        if self.random.random() < 0.1:
            return lazily.Constant(lazily.DType.of(dtype), shape, 0.3), torch.full(shape, 0.3, dtype=dtype)
        self.files += 1
        real = self.values(math.prod(shape), dtype).view(shape)
        holders = self.random.sample(range(PROCESSES), self.random.randint(1, 2))
        if self.holdings.process in holders:
            self.memory.own[name] = (engine_for({name: real})[name] if self.files % 2 else real.clone()).copy_(real)
        return self.holdings.add(holders, name, lazily.DType.of(dtype), tuple(shape)), real


def run_all():
    """The numbers of the draws that came out wrong."""
    with joined() as hosts:
        maker, devices = InProcesses(hosts.rank), DeviceGroup()
        lazy, real = zip(*(maker.tree() for _ in range(int(os.environ.get("LIVE_DRAWS", 300)))), strict=True)
        named = {str(number): each for number, each in enumerate(lazy)}
        sources, buckets = Sources(named, maker.holdings, 8), Buckets.on(maker.memory.device, _BUCKET)
        read = partial(sources.read, maker.memory)
        sources.make_room_for_fetches(maker.memory)
        found = engine_for(dict(enumerate(real)))
        fetched = dict(enumerate(maker.memory.fetched.values()))
        for moves, targets in ((sources.fetches(), fetched), (list(sources.moves(lazy, found)), found)):
            waves = [Wave((), rounds) for rounds in schedule([moves], hosts, _BUCKET)]
            Delivery(named, waves, devices, buckets, read).fill(targets)
        devices.close()
    return [number for number, each in found.items() if bits(each) != bits(real[number])]
