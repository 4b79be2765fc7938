"""How many rows of a padded embedding are tokens."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from zero2hf.core.location import Location
from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import read_json
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.state import State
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


def true_size(args: Args, rows: int, given: int | None, configured: int | None, where: Path) -> int:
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
    if size < (least := least_size(args, rows)):
        too_small = f"--vocab-size {size}" if given else f"The config's vocab_size of {size}"
        remedy = "Raise it to" if given else "Pass --vocab-size with"
        raise ModelError(
            f"{too_small} is too small: by its arguments {where} was trained with at least {least} tokens, so rows "
            f"would be lost. {remedy} the tokenizer's size, or {rows} to keep every row."
        )
    return size


def own_config(state: State, location: Location, options: ModelOptions, notes: Notes) -> tuple[Document, Path] | None:
    """Another model's config would have rows of this one's tokens cut off."""
    given = options.config or options.base
    if not (origin := ModelFolders(location, replace(options, config=given), None, None, notes).find_config()):
        return None
    document = read_json(origin)
    sizes = document.get("text_config") or document
    for name, keys in _CONFIG_KEYS.items():
        if (found := next((sizes[key] for key in keys if key in sizes), None)) != state.args.get(name):
            problem = f"{origin} is of another model: its {keys[0]} is {found}, not {state.args.get(name)}."
            if given:
                raise ModelError(f"{problem} Pass the right --config, or --vocab-size.")
            notes.warn(f"{problem} It is not used.")
            return None
    return document, origin
