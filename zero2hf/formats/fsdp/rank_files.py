"""Reads state dicts that `torch.save` wrote: one a rank, as verl and accelerate do, or one that is whole."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zero2hf import limits
from zero2hf.containers.pickles.records import as_mapping, is_mapping, scalar
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.containers.torch_records import as_tensor, is_tensor
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import LimitExceeded, blaming, damaged
from zero2hf.formats.fsdp.chunks import Contents, Format
from zero2hf.formats.fsdp.folders import ACCELERATE_FILE, VERL_RANK, Listing, step_in
from zero2hf.formats.fsdp.sharded_tensors import LocalPart, local_part
from zero2hf.formats.fsdp.state_dict import is_loop_state, owner_of
from zero2hf.tensors import SourceFile

_FLAT = re.compile(r"(.*\.)?_?flat_param(_\d+)?")


class _RankFile(NamedTuple):
    file: SourceFile
    parts: dict[tuple[str, ...], LocalPart]  # by the path through nested dictionaries
    step: int | None
    holds_optimizer: bool


def _flat_parameters(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} holds FSDP1's flat parameters (LOCAL_STATE_DICT), which record neither names nor shapes. "
        "Load it in training, and save it as SHARDED_STATE_DICT or FULL_STATE_DICT."
    )


def _tensors_in(root: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The tensors in nested dictionaries, less the state of optimizers and of the training loop."""
    pending: list[tuple[tuple[str, ...], Any]] = [((), root)]
    seen = {id(root)}
    for path, dictionary in pending:
        for key, value in as_mapping(dictionary).items():
            if not isinstance(key, str) or _is_optimizer(value):
                continue
            if is_tensor(value):
                yield (*path, key), value
            elif is_mapping(value) and id(value) not in seen and not is_loop_state([key]):
                seen.add(id(value))
                pending.append(((*path, key), value))


def _is_optimizer(value: Any) -> bool:
    """Whether it is the state dict of an optimizer, or a list of such."""
    each = value if isinstance(value, list) and value else [value]
    return all(is_mapping(state) and "param_groups" in as_mapping(state) for state in each)


def without_optimizers(root: Any) -> dict[Any, Any] | None:
    """A training state less its optimizers. `None` if it has none."""
    kept = {key: value for key, value in as_mapping(root).items() if not _is_optimizer(value)}
    return kept if len(kept) < len(as_mapping(root)) else None


def _read_rank(path: Path) -> _RankFile:
    file, parts = read_torch_file(path), {}
    tied: dict[object, LocalPart] = {}
    with blaming(path):
        if not is_mapping(file.root):
            raise CheckpointError(f"{path} holds no state dict. Point at the step's folder, or at the model's file.")
        for keys, value in _tensors_in(file.root):
            if _FLAT.fullmatch(keys[-1]):
                raise _flat_parameters(path)
            part = local_part(file, value)
            is_plain = "_rebuild_from_type" not in value.kind
            parts[keys] = tied.setdefault(as_tensor(value), part) if is_plain else part
        if len(parts) > limits.ENTRIES:
            raise LimitExceeded("its number of tensors", limits.ENTRIES)
        return _RankFile(file.file, parts, step_in(file.root), without_optimizers(file.root) is not None)


def _add_model(contents: Contents, ranks: Sequence[_RankFile], prefix: str) -> None:
    first = ranks[0]
    for rank in ranks[1:]:
        for keys in first.parts.keys() | rank.parts.keys():
            ours, theirs = first.parts.get(keys), rank.parts.get(keys)
            if ours is None or theirs is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                raise Listing.two_saves(first.file.path, rank.file.path, f"they disagree on {'.'.join(keys)}")
    listed_in = first.file.path.parent
    for keys, part in first.parts.items():
        name = prefix + ".".join(keys)
        if name in contents.tensors:
            raise damaged(first.file.path, f"it holds {name} twice")
        contents.add(name, part.shape, part.dtype, [s for rank in ranks for s in rank.parts[keys].shards], listed_in)
        contents.owners[name] = prefix + owner_of(keys)
    contents.files += [rank.file for rank in ranks]
    contents.sizes["weights"] += sum(rank.file.size for rank in ranks)
    contents.ranks, contents.step = max(contents.ranks, len(ranks)), first.step


