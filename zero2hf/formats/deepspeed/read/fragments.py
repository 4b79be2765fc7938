"""Stage 3's frozen parameters, which are striped over the model files with a storage for each fragment."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from zero2hf.containers.bundle import Bundle, bundle_of, edges_of
from zero2hf.containers.torch_file import STORAGE_FOLDER
from zero2hf.containers.torch_records import TensorRecord, as_tensor
from zero2hf.containers.zip_reader import Templates
from zero2hf.engine.pool import map_in_order
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read import partitions
from zero2hf.formats.deepspeed.read.experts import Experts
from zero2hf.formats.deepspeed.read.masters import naming_the_rank
from zero2hf.formats.deepspeed.read.states import ModelState
from zero2hf.tensors import LazyTensor, Shape, Striped

_BUNDLE_BYTES = 2**24  # all of one is read for its CRC, whichever member is wanted


def _distinct(models: Sequence[ModelState]) -> Iterable[ModelState]:
    firsts: dict[int, ModelState] = {}
    for model in models:
        firsts.setdefault(id(model.fragments), model)
    return firsts.values()


def _plain_records(models: Sequence[ModelState], experts: Experts) -> dict[str, TensorRecord]:
    """The fragments that every rank describes alike, each as one stripe that has its storage to itself."""
    described = []
    for model in _distinct(models):
        with blaming(model.file.path):
            described.append({name: as_tensor(model.fragments[name]) for name in model.frozen_shapes})
    users = Counter(record.key for record in described[0].values())
    plain = {}
    for name, record in described[0].items():
        shape = models[0].frozen_shapes[name]
        stripe = partitions.striped_length({name: shape}, len(models))
        is_stripe = stripe and (record.offset, record.shape, record.strides) == (0, (stripe,), (1,))
        agreed = users[record.key] == 1 and all(records[name] == record for records in described)
        if is_stripe and agreed and record.shape != shape and not experts.is_stacked(name):
            plain[name] = record
    return plain


def _nbytes(record: TensorRecord) -> int:
    return math.prod(record.shape) * record.dtype.itemsize


def _in_batches(records: dict[str, TensorRecord]) -> Iterator[dict[str, TensorRecord]]:
    batch: dict[str, TensorRecord] = {}
    nbytes = 0
    for name, record in records.items():
        if batch and (nbytes + _nbytes(record) > _BUNDLE_BYTES or nbytes % record.dtype.itemsize):
            yield batch
            batch, nbytes = {}, 0
        batch[name] = record
        nbytes += _nbytes(record)
    if batch:
        yield batch


def _read_bundled(models: Sequence[ModelState], experts: Experts, threads: int) -> dict[str, LazyTensor]:
    """The fragments that fit into bundles, where each costs a few machine words rather than a few objects."""
    batches = list(_in_batches(_plain_records(models, experts)))
    members = [[STORAGE_FOLDER + record.key for record in batch.values()] for batch in batches]
    edges = [edges_of(map(_nbytes, batch.values())) for batch in batches]
    templates: Templates = {}

    def bundles_of(model: ModelState) -> list[Bundle | None]:
        extents = model.file.extents(templates)
        with blaming(model.file.path):
            return [bundle_of(model.file.file, extents, *each) for each in zip(members, edges, strict=True)]

    by_rank = map_in_order(bundles_of, models if batches else (), threads)
    tensors: dict[str, LazyTensor] = {}
    for batch, starts, *found in zip(batches, edges, *by_rank, strict=True):
        if all(bundles := tuple(found)):
            for (name, record), start in zip(batch.items(), starts, strict=False):
                shape = models[0].frozen_shapes[name]
                tensors[name] = Striped(bundles, record.dtype, shape, start // record.dtype.itemsize)
    return tensors


def _is_whole(name: str, shape: Shape, models: Sequence[ModelState]) -> bool:
    """Whether every rank holds all of a parameter: one that was added after partitioning, or is empty."""
    found = []
    for model in _distinct(models):
        with blaming(model.file.path):
            found.append(as_tensor(model.fragments[name]).shape)
    return (found[0] == shape or 0 in shape) and all(math.prod(each) == math.prod(shape) for each in found)


def _read_one(name: str, models: Sequence[ModelState], experts: Experts) -> dict[str, LazyTensor]:
    first, shares = models[0], []
    shape = first.frozen_shapes[name]
    for ranks in experts.holders({name: shape}, None, len(models)):
        flats = []
        for rank in ranks[:1] if _is_whole(name, shape, [models[rank] for rank in ranks]) else ranks:
            with blaming(models[rank].file.path):
                flats.append(models[rank].file.tensor(models[rank].fragments[name]))
        with naming_the_rank([models[rank].file.path for rank in ranks], first.file.path):
            shares.append(dict(partitions.split_striped(flats, {name: shape})))
    with blaming(first.file.path):
        return experts.unite(shares)


def read_fragments(models: Sequence[ModelState], experts: Experts, threads: int) -> dict[str, LazyTensor]:
    """The frozen parameters, whole, from the model files of all ranks."""
    many = all(model.file.is_lazy for model in models)
    bundled = _read_bundled(models, experts, threads) if many else {}
    tensors: dict[str, LazyTensor] = {}
    for name in models[0].frozen_shapes:
        tensors |= {name: bundled[name]} if name in bundled else _read_one(name, models, experts)
    return tensors
