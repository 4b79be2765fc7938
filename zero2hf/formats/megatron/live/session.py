"""One process's side of `LiveResharding`: the plan, made once, and each pass over the weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from zero2hf.core.model import Model
from zero2hf.engine.distributed.group import Group, joined
from zero2hf.engine.distributed.live import Delivery, MemoryReader
from zero2hf.engine.distributed.rounds import shareable
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import read_json
from zero2hf.formats.base import Named, Target
from zero2hf.formats.megatron.families.to_hf import translate
from zero2hf.formats.megatron.live.replicas import ReplicaCheck, Replicas, checksum, read_processes, require_finite
from zero2hf.formats.megatron.live.running import RunningModel
from zero2hf.formats.megatron.vocabulary import DIVISOR, Config
from zero2hf.models import hub
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, Options
from zero2hf.text import some
from zero2hf.transforms import cast_model

_Outcome = TypeVar("_Outcome")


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
        return Config(config.to_dict(), Path("the config"))
    if not isinstance(config, (str, os.PathLike)):
        raise UsageError(f"config cannot be a {type(config).__name__}. Give a transformers config, folder or Hub id.")
    origin = hub.config_file(os.fspath(config))
    return Config(read_json(origin), origin)


def _everyone(group: Group, model: RunningModel) -> list[Replicas]:
    by_position: dict[object, list[int]] = {}
    for process, position in enumerate(group.gather(model.position)):
        by_position.setdefault(position, []).append(process)
    chunks = group.gather(model.chunks if by_position[model.position][0] == group.rank else None)
    return [Replicas(processes, chunks[processes[0]]) for processes in by_position.values()]


class Session:
    """`engine` is the format whose ranks `shard` gives."""

    def __init__(
        self,
        model: Any,
        config: Any,
        engine: type[Target[Any]],
        request: Callable[[], Options],
        rank: int | None,
        check: bool,
    ) -> None:
        self._engine = engine
        if not dist.is_initialized():
            raise UsageError("Live resharding runs inside a job. Call torch.distributed.init_process_group first.")
        with ExitStack() as stack:
            self._group = group = stack.enter_context(joined())
            self._model = _all_or_none(group, lambda: RunningModel(model))
            everyone = _everyone(group, self._model)
            _all_or_none(group, lambda: self._plan(everyone, config, request(), rank, check))
            if len(set(group.gather((check, self._shard is None)))) > 1:
                raise UsageError("Only some processes gave a layout or check_replicas. Give the same in all.")
            self._deliveries: dict[bool, Delivery] = {}
            self.close = stack.pop_all().close

    def _plan(self, everyone: list[Replicas], config: Any, given: Options, rank: int | None, check: bool) -> None:
        process, options = self._group.rank, given.model
        own = next(index for index, replicas in enumerate(everyone) if process in replicas.processes)
        if everyone[own].chunks != self._model.chunks:
            raise ModelError(f"Process {process} has other tensors than its replica {everyone[own].processes[0]}.")
        args = dict(self._model.args)
        if not options.vocab_size:  # the model does not know its padding: more than Megatron's default may be tokens
            args |= {"make_vocab_size_divisible_by": DIVISOR, "tensor_model_parallel_size": self._model.layout.tp}
        checkpoint = read_processes(self._model, everyone, own, args)
        # Each process draws on the replica with its own number, which spreads the load and keeps local reads local.
        replica = everyone[own].processes.index(process)
        holders = {
            storage: replicas.processes[replica % len(replicas.processes)]
            for replicas in everyone
            for storage in replicas.storages
        }
        self._options, self._own = options, everyone[own].storages
        self._reader = MemoryReader(holders, process)
        self._replicas = ReplicaCheck(checkpoint, everyone) if check else None

        notes = Notes(given.general.quiet or process > 0)
        model = cast_model(translate(checkpoint, _config_of(config), options, notes))
        if model.extras.values:
            notes.warn(f"Left out, as no part of the model: {some(model.extras.values)}.")
        assert model.weights
        self._whole = dict(model.weights.values)
        self._shard = None if given.layout == LayoutRequest() else self._own_shard(model, given.layout, rank)

    def _own_shard(self, model: Model, request: LayoutRequest, rank: int | None) -> Named:
        ranks = self._engine.ranks(model, request)
        if rank is None and self._group.size % len(ranks):
            raise UsageError(
                f"The job's {self._group.size} processes do not make whole engines of {len(ranks)} ranks. "
                "Change tp or pp, or say with rank= which shard each process is to get."
            )
        if rank is not None and rank not in range(len(ranks)):
            raise UsageError(f"rank cannot be {rank}. Give stage * tp + tp_rank, which is below {len(ranks)}.")
        return ranks[self._group.rank % len(ranks) if rank is None else rank]()

    def _take_in(self) -> list[int | None]:
        """Point the reader at the parameters as they are now, check them, and give their checksums."""
        flats = {name: tensor.reshape(-1) for name, tensor in self._model.tensors().items()}
        self._reader.memory = memory = dict(zip(self._own, flats.values(), strict=True))
        for name, flat in () if self._options.allow_nonfinite else flats.items():
            require_finite(f"{name} in process {self._group.rank}", flat, self._options.dtype)
        needed = self._replicas.needed if self._replicas else ()
        return [checksum(flat) if storage in needed else None for storage, flat in memory.items()]

    def _pass(self, whole: bool, device: torch.device | str | None) -> Generator[Any, None, None]:
        def prepare() -> tuple[list[int | None], torch.device]:
            if not whole and self._shard is None:
                raise UsageError("shard() needs an inference layout. Pass tp= when planning, or call weights().")
            checksums = self._take_in()
            return checksums, torch.device(device or next(iter(self._reader.memory.values())).device)

        try:
            checksums, target = _all_or_none(self._group, prepare)
            forms, by_process = zip(*self._group.gather((whole, checksums)), strict=True)
            if len(set(forms)) > 1:
                raise UsageError("Some processes called shard() and others weights(). Call the same in all.")
            if self._replicas:
                self._replicas.require_equal(by_process)
            if whole not in self._deliveries:
                tensors = self._whole if whole or self._shard is None else self._shard
                self._deliveries[whole] = Delivery(tensors, self._group, self._reader)
            yield from self._deliveries[whole].run(target)
        finally:
            self._reader.memory = {}  # or the trainer could not free what it offloads

    def deliver(self, whole: bool, device: torch.device | str | None) -> Generator[Any, None, None]:
        tensors = self._pass(whole, device)
        next(tensors)  # the checks are done, and from here on closing it still serves the other processes
        return tensors
