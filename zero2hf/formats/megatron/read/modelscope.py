"""Recognises and reads ModelScope's GPT-3: Megatron's GPT under older names, in files named like DeepSpeed's."""

from __future__ import annotations

import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.pickles.records import as_int, as_mapping, as_named
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core.location import Location
from zero2hf.core.parallel import Layout
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import (
    RESTORE,
    absolute,
    blaming,
    exists,
    is_dir,
    is_file,
    list_folder,
    read_json,
    source_file,
)
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint, Passthrough
from zero2hf.formats.megatron.read.slices import Placement, Slices
from zero2hf.tensors import SourceFile
from zero2hf.text import count, some

SUBFOLDER = "model"
CONFIGURATION = "configuration.json"
_RANK_FILE = re.compile(r"mp_rank_(\d{2,5})_model_states\.pt")
PATTERNS = ("mp_rank_*_model_states.pt", f"{SUBFOLDER}/mp_rank_*_model_states.pt")
WRAPPER = "module"
MODEL_TYPE = "gpt3"
_RENAMES = {
    "embedding.": "language_model.embedding.",
    "decoder.": "language_model.encoder.",
}
_MODULES = {
    ".linear_qkv.": ".query_key_value.",
    ".linear_proj.": ".dense.",
    ".pre_mlp_layernorm.": ".post_attention_layernorm.",
    ".linear_fc1.": ".dense_h_to_4h.",
    ".linear_fc2.": ".dense_4h_to_h.",
}
# A key of config.json, the argument that it is, and GPT3Config's default.
SETTINGS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 25600),
    "hidden_size": ("hidden_size", 768),
    "ffn_hidden_size": ("ffn_hidden_size", None),
    "num_hidden_layers": ("num_layers", 12),
    "num_attention_heads": ("num_attention_heads", 12),
    "max_position_embeddings": ("max_position_embeddings", 2048),
    "layernorm_epsilon": ("layernorm_epsilon", 1e-12),
    "bias_gelu_fusion": ("bias_gelu_fusion", True),
    "apply_residual_connection_post_layernorm": ("apply_residual_connection_post_layernorm", False),
    "eod_id": ("eod_id", 1),
}
_FIXED_ARGS: Args = {
    "position_embedding_type": "learned_absolute",
    "normalization": "LayerNorm",
    "add_bias_linear": True,
    "untie_embeddings_and_output_weights": False,
}


def rank_file(rank: int) -> str:
    return f"mp_rank_{rank:02}_model_states.pt"


def root_of(ranks: Path) -> Path:
    """The folder that has the configs, given the one that has the rank files."""
    return ranks.parent if ranks.name == SUBFOLDER and not exists(ranks / CONFIGURATION) else ranks


def has_rank_files(folder: Path) -> bool:
    return any(map(_RANK_FILE.fullmatch, list_folder(folder)))


@lru_cache(maxsize=1024)
def _holds_gpt3(file: SourceFile) -> bool:
    """Remembered, since a sweep looks at each folder again and again."""
    root = as_mapping(read_torch_file(file.path).root)
    return key_of("decoder.final_layernorm.weight") in as_mapping(root.get(WRAPPER, root))


def holds_modelscope(folder: Path) -> bool:
    if not is_dir(folder) or any(exists(near / "latest") for near in (folder, folder.parent)):
        return False
    listed = list_folder(folder)
    files = list(filter(_RANK_FILE.fullmatch, listed))
    if not files or any(name.endswith("_optim_states.pt") for name in listed):
        return False
    if exists(root_of(folder) / CONFIGURATION):
        return True
    with suppress(CheckpointError), blaming(folder):  # ModelScope's converter writes the rank files alone
        return _holds_gpt3(source_file(folder / files[0]))
    return False


def key_of(name: str) -> str:
    for ours, theirs in _MODULES.items():
        name = name.replace(ours, theirs)
    return next((new + name.removeprefix(old) for old, new in _RENAMES.items() if name.startswith(old)), name)


