"""Reads what `torch.distributed.checkpoint` (DCP) saves: `.distcp` files, or shards of safetensors."""

from __future__ import annotations

import json
import struct
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import combinations
from pathlib import Path

from zero2hf.containers import dcp, safetensors_file
from zero2hf.containers.dcp import Chunk, ChunkReader, Metadata, TensorMetadata
from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.pickles.records import as_int, scalar
from zero2hf.containers.torch_records import as_shape
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, children_of, damaged, is_dir, opened, read_at, source_file
from zero2hf.formats.fsdp.chunks import Contents, Format, Shard
from zero2hf.formats.fsdp.folders import DISTCP, RANK_METADATA, SAFETENSORS_SHARD, Listing, named_step
from zero2hf.formats.fsdp.state_dict import is_loop_state, optimizer_keys, owner_of
from zero2hf.tensors import SourceFile, Stored
from zero2hf.tensors.dtypes import BY_NAME

Tables = dict[SourceFile, Metadata]
_STEP_KEYS = ("train_state.step", "global_step", "step", "app.step")
_COUNTS_BEYOND_CHANCE = 4  # in one file; fewer may all happen to lag


def _metadata_files(listing: Listing) -> list[Path]:
    """The one `.metadata`, or else that of each rank."""
    of_ranks = {int(match["rank"]): path for path, match in listing.named(RANK_METADATA).items()}
    if not of_ranks:
        if dcp.NAME not in listing.paths:
            raise listing.missing([f"{dcp.NAME}, a hidden file that `cp *` skips"])
        return [listing.paths[dcp.NAME]]
    if dcp.NAME in listing.paths:
        raise listing.two_saves(listing.paths[dcp.NAME], of_ranks[min(of_ranks)], "a save has one or the other")
    writers = {int(match["rank"]) for match in listing.named(DISTCP).values()}
    listing.require(f"__{rank}{dcp.NAME}" for rank in sorted({*range(len(of_ranks)), *writers}))
    return [of_ranks[rank] for rank in sorted(of_ranks)]


def read_tables(listing: Listing) -> Tables:
    """The metadata, once every file that it names has been found whole."""
    tables = dict(map(dcp.read_metadata, _metadata_files(listing)))
    (first, saved_as), *others = ((file.path, table.saved_as) for file, table in tables.items())
    for path, other in others:
        if other != saved_as:
            raise listing.two_saves(first, path, f"they were written into '{saved_as}' and '{other}'")
    items = [item for table in tables.values() for _, item in table.items]
    listing.require(sorted({item.file for item in items}))
    dcp.require_whole(listing.paths, items)
    return tables


def optimizer_keys_in(tables: Iterable[Metadata]) -> set[str]:
    return optimizer_keys({key for table in tables for key in (*table.tensors, *table.objects)})


def _united(tables: Tables, wanted: Iterable[str]) -> dict[str, TensorMetadata]:
    united = {}
    for key in wanted:
        entries = {file.path: table.tensors[key] for file, table in tables.items() if key in table.tensors}
        (path, first), *others = entries.items()
        if first.dtype not in BY_NAME:
            raise damaged(path, f"{key} has the dtype {first.dtype}, which safetensors cannot hold")
        if odd := next((other for other, entry in others if entry[:2] != first[:2]), None):
            raise Listing.two_saves(path, odd, f"they disagree on the shape or dtype of {key}")
        united[key] = first._replace(chunks=[chunk for entry in entries.values() for chunk in entry.chunks])
    return united


def _read_shards(listing: Listing, entries: dict[str, TensorMetadata], threads: int) -> dict[str, list[Shard]]:
    by_file: dict[str, list[tuple[str, str, Chunk]]] = {}
    for key, entry in entries.items():
        for chunk in entry.chunks:
            if 0 not in chunk.sizes:
                by_file.setdefault(chunk.item.file, []).append((key, entry.dtype, chunk))
    for chunks in by_file.values():
        chunks.sort(key=lambda each: each[2].item.offset)
    reader = ChunkReader()
    found = map_in_order(lambda name: reader.read(listing.paths[name], by_file[name]), by_file, threads)
    shards: dict[str, list[Shard]] = {key: [] for key in entries}
    for (name, chunks), tensors in zip(by_file.items(), found, strict=True):
        for (key, _, chunk), tensor in zip(chunks, tensors, strict=True):
            shards[key].append(Shard(chunk.offsets, chunk.sizes, tensor, listing.paths[name]))
    return shards


