"""Finds the Hugging Face tokenizer and model that a checkpoint names, on this machine and without asking the Hub."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from zero2hf.containers.pickles.records import as_int
from zero2hf.filesystems.files import absolute, blaming, is_file, read_json
from zero2hf.formats.megatron.arguments import OPAQUE, Args
from zero2hf.models import hub

_BASE_MODEL = ("model_dir", "model", "hf_model_id")  # ms-swift's two, and Megatron-Bridge's


class Tokenizer(NamedTuple):
    folder: Path
    size: int  # with the added tokens


def _folders_named(name: object, tag: Path) -> Iterator[Path]:
    """A relative path was relative to where training ran, which is usually above the run."""
    if not isinstance(name, str) or name in ("", OPAQUE) or "://" in name:
        return
    yield from (above / name for above in tag.parents)
    yield absolute(name)
    if cached := hub.cached_folder(name, None):
        yield cached


def find_base_model(args: Args, tag: Path) -> Path | None:
    """The folder of the Hugging Face model from which training started."""
    folders = (folder for name in _BASE_MODEL for folder in _folders_named(args.get(name), tag))
    return next((folder for folder in folders if is_file(folder / "config.json")), None)


def _size(folder: Path) -> int | None:
    """One more than the highest id in any of its files; `None` if there is no vocabulary that can be read."""
    whole, vocabulary, added, config = (
        read_json(path) if is_file(path := folder / f"{name}.json") else {}
        for name in ("tokenizer", "vocab", "added_tokens", "tokenizer_config")
    )
    with blaming(folder):
        tokens = whole.get("model", {}).get("vocab") or vocabulary
        if not tokens:
            return None
        ids = list(tokens.values()) if isinstance(tokens, dict) else [len(tokens) - 1]
        ids += [token["id"] for token in whole.get("added_tokens") or ()]
        ids += [*added.values(), *map(int, config.get("added_tokens_decoder") or ())]
        return as_int(max(ids)) + 1


def find_tokenizer(args: Args, tag: Path) -> Tokenizer | None:
    """The one saved with the weights, or else the one that the arguments name."""
    folders = [tag / "tokenizer", tag.parent / "context" / "nemo_tokenizer"]
    if args.get("tokenizer_type") == "HuggingFaceTokenizer":
        folders += [*_folders_named(args.get("tokenizer_model"), tag), tag, tag.parent]
    elif base := find_base_model(args, tag):
        folders.append(base)
    return next((Tokenizer(folder, size) for folder in folders if (size := _size(folder))), None)
