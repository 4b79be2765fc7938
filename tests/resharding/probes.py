"""What a process records of its passes, and what tests then ask of the records."""

import json
from collections import Counter

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import zero2hf
from tests.support import assert_same, bits

PROCESSES = 4
_TO_HOST = {"cpu", "numpy", "tolist", "__array__", "frombuffer", "from_numpy", "tensor", "as_tensor"}
_WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class HostCalls(TorchFunctionMode):
    """Counts the calls that would move values between a GPU and the host."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in _TO_HOST:
            self.calls[func.__name__] += 1
        return func(*args, **kwargs or {})


class Operations(TorchDispatchMode):
    """Notes the operations for which the host would wait for a GPU, and the collectives."""

    def __init__(self):
        super().__init__()
        self.waits, self.collectives, self.buckets, self.received = [], [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if _WAITS & set(func.tags) or name in ("item", "is_nonzero"):
            self.waits.append(name)
        if func.namespace == "c10d":
            tensors = [t for each in args for t in (each if isinstance(each, list) else [each]) if torch.is_tensor(t)]
            self.collectives.append([name, *({(str(t.dtype), t.is_contiguous(), t.device.type) for t in tensors})])
        if name == "alltoall_base_":
            self.received += args[0].nbytes
            self.buckets += [args[0].nbytes, args[1].nbytes]
        return func(*args, **kwargs or {})


def outcome(action):
    try:
        action()
    except zero2hf.Error as error:
        return f"{type(error).__name__}: {error}"
    return None


def engine_for(tensors):
    """Tensors of the same kinds without a right value. The matrices are not contiguous."""
    blank = {name: torch.full(each.shape, torch.nan, dtype=each.dtype) for name, each in tensors.items()}
    return {name: each.mT.contiguous().mT if each.ndim > 1 else each for name, each in blank.items()}


def record(live, folder, when):
    found = {"shard": dict(live.shard()), "weights": dict(live.weights())}
    found["into"] = engine_for(found["shard"])
    live.into(found["into"].items())
    torch.save(found, folder / f"{when}_{dist.get_rank()}.pt")


def recorded(folder, when, process):
    return torch.load(folder / f"{when}_{process}.pt")


def traffic(live, own, folder, adapter=()):
    """Watch one pass in which each of a process's `own` tensors holds, as bits, which processes have its values."""
    contents = [None] * PROCESSES
    dist.all_gather_object(contents, {bits(each) for each in own})
    before = [each.clone() for each in (*own, *adapter)]
    for each, values in zip(own, before, strict=False):
        each.fill_(sum(1 << process for process, held in enumerate(contents) if bits(values) in held))
    for each in adapter:
        each.zero_()
    engine, counted = engine_for(dict(live.shard())), live.bytes_received
    # A tensor that is made without naming the parameters' device would land on the meta device, and fail.
    with torch.device("meta"), HostCalls() as host, Operations() as seen:
        live.into(engine)
    for each, values in zip((*own, *adapter), before, strict=True):
        each.copy_(values)
    marks = [(each.long(), each.itemsize) for each in engine.values() if each.ndim]
    lacked = sum(size * int(((mark > 0) & (mark & 1 << dist.get_rank() == 0)).sum()) for mark, size in marks)
    facts = {"lacked": lacked, "counted": live.bytes_received - counted, "host": host.calls}
    facts |= {name: getattr(seen, name) for name in ("waits", "collectives", "buckets", "received")}
    (folder / f"traffic_{dist.get_rank()}.json").write_text(json.dumps(facts))


def assert_lean_and_on_device(folder, bucket_size=4096, allowance=0):
    everyone = [json.loads((folder / f"traffic_{process}.json").read_text()) for process in range(PROCESSES)]
    for facts in everyone:
        assert facts["counted"] == facts["received"]
        lacked, received = facts["lacked"], facts["received"]
        assert lacked <= received <= 1.05 * lacked + allowance, (lacked, received)
        assert max(facts["buckets"]) <= bucket_size
        assert (len(facts["waits"]), facts["host"]) == (1, {})
        assert facts["collectives"] == everyone[0]["collectives"]
    reduction, exchange = ["allreduce_", ["torch.int64", True, "cpu"]], ["alltoall_base_", ["torch.uint8", True, "cpu"]]
    assert [each for each in everyone[0]["collectives"] if each != exchange] == [reduction]


def assert_shards_like_offline(folder, when, source, tp, pp=1, **options):
    offline = folder / f"offline_{when}"
    zero2hf.reshard(source, offline, format="vllm", tp=tp, pp=pp, **options)
    for process in range(PROCESSES):
        stage, rank = divmod(process % (tp * pp), tp)
        name = f"model-tp{tp}-" + (f"pp-{stage}-tp-{rank}" if pp > 1 else f"rank-{rank}")
        expected, found = load_file(offline / f"{name}-part-0.safetensors"), recorded(folder, when, process)
        assert_same(found["shard"], expected)
        assert_same(found["into"], expected)