def _saved_step(listing: Listing, tables: Tables) -> int | None:
    """The step count that training saved, if it did. Ranks with their own metadata each have one, and must agree."""
    steps: dict[int, Path] = {}
    for table in tables.values():
        if key := next(filter(table.objects.__contains__, _STEP_KEYS), None):
            item = table.objects[key]
            (file,) = dcp.read_items(listing.paths[item.file], [(key, item)], PickleCache()).values()
            if type(step := scalar(file.root)) is int:
                steps[step] = file.path
    if len(steps) > 1:
        first, last = min(steps), max(steps)
        raise listing.two_saves(steps[first], steps[last], f"they hold the steps {first} and {last}")
    return next(iter(steps), None)


def _require_own_step(listing: Listing, tables: Tables, step: int) -> None:
    """A count may differ from the folder's number by convention, but it is not also that of another folder."""
    folder, named = listing.folder, named_step(listing.folder)
    if named in (None, step) or any(table.saved_as != folder.name for table in tables.values()):
        return
    others = (path for path in children_of(folder.parent) if named_step(path) == step and is_dir(path))
    other = Listing.of([next(others, folder)])
    is_theirs = False
    with suppress(CheckpointError):
        is_theirs = other.folder != folder and _saved_step(other, read_tables(other)) == step
    if is_theirs:
        raise CheckpointError(
            f"{folder} holds the step count {step}, as {other.folder} does, so one of its .distcp files is from that "
            "step. Restore its own files, or use another step."
        )


def _update_counts(listing: Listing, tables: Tables, optimizer: Iterable[str]) -> dict[Path, dict[str, float]]:
    """By file, how often the optimizer has updated each parameter. DCP deals these scalars out among the ranks."""
    wanted = {key for key in optimizer if key.endswith(".step")}
    entries = {key: each for table in tables.values() for key, each in table.tensors.items() if key in wanted}
    scalars = {key: each for key, each in entries.items() if (each.dtype, each.shape) == ("float32", ())}
    in_each = Counter(chunk.item.file for each in scalars.values() for chunk in each.chunks)
    if sum(number >= _COUNTS_BEYOND_CHANCE for number in in_each.values()) < 2:
        return {}  # they could show nothing, and on many ranks would take a file to open for each
    places: dict[Path, dict[str, int]] = {}
    for key, shards in _read_shards(listing, scalars, 1).items():
        for shard in shards:
            if isinstance(tensor := shard.tensor, Stored):
                places.setdefault(shard.path, {})[key] = tensor.storage.offset + 4 * tensor.offset
    counts = {}
    for path, offsets in places.items():
        with opened(path) as (_, stream):
            counts[path] = {key: struct.unpack("<f", read_at(stream, at, 4))[0] for key, at in offsets.items()}
    return counts


def _may_train_apart(*groups: list[str]) -> bool:
    """Whether two sets of parameters are other layers, or one word such as `bias` or `lora_A` tells them apart."""
    words = [[set(key.split(".")) for key in keys] for keys in groups]
    in_any = [set().union(*each) for each in words]
    in_all = [set.intersection(*each) for each in words]
    return bool(in_all[0] - in_any[1] or in_all[1] - in_any[0]) or not any(map(str.isdecimal, in_any[0] & in_any[1]))


