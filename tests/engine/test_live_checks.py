"""What the jobs in tests/resharding cannot show: any alignment of a checksum's input, and a second device."""

from itertools import combinations

import pytest
import torch

from zero2hf.engine.live.checks import checksums
from zero2hf.engine.live.holdings import Holdings
from zero2hf.engine.live.transfers import Buckets
from zero2hf.errors import ModelError
from zero2hf.tensors import FLOAT32


def checksum(tensor):
    return int(checksums({"x": tensor}, Buckets.on(tensor.device, 48))["x"])  # in blocks of 16 bytes


def test_a_checksum_goes_by_values_and_their_places():
    values = torch.arange(1, 22).bfloat16()
    assert checksum(torch.cat([values[:1], values])[1:]) == checksum(values)
    assert checksum(torch.stack([values, -values], 1)[:, 0]) == checksum(values)
    changed = [values]
    for pair in map(list, combinations(range(len(values)), 2)):
        swapped, negated = values.clone(), values.clone()
        swapped[pair], negated[pair] = values[pair[::-1]], -values[pair]
        changed += [swapped, negated]
    assert len(set(map(checksum, changed))) == len(changed)


def test_a_parameter_on_the_host_is_refused_in_a_job_on_gpus():
    holdings = Holdings(0)
    holdings.add([0], "weight", FLOAT32, (2,))
    with pytest.raises(ModelError, match="weight is on cpu, and the job's collectives run on cuda:0"):
        holdings.as_planned({"weight": torch.ones(2)}, torch.device("cuda", 0))
