"""How many rows of a padded embedding are tokens."""

from __future__ import annotations

from pathlib import Path

from zero2hf.errors import ModelError
from zero2hf.formats.megatron.arguments import Args
from zero2hf.notes import Notes

DIVISOR = 128  # Megatron's default for make_vocab_size_divisible_by


def _most_padding(args: Args) -> int | None:
    divisor, tp = args.get("make_vocab_size_divisible_by"), args.get("tensor_model_parallel_size")
    return divisor * tp - 1 if isinstance(divisor, int) and isinstance(tp, int) else None


def adds_tokens(args: Args) -> bool:
    """Whether the tokenizer may add to `vocab_size`, as some releases of NullTokenizer add an end of document."""
    return args.get("tokenizer_type") == "NullTokenizer" or bool(args.get("vocab_extra_ids"))


def recorded_size(args: Args, rows: int) -> int | None:
    """`vocab_size` is only a hint to some tokenizers, so it counts only where it explains the rows."""
    size, padding = args.get("vocab_size"), _most_padding(args)
    if not isinstance(size, int) or padding is None or not 0 <= rows - size <= padding:
        return None
    return None if adds_tokens(args) and size < rows else size


def least_size(args: Args, rows: int) -> int:
    padding = _most_padding(args)
    return recorded_size(args, rows) or (0 if padding is None else rows - padding)


def true_size(args: Args, rows: int, given: int | None, configured: int | None, where: Path, notes: Notes) -> int:
    size = given or configured or recorded_size(args, rows)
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
    least = least_size(args, rows)
    if size < least and not given:
        raise ModelError(
            f"The config's vocab_size is {size}, but by its arguments {where} was trained with at least {least} "
            "tokens, so rows would be lost. Pass --vocab-size with the tokenizer's size."
        )
    if size < least:
        notes.warn(f"--vocab-size {size} cuts off trained rows: by its arguments there were {least} or more.")
    return size