def _require_one_count(listing: Listing, tables: Tables, optimizer: Iterable[str]) -> None:
    """Counts differ rightly between parameters that were trained for longer or less long, but not file by file."""
    counts: dict[Path, dict[str, float]] = {}
    with suppress(CheckpointError):  # converting needs no optimizer
        counts = _update_counts(listing, tables, optimizer)
    if any(len(set(found.values())) > 1 for found in counts.values()):
        return
    files: dict[float, Path] = {}
    keys: dict[float, list[str]] = {}
    for path, found in counts.items():
        if len(found) >= _COUNTS_BEYOND_CHANCE:
            files.setdefault(count := next(iter(found.values())), path)
            keys.setdefault(count, []).extend(found)
    for one, other in combinations(files, 2):
        if not _may_train_apart(keys[one], keys[other]):
            raise listing.two_saves(files[one], files[other], f"their optimizer is at the steps {one:g} and {other:g}")


def read_distcp(listing: Listing, threads: int) -> Contents:
    tables = read_tables(listing)
    optimizer = optimizer_keys_in(tables.values())
    paths = {key: table.paths.get(key, (key,)) for table in tables.values() for key in table.tensors}
    entries = _united(
        tables, (key for key, path in paths.items() if key not in optimizer and not is_loop_state(path[:-1]))
    )

    ranks = len({match["rank"] for match in listing.named(DISTCP).values()})
    contents = Contents(Format.DISTCP, ranks, list(tables), optimizer_keys=sorted(optimizer))
    contents.step = _saved_step(listing, tables)
    if contents.step is not None:
        _require_own_step(listing, tables, contents.step)
    _require_one_count(listing, tables, optimizer)
    contents.owners = {key: owner_of(paths[key]) for key in entries}
    for key, item in (each for table in tables.values() for each in table.items):
        contents.sizes["weights" if key in entries else "optimizer" if key in optimizer else "other"] += item.nbytes
    listed_in = contents.files[0].path if len(tables) == 1 else listing.folder
    for key, shards in _read_shards(listing, entries, threads).items():
        contents.add(key, entries[key].shape, BY_NAME[entries[key].dtype], shards, listed_in)
    return contents


def _safetensors_shards(path: Path) -> dict[str, Shard]:
    tensors, shards = safetensors_file.read_safetensors(path), {}
    with blaming(path):
        places = json.loads(safetensors_file.read_metadata(path)["DCP_SHARDING_INFO"])
        for name, tensor in tensors.items():
            offsets = tuple(map(as_int, places[name]["saved_offsets"] or (0,) * len(tensor.shape)))
            if len(offsets) != len(tensor.shape):
                raise ValueError(f"the offsets of {name} have another number of axes than the tensor")
            shards[name] = Shard(offsets, tensor.shape, tensor, path)
    return shards


def read_safetensors_shards(listing: Listing, threads: int) -> Contents:
    """The files give no whole shapes, so each tensor is taken to end with its last shard."""
    named = listing.named(SAFETENSORS_SHARD)
    by_name: dict[str, list[Shard]] = {}
    for of_file in map_in_order(_safetensors_shards, named, threads):
        for name, shard in of_file.items():
            by_name.setdefault(name, []).append(shard)

    ranks = {int(match["rank"]) for match in named.values()}
    contents = Contents(Format.SAFETENSORS, len(ranks), list(map(source_file, named)))
    contents.sizes["weights"] = sum(file.size for file in contents.files)
    optimizer = optimizer_keys(by_name)
    for name, shards in by_name.items():
        if name in optimizer:
            continue
        filled = [shard for shard in shards if shard.tensor.numel] or shards[:1]
        first = filled[0].tensor
        for shard in filled:
            if (len(shard.sizes), shard.tensor.dtype) != (len(first.shape), first.dtype):
                raise listing.two_saves(filled[0].path, shard.path, f"they disagree on the shape or dtype of {name}")
        with blaming(filled[-1].path):
            axes = range(len(first.shape))
            shape = as_shape([max(shard.offsets[axis] + shard.sizes[axis] for shard in filled) for axis in axes])
        try:
            contents.add(name, shape, first.dtype, filled, listing.folder)
        except CheckpointError as error:
            if absent := sorted(set(range(1, len(ranks) + 1)) - ranks):
                raise listing.missing(f"shard-{rank:05}-*.safetensors" for rank in absent) from error
            raise
    return contents
