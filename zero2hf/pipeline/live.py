"""One process's side of `LiveResharding`: the plan, made once, and each pass over the weights."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Hashable, Sequence
from contextlib import ExitStack
from enum import Enum
from functools import cached_property, partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zero2hf.core.model import Model
from zero2hf.engine.distributed.group import Group, joined
from zero2hf.engine.distributed.rounds import shareable
from zero2hf.engine.live.checks import Checks
from zero2hf.engine.live.delivery import Delivery, Wave
from zero2hf.engine.live.destinations import Destinations, named_tensors
from zero2hf.engine.live.holdings import Holdings
from zero2hf.engine.live.sources import Memory, Sources
from zero2hf.engine.live.transfers import ALIGNMENT, Buckets, DeviceGroup, schedule
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import read_json
from zero2hf.formats import live_source_classes, target_class
from zero2hf.formats.base import Named
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.models import hub
from zero2hf.models.running import Config, RunningModel
from zero2hf.models.whole_model import without_tied_copies
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, Options
from zero2hf.tensors import LazyTensor
from zero2hf.text import some
from zero2hf.transforms import cast_model

_Outcome = TypeVar("_Outcome")
_MERGE_BYTES = 16  # for each element of a block, in float32: itself, its update, their sum, and the block before


class _Call(Enum):
    SHARD = "shard()"
    WEIGHTS = "weights()"
    INTO = "into()"
    INTO_LOADED = "into() with the names of a transformers model"


def _all_or_none(group: Group, work: Callable[[], _Outcome]) -> _Outcome:
    """So that no process waits for one that has given up."""
    try:
        result = work()
    except Exception as error:
        group.gather(shareable(error))
        raise
    if failure := next(filter(None, group.gather(None)), None):
        raise failure
    return result


def _config_of(config: Any) -> Config:
    if hasattr(config, "to_dict"):
        return config.to_dict(), Path("the config")
    if not isinstance(config, (str, os.PathLike)):
        raise UsageError(f"config cannot be a {type(config).__name__}. Give a transformers config, folder or Hub id.")
    origin = hub.config_file(os.fspath(config))
    return read_json(origin), origin


def _running(model: Any, options: Options) -> RunningModel:
    for source in live_source_classes():
        if source.detect(model):
            running: RunningModel = source(model, options)
            return running
    raise ModelError(
        f"The model is a {type(model).__name__}, and neither megatron-core's GPTModel, nor sharded by FSDP2, nor a "
        "ZeRO-3 engine. Pass one of those; of a multimodal Megatron model, its language_model."
    )


def _reachable(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"The device '{device}' cannot be used: {error}. Give another, or leave it out.") from error


def _runs(tensors: Sequence[LazyTensor], most_bytes: int) -> list[list[int]]:
    """The tensors' numbers, in runs that fit `most_bytes` or are one tensor."""
    runs: list[list[int]] = []
    left = -1
    for number, tensor in enumerate(tensors):
        if tensor.nbytes > left:
            runs.append([])
            left = most_bytes
        runs[-1].append(number)
        left -= tensor.nbytes
    return runs