def _name_of(key: str) -> str:
    name = next((old + key.removeprefix(new) for old, new in _RENAMES.items() if key.startswith(new)), key)
    for ours, theirs in _MODULES.items():
        name = name.replace(theirs, ours)
    if key_of(name) != key:
        raise CheckpointError(f"{key} is no tensor of ModelScope's GPT-3. Use the tools of the code that saved it.")
    return name


def is_own_config(document: dict[str, Any]) -> bool:
    return bool(document.get("model_type", MODEL_TYPE) == MODEL_TYPE)


def _read_args(root: Path, given: str | None) -> Args:
    """From ModelScope's own config.json, if there is one."""
    paths = [absolute(given), absolute(given) / "config.json"] if given else []
    for config in filter(is_file, (*paths, root / "config.json")):
        if is_own_config(document := read_json(config)):
            return _args_of(document, config)
    return dict(_FIXED_ARGS)


def _args_of(document: dict[str, Any], config: Path) -> Args:
    args = {name: document.get(key, default) for key, (name, default) in SETTINGS.items()}
    with blaming(config):
        args["ffn_hidden_size"] = args["ffn_hidden_size"] or 4 * as_int(args["hidden_size"])
        if not all(as_int(args[name]) for name in ("vocab_size", "num_layers", "num_attention_heads")):
            raise ValueError("one of its sizes is 0")
    return args | _FIXED_ARGS | {"make_vocab_size_divisible_by": 1, "tensor_model_parallel_size": 1}  # no padding


def _rank_files(folder: Path) -> list[Path]:
    present = {int(match[1]) for name in list_folder(folder) if (match := _RANK_FILE.fullmatch(name))}
    ranks, configuration = max(present) + 1, root_of(folder) / CONFIGURATION
    if exists(configuration):
        with blaming(configuration):
            saved = (read_json(configuration).get("megatron") or {}).get("checkpoint_tensor_model_parallel_size")
            if saved is not None and as_int(saved) != ranks:
                raise CheckpointError(
                    f"{configuration} says that the model is in {count(saved, 'file')}, but {folder} has "
                    f"{len(present)}. Restore what is missing, or correct checkpoint_tensor_model_parallel_size."
                )
    if missing := [rank_file(rank) for rank in range(ranks) if rank not in present]:
        raise CheckpointError(f"{folder} lacks {some(missing, 6)}. {RESTORE}")
    return [folder / rank_file(rank) for rank in range(ranks)]


def _require_all_ranks(checkpoint: MegatronCheckpoint, folder: Path) -> None:
    """Nothing need record their number, but only all of them make the attention's output square."""
    rows, columns = checkpoint.state_dict[names.in_layer(0, "self_attention.linear_proj.weight")].shape
    if rows != columns:
        raise CheckpointError(
            f"The {count(checkpoint.ranks, 'rank file')} in {folder} give {columns} of the attention's {rows} columns, "
            f"so files are missing or of different saves. {RESTORE}"
        )


def read_modelscope(location: Location, threads: int, config: str | None) -> MegatronCheckpoint:
    folder, cache = location.tag, PickleCache()
    files = map_in_order(lambda path: read_torch_file(path, cache), _rank_files(folder), threads)
    slices = Slices(_read_args(root_of(folder), config), Layout(len(files)))
    sizes: Counter[str] = Counter()
    for rank, file in enumerate(files):
        with blaming(file.path):
            root = as_mapping(file.root)
            values = as_named(root.get(WRAPPER, root))
            if key_of(names.in_layer(0, "self_attention.linear_qkv.weight")) not in values:
                raise CheckpointError(
                    f"{file.path} is of a ModelScope model other than GPT-3, which is not supported. "
                    "Use ModelScope's convert_megatron_checkpoint."
                )
            tensors = {_name_of(key): file.tensor(value) for key, value in values.items()}
            slices.add(tensors, Placement(rank))
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        sizes.update({"weights": nbytes, "other": max(0, file.file.size - nbytes)})
    with blaming(folder):
        checkpoint = slices.checkpoint(
            location,
            format="modelscope",
            ranks=len(files),
            files=[file.file for file in files],
            open_all=lambda: files,
            sizes=sizes,
            common=Passthrough(files[0].root, files[0]),
        )
        _require_all_ranks(checkpoint, folder)
    return checkpoint
