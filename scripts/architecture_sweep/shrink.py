"""Propose smaller values for a config, going by the names of its fields alone.

The models are only built and saved, never run, so the values need only satisfy constructors.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

Config = dict[str, Any]
Edit = dict[tuple[str, ...], Any]  # new values by path, which only make sense together

LAYERS = 2
MIXED_LAYERS = 4  # where layers differ; it reaches the first sparse layer of most MoE models
EXPERTS = 12  # more than ten, so that sorting names as text goes wrong
VOCABULARY = 131

DEPTH = re.compile(r"(^|_)(n_layer|layers|depth|depths|num_blocks|n_blocks|block_repeats)$")
HEADS = re.compile(r"(heads|n_head)$")
EXPERT_COUNT = re.compile(r"(num|n)_(local_|routed_)?experts$|zero_expert_num")
ACTIVE_EXPERTS = re.compile(r"experts_per_tok|top_?k$|selected_experts|moe_k$")
TABLE = re.compile(r"vocab|codebook_size|num_embeddings|buckets$")
TOKEN = re.compile(r"token_(id|index)$|(pad|bos|eos|unk|mask|padding)_(index|idx|id)$")
WIDTH = re.compile(
    r"hidden|dim|^d_|_d_|embd|embed|inner|intermediate|width|channels|rank|ffn|filters|features|units"
    r"|positions|n_ctx|(state|output|input|proj|projection|head|codevector)_size"
)
NOT_WIDTH = re.compile(r"layer|indices|token|_ids?$|multiple_of")


def edits(config: Config, width: Callable[[int], int], heads: Callable[[int], int]) -> list[Edit]:
    """Depth comes first, since it makes every later trial cheap."""
    sections = list(sections_of(config))
    depths = [edit for path, section in sections for edit in _depth_edits(path, section)]
    tables: Edit = {}
    widths: dict[Any, Edit] = {}  # fields that are equal often have to stay equal
    counts: list[Edit] = []
    for path, section in sections:
        for key, value in section.items():
            if not _holds_integers(value) or any((*path, key) in edit for edit in depths):
                continue
            if TOKEN.search(key):
                tables[(*path, key)] = _each(value, lambda n: n if n < VOCABULARY else 3 + n % 100)
            elif TABLE.search(key):
                tables[(*path, key)] = _each(value, lambda n: min(n, VOCABULARY))
            elif ACTIVE_EXPERTS.search(key):
                counts.insert(0, {(*path, key): _each(value, lambda n: min(n, 2))})
            elif EXPERT_COUNT.search(key):
                counts.append({(*path, key): _each(value, lambda n: min(n, EXPERTS))})
            elif HEADS.search(key) and "dim" not in key:
                widths.setdefault(path, {})[(*path, key)] = _each(value, heads)
            elif WIDTH.search(key) and not NOT_WIDTH.search(key):
                widths.setdefault(str(value), {})[(*path, key)] = _each(value, width)
    # Fewer heads divide any width, so they go before the widths.
    ordered = sorted(widths, key=lambda group: isinstance(group, str))
    return [*depths, tables, *counts, *(widths[group] for group in ordered)]


def proposals(config: Config) -> Iterator[list[Edit]]:
    """From the smallest model to ones that keep more of the ratios between the sizes."""
    yield edits(config, _logarithmic, lambda n: 4 if n >= 4 else n)
    for factor in (16, 8, 4):
        yield edits(config, _divider(factor, above=factor * 2), lambda n: n)
        yield edits(config, _divider(factor, above=256), _divider(factor, above=0))


def apply(config: Config, changes: list[Edit]) -> Config:
    config = copy.deepcopy(config)
    for edit in changes:
        for (*parents, key), value in edit.items():
            section = config
            for parent in parents:
                section = section[parent]
            section[key] = copy.deepcopy(value)
    return config


def _logarithmic(size: int) -> int:
    return size if size <= 32 else 16 * (round(math.log2(size)) - 4)


def _divider(factor: int, above: int) -> Callable[[int], int]:
    return lambda n: n // factor if n > above and n % factor == 0 else n


def _depth_edits(path: tuple[str, ...], section: Config) -> Iterator[Edit]:
    for key, value in section.items():
        if not DEPTH.search(key) or not _holds_integers(value):
            continue
        if isinstance(value, list):
            if key.endswith(("depths", "repeats")):
                yield {(*path, key): [min(n, 2) for n in value]}
            continue
        lists = {name: v for name, v in section.items() if isinstance(v, list) and len(v) == value}
        mixed = any(item != items[0] for items in lists.values() for item in items)
        depth = MIXED_LAYERS if mixed or any("dense" in name for name in section) else LAYERS
        if value > depth:
            edit: Edit = {(*path, name): _one_of_each_kind(items, depth) for name, items in lists.items()}
            derived = {"out_features", "out_indices", "stage_names"} & section.keys()
            yield edit | {(*path, name): None for name in derived} | {(*path, key): depth}


def _one_of_each_kind(layers: list[Any], depth: int) -> list[Any]:
    """Shorten a per-layer list without losing a kind of layer that comes late."""
    by_novelty = sorted(range(len(layers)), key=lambda index: layers[index] in layers[:index])
    return [layers[index] for index in sorted(by_novelty[:depth])]


def sections_of(config: Config, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Config]]:
    yield path, config
    for key, value in config.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id", "rope_parameters"):
            yield from sections_of(value, (*path, key))


def _holds_integers(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(type(item) is int for item in items)


def _each(value: int | list[int], change: Callable[[int], int]) -> int | list[int]:
    return [change(item) for item in value] if isinstance(value, list) else change(value)