def read_state_dict(path: Path) -> Contents:
    contents = Contents(Format.FULL, 1, [])
    _add_model(contents, [whole := _read_rank(path)], "")
    if whole.holds_optimizer:
        weights = min(whole.file.size - 1, sum(tensor.nbytes for tensor in set(contents.tensors.values())))
        contents.sizes = Counter(weights=weights, optimizer=whole.file.size - weights)
    return contents


def _scheduler_step(path: Path) -> object:
    with blaming(path):
        return scalar(as_mapping(as_mapping(read_torch_file(path).root).get("lr_scheduler")).get("last_epoch"))


def read_verl(listing: Listing, threads: int) -> Contents:
    by_size = {int(match["world"]): path for path, match in listing.named(VERL_RANK).items()}
    if len(by_size) > 1:
        raise listing.two_saves(by_size[min(by_size)], by_size[max(by_size)], "their world sizes differ")
    ((size, example),) = by_size.items()
    if not 0 < size <= limits.RANKS:
        raise CheckpointError(f"{example} claims {size:,} ranks, outside the limit of 1 to {limits.RANKS:,}. Check it.")
    names = [f"model_world_size_{size}_rank_{rank}.pt" for rank in range(size)]
    listing.require(names)

    extra = [path for name in names if (path := listing.paths.get(name.replace("model", "extra_state")))]
    steps = dict(zip(map_in_order(_scheduler_step, extra, threads), extra, strict=True))
    if len(steps) > 1:
        (step, path), (other_step, other), *_ = steps.items()
        raise listing.two_saves(path, other, f"their schedulers are at the steps {step} and {other_step}")

    contents = Contents(Format.RANK_FILES, size, [])
    _add_model(contents, map_in_order(_read_rank, [listing.paths[name] for name in names], threads), "")
    return contents


def _read_accelerate_ranks(listing: Listing, stem: str, count: int, threads: int) -> list[_RankFile]:
    """The names do not tell how many ranks there were, but the tensors do."""
    names = [f"{stem}_rank{rank}.bin" for rank in range(count)]
    listing.require(names)
    ranks = map_in_order(_read_rank, [listing.paths[name] for name in names], threads)
    sharing = min(max((part.ranks for part in ranks[0].parts.values()), default=1), limits.RANKS)
    listing.require(f"{stem}_rank{rank}.bin" for rank in range(count, sharing))
    return ranks


def read_accelerate(listing: Listing, threads: int) -> Contents:
    """Several models in one folder come as one state dict, under the prefixes `model_0.`, `model_1.` and so on."""
    by_model: dict[int, dict[Path, re.Match[str]]] = {}
    for path, match in listing.named(ACCELERATE_FILE).items():
        if match["rank"] and not match["model"]:
            raise _flat_parameters(path)
        by_model.setdefault(int(match["model"] or 0), {})[path] = match
    contents = Contents(Format.FULL, 1, [])
    for model, files in sorted(by_model.items()):
        whole = [path for path, match in files.items() if not match["rank"]]
        if whole and len(files) > 1:
            other = next(path for path in files if path != whole[0])
            raise listing.two_saves(whole[0], other, "a save has one file or one for each rank")
        if whole:
            ranks = [_read_rank(whole[0])]
        else:
            ranks = _read_accelerate_ranks(listing, f"pytorch_model_fsdp_{model}", len(files), threads)
            contents.format = Format.RANK_FILES
        _add_model(contents, ranks, f"model_{model}." if len(by_model) > 1 else "")
    return contents