class Session:
    """Plans travel as objects over gloo. Weights and verdicts travel as tensors over the job's own back end."""

    def __init__(self, model: Any, config: Any, request: Callable[[], Options], rank: int | None, check: bool) -> None:
        if not dist.is_initialized():
            raise UsageError("Live resharding runs inside a job. Call torch.distributed.init_process_group first.")
        with ExitStack() as stack, ExitStack() as on_request:
            self._hosts = hosts = stack.enter_context(joined())
            self._devices = DeviceGroup()
            # Ending an NCCL group may wait for the other processes, so that never happens unasked.
            (on_request if self._devices.accelerator else stack).callback(self._devices.close)
            given = _all_or_none(hosts, request)
            self._running = _all_or_none(hosts, lambda: _running(model, given))
            has_layout = given.layout != LayoutRequest()
            shared = type(self._running), given.source, given.model, given.general.bucket_size, check, has_layout
            if any(each != shared for each in hosts.gather(shared)):
                raise UsageError("The processes gave different options or kinds of model. Give the same in all.")
            descriptions = hosts.gather(self._running.description)
            _all_or_none(hosts, lambda: self._plan(descriptions, config, given, rank, check))
            self._fetching = next(schedule([self._sources.fetches()], hosts, self._bucket_size))
            self._waves: dict[_Call, list[Wave]] = {}
            on_request.callback(weakref.finalize(self, stack.pop_all().close))
            self.close = on_request.pop_all().close

    def _plan(self, descriptions: list[Any], config: Any, given: Options, rank: int | None, check: bool) -> None:
        self._bucket_size = given.general.bucket_size // ALIGNMENT * ALIGNMENT
        if self._bucket_size < (least := 16 * ALIGNMENT * self._hosts.size):
            raise UsageError(f"bucket_size is too small for {self._hosts.size} processes. Give {least} bytes or more.")
        self._holdings = holdings = Holdings(self._hosts.rank)
        self._options, notes = given.model, Notes(given.general.quiet or holdings.process > 0)
        found = None if config is None else _config_of(config)
        self._model = model = cast_model(self._running.to_model(descriptions, holdings, found, given.model, notes))
        if model.extras.values:
            notes.warn(f"Left out, as no part of the model: {some(model.extras.values)}.")
        assert model.weights
        self._whole = dict(model.weights.values)
        self._shard = None if given.layout == LayoutRequest() else self._own_shard(model, given.layout, rank)
        self._ties = model.skeleton.ties if isinstance(model.skeleton, Skeleton) else []
        self._new_checks = partial(Checks, self._hosts, holdings.replicas if check else [], model.dtype)
        self._sources = Sources(self._whole, holdings, self._bucket_size // _MERGE_BYTES)

    def _own_shard(self, model: Model, request: LayoutRequest, rank: int | None) -> Named:
        ranks, hosts = target_class("vllm").ranks(model, request, self._options), self._hosts
        if rank is None and hosts.size % len(ranks):
            raise UsageError(
                f"The job's {hosts.size} processes do not make whole engines of {len(ranks)} ranks. "
                "Change tp or pp, or say with rank= which shard each process is to get."
            )
        if rank is not None and rank not in range(len(ranks)):
            raise UsageError(f"rank cannot be {rank}. Give stage * tp + tp_rank, which is below {len(ranks)}.")
        return ranks[hosts.rank % len(ranks) if rank is None else rank]()

    @property
    def bytes_received(self) -> int:
        return self._devices.bytes_received

    @cached_property
    def _as_loaded(self) -> Named:
        """As a transformers model holds them, which fuses the experts that its files keep apart."""
        skeleton = self._model.skeleton
        if not isinstance(skeleton, Skeleton):
            return self._whole
        return without_tied_copies(skeleton.as_loaded(self._whole), skeleton)

    def _tensors_for(self, call: _Call) -> Named:
        if call is _Call.SHARD and self._shard is None:
            raise UsageError("shard() needs an inference layout. Pass tp= when planning, or call weights().")
        if call is _Call.INTO_LOADED:
            return self._as_loaded
        return self._whole if call is _Call.WEIGHTS or self._shard is None else self._shard

    def _waves_for(self, call: _Call, tensors: Named) -> list[Wave]:
        """Where all targets exist from the start, all is one wave, and every pair of processes is busy at once."""
        if call not in self._waves:
            planned, is_new = list(tensors.values()), call in (_Call.SHARD, _Call.WEIGHTS)
            runs = _runs(planned, self._bucket_size) if is_new else [list(range(len(planned)))]
            moves = _all_or_none(self._hosts, lambda: [list(self._sources.moves(planned, run)) for run in runs])
            rounds = schedule(moves, self._hosts, self._bucket_size)
            self._waves[call] = [Wave(*pair) for pair in zip_longest(runs, rounds, fillvalue=())]
        return self._waves[call]

    def _look_at_values(self, checks: Checks, memory: Memory, buckets: Buckets) -> None:
        checks.note_sums(memory.own, buckets)
        if self._options.allow_nonfinite:
            return
        for name, tensor in memory.own.items():
            if name not in self._holdings.buffers:
                checks.note_extremes(name, tensor)
        for block, name in self._sources.computed.items():  # made twice, since finite inputs may overflow
            checks.note_extremes(f"The merged {name}", self._sources.read(memory, block))

    def _take_in(self, checks: Checks) -> Memory:
        memory = Memory(self._devices.device_for([]), {})
        with checks.noting():
            found = self._running.tensors()
            memory.device = self._devices.device_for(list(found.values()))
            memory.own = self._holdings.as_planned(found, memory.device)
            self._sources.make_room_for_fetches(memory)
        return memory

    def _read(self, memory: Memory, source: Hashable) -> torch.Tensor:
        """Through this, a pass keeps its session, and so its groups, alive."""
        return self._sources.read(memory, source)

    def _checked(self, call: _Call, checks: Checks, memory: Memory) -> Delivery:
        """Whatever has failed in this process, it takes part in the same collectives as the others."""
        with checks.noting():
            tensors = self._tensors_for(call)
        buckets, read = Buckets.on(memory.device, self._bucket_size), partial(self._read, memory)
        for each in self._fetching:
            each.send(self._devices, buckets, None if checks.error else read, {})
            each.unpack(buckets, dict(enumerate(memory.fetched.values())))
        if not checks.error:
            with checks.noting():
                self._look_at_values(checks, memory, buckets)
        checks.conclude(call, memory.device, self._devices)
        return Delivery(tensors, self._waves_for(call, tensors), self._devices, buckets, read)

    def into(self, given: Any) -> None:
        checks, call = self._new_checks(), _Call.INTO
        memory = self._take_in(checks)
        with checks.noting():
            given = named_tensors(given)
            if self._shard is None and given.keys() - self._whole.keys() - {*chain(*self._ties)}:
                call = _Call.INTO_LOADED
            destinations = Destinations(given, self._tensors_for(call), self._ties, memory.device, memory.own.values())
        self._checked(call, checks, memory).fill(destinations.targets)
        destinations.fill_twins()

    def deliver(self, whole: bool, device: torch.device | str | None) -> Generator[Any, None, None]:
        checks = self._new_checks()
        with checks.noting():
            device = device and _reachable(device)
        delivery = self._checked(_Call.WEIGHTS if whole else _Call.SHARD, checks, self._take_in(checks))
        tensors = delivery.new_tensors(device)
        next(tensors)  # from here on, closing it still serves the other processes
        return tensors
