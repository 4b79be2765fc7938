"""How many rows of a padded embedding are tokens, and how many rows an output's embedding gets."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zero2hf.core.model import Document
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import read_json
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint
from zero2hf.libraries.transformers.config import vocabulary_of
from zero2hf.models.model_folders import ModelFolders
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions

DIVISOR = 128  # Megatron's default for make_vocab_size_divisible_by
# An argument, and the keys under which a config has the same value.
_CONFIG_KEYS = {
    "hidden_size": ("hidden_size", "n_embd"),
    "num_layers": ("num_hidden_layers", "n_layer"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
}


class Config(NamedTuple):
    """A Hugging Face config, and where it came from."""

    document: Document
    origin: Path


def _most_padding(args: Args) -> int | None:
    divisor, tp = args.get("make_vocab_size_divisible_by"), args.get("tensor_model_parallel_size")
    return divisor * tp - 1 if isinstance(divisor, int) and isinstance(tp, int) else None


def _adds_tokens(args: Args) -> bool:
    """Whether the tokenizer may add to `vocab_size`, as some releases of NullTokenizer add an end of document."""
    return args.get("tokenizer_type") == "NullTokenizer" or bool(args.get("vocab_extra_ids"))


def _size_in_args(args: Args, rows: int) -> int | None:
    """`vocab_size` is only a hint to some tokenizers, so it counts only where it explains the rows."""
    size, padding = args.get("vocab_size"), _most_padding(args)
    if not isinstance(size, int) or padding is None or not 0 <= rows - size <= padding:
        return None
    return None if _adds_tokens(args) and size < rows else size


def _least_size(checkpoint: MegatronCheckpoint) -> int:
    args, rows, tokenizer = checkpoint.args, checkpoint.embedding_rows, checkpoint.tokenizer
    padding = _most_padding(args)
    by_args = _size_in_args(args, rows) or (0 if padding is None else rows - padding)
    return max(by_args, tokenizer.size if tokenizer else 0)


def recorded_size(checkpoint: MegatronCheckpoint) -> int | None:
    """By the arguments and the tokenizer. Where the tokenizer's size does not explain the rows, all of them count."""
    args, rows, tokenizer = checkpoint.args, checkpoint.embedding_rows, checkpoint.tokenizer
    size, padding = _size_in_args(args, rows), _most_padding(args)
    if tokenizer is None:
        return size
    if size:
        return max(size, tokenizer.size)
    explains = padding is not None and rows - tokenizer.size <= padding and not _adds_tokens(args)
    return tokenizer.size if explains else rows


def token_count(checkpoint: MegatronCheckpoint, given: int | None, configured: int | None) -> int:
    """By --vocab-size, else the config, else the arguments. It never cuts off a row that is known to be a token."""
    rows, where = checkpoint.embedding_rows, checkpoint.location.tag
    size = given or configured or recorded_size(checkpoint)
    if size is None:
        raise ModelError(
            f"The embedding in {where} has {rows} rows, and its arguments do not say how many are padding. "
            "Pass --vocab-size with the tokenizer's size, or --config with the model's folder or Hub id."
        )
    if size > rows:
        raise ModelError(
            f"The embedding in {where} has {rows} rows, too few for a vocabulary of {size}. "
            "Check --config, or pass --vocab-size with the tokenizer's size."
        )
    if size < (least := _least_size(checkpoint)):
        too_small = f"--vocab-size {size}" if given else f"The config's vocab_size of {size}"
        remedy = "Raise it to" if given else "Pass --vocab-size with"
        tokenizer = checkpoint.tokenizer
        proof = f"the tokenizer in {tokenizer.folder}" if tokenizer and tokenizer.size == least else "its arguments"
        raise ModelError(
            f"{too_small} is too small: by {proof}, {where} was trained with at least {least} tokens, so rows "
            f"would be lost. {remedy} the tokenizer's size, or {rows} to keep every row."
        )
    return size


def known_token_count(checkpoint: MegatronCheckpoint, given: int | None, config: Config | None) -> int | None:
    """`None` if any row may be a token."""
    configured = vocabulary_of(config.document) if config else None
    if given or configured:
        return token_count(checkpoint, given, configured)
    return recorded_size(checkpoint)


def own_config(checkpoint: MegatronCheckpoint, options: ModelOptions, notes: Notes) -> Config | None:
    """The config that is given or lies near, if it has the model's sizes: another's would cut off tokens."""
    given = options.config or options.base
    origin = ModelFolders(checkpoint.location, replace(options, config=given), None, None, notes).find_config()
    if origin is None:
        return None
    document = read_json(origin)
    sizes = document.get("text_config") or document
    for name, keys in _CONFIG_KEYS.items():
        if (found := next((sizes[key] for key in keys if key in sizes), None)) != checkpoint.args.get(name):
            problem = f"{origin} is of another model: its {keys[0]} is {found}, not {checkpoint.args.get(name)}."
            if given:
                raise ModelError(f"{problem} Pass the right --config, or --vocab-size.")
            notes.warn(f"{problem} It is not used.")
            return None
    return Config(document, origin)


def _training_divisor(checkpoint: MegatronCheckpoint) -> int | None:
    """The one with which training padded the embedding; `None` where a converter chose the rows."""
    divisor = checkpoint.args.get("make_vocab_size_divisible_by")
    if not isinstance(divisor, int) or divisor < 1:
        return None
    tp = checkpoint.args.get("tensor_model_parallel_size") or 1
    return None if divisor > DIVISOR and divisor * tp == checkpoint.embedding_rows else divisor


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def padding_args(checkpoint: MegatronCheckpoint, tokens: int | None, tp: int, wanted: int | None) -> Args:
    """The output's number of rows, and the arguments with which Megatron arrives at as many."""
    saved, divisor = checkpoint.args, _training_divisor(checkpoint)
    least = tokens or checkpoint.embedding_rows
    step = (divisor or DIVISOR) * tp
    rows = wanted or _rounded_up(least, step)
    if rows < least or rows % tp:
        unknown = "" if tokens else " rows, unless --vocab-size says how many of those are tokens"
        raise UsageError(
            f"--padded-vocab-size {rows} must be a multiple of --tp {tp}, and at least the model's {least}{unknown}."
        )
    # Megatron pads its tokenizer's size, of which only bounds may be known. `rows // tp` brings any size to `rows`.
    bounds = (max(1, _least_size(checkpoint)), least)
    suffices = divisor and all(_rounded_up(size, step) == rows for size in bounds)
    args: Args = {
        "padded_vocab_size": rows,
        "make_vocab_size_divisible_by": divisor if suffices else rows // tp,
    }
    if not _adds_tokens(saved):
        args["vocab_size"] = tokens  # a mere hint might seem to explain the new rows
    return args
