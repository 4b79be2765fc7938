"""How many rows the output's embedding gets, and the arguments with which Megatron arrives at as many."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from zero2hf.errors import UsageError
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.families.vocabulary import DIVISOR, adds_tokens, least_size, recorded_size, true_size


class Vocabulary(NamedTuple):
    rows: int
    tokens: int | None  # None: any row may be a token
    divisor: int | None  # with which training padded it; None where a converter chose the rows


def vocabulary_of(args: Args, rows: int, given: int | None, configured: int | None, where: Path) -> Vocabulary:
    tokens = true_size(args, rows, given, configured, where) if given or configured else recorded_size(args, rows)
    divisor = args.get("make_vocab_size_divisible_by")
    if not isinstance(divisor, int) or divisor < 1:
        return Vocabulary(rows, tokens, None)
    is_pinned = divisor > DIVISOR and divisor * (args.get("tensor_model_parallel_size") or 1) == rows
    return Vocabulary(rows, tokens, None if is_pinned else divisor)


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def padding_args(vocabulary: Vocabulary, saved: Args, tp: int, wanted: int | None) -> Args:
    least = vocabulary.tokens or vocabulary.rows
    step = (vocabulary.divisor or DIVISOR) * tp
    rows = wanted or _rounded_up(least, step)
    if rows < least or rows % tp:
        unknown = "" if vocabulary.tokens else " rows, unless --vocab-size says how many of those are tokens"
        raise UsageError(
            f"--padded-vocab-size {rows} must be a multiple of --tp {tp}, and at least the model's {least}{unknown}."
        )
    # Megatron pads its tokenizer's size, of which only bounds may be known. `rows // tp` brings any size to `rows`.
    bounds = (max(1, least_size(saved, vocabulary.rows)), least)
    suffices = vocabulary.divisor and all(_rounded_up(size, step) == rows for size in bounds)
    args: Args = {
        "padded_vocab_size": rows,
        "make_vocab_size_divisible_by": vocabulary.divisor if suffices else rows // tp,
    }
    if not adds_tokens(saved):
        args["vocab_size"] = vocabulary.tokens  # a mere hint might seem to explain the new rows
    return args
