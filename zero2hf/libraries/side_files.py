"""The files besides the weights that make a folder loadable: tokenizer, processor, chat template, code."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path

from zero2hf import limits
from zero2hf.filesystems.files import blaming, is_dir, is_file, is_plain_name, list_folder, read_small, source_file

# A tokenizer's files belong together, so they all come from one folder.
_TOKENIZER = (
    "tokenizer*.json",
    "tokenizer.model*",
    "special_tokens_map.json",
    "added_tokens.json",
    "*vocab*.json",
    "vocab*.txt",
    "merges.txt",
    "tekken.json",
    "normalizer.json",
    "emoji.json",
    "dict.txt",
    "bpe.codes",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.tokenizer",
)
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_SINGLES = (
    "generation_config.json",
    "*processor_config.json",
    "audio_tokenizer_config.json",
    "*_tokenizer/*",
    "spk_dict.pt",  # Omni's voices
)
_DATA = ("*.pt", "*.npy", "*.npz", "*.mvn")
_NOT_DATA = re.compile(r"model|optim|scheduler|scaler|rng|state|consolidated|checkpoint|adapter|extra_tensors")
NOTICES = ("README.md", "LICENSE*", "NOTICE*", "USE_POLICY*")  # they go with a model that is only converted
HUB_PATTERNS = ("config.json", *_TOKENIZER, *_TEMPLATES, *_SINGLES, "*.py")


def _matching(folder: Path, patterns: Iterable[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    names = list_folder(folder) if is_dir(folder) else []
    for pattern in patterns:
        outer, _, inner = pattern.partition("/")
        for name in (name for name in names if fnmatch(name, outer)):
            if inner:
                found |= {f"{name}/{key}": path for key, path in _matching(folder / name, [inner]).items()}
            elif is_file(folder / name):
                found[name] = folder / name
    return found


def read_side_file(path: Path) -> bytes:
    """A file to be copied. One that its loader could not parse, as after a full disk, is refused."""
    data = read_small(path)
    with blaming(path):
        if path.suffix == ".json":
            data = data.removeprefix(codecs.BOM_UTF8)  # loaders choke on the mark
            json.loads(data.decode(), object_pairs_hook=len)  # without keeping a vocabulary's mapping
        elif not data and any(fnmatch(path.name, pattern) for pattern in _TOKENIZER):
            raise ValueError("it is empty")
    return data


def collect_side_files(folders: Sequence[Path]) -> dict[str, bytes]:
    """From the first of `folders` that has each."""
    paths: dict[str, Path] = {}
    for folder in reversed(folders):
        paths |= _matching(folder, _SINGLES)
    for folder in folders:
        if tokenizer := _matching(folder, _TOKENIZER):
            paths |= tokenizer | _matching(folder, _TEMPLATES)
            break
    else:
        paths |= next(filter(None, (_matching(folder, _TEMPLATES) for folder in folders)), {})
    return {name: read_side_file(path) for name, path in sorted(paths.items())}


def collect_data_files(folder: Path) -> dict[str, bytes]:
    """What a model's code may load from its folder besides weights, such as voices or filter banks."""
    paths = {name: path for name, path in _matching(folder, _DATA).items() if not _NOT_DATA.search(name)}
    return {name: read_small(path) for name, path in paths.items() if source_file(path).size <= limits.HEADER_BYTES}


def is_of_tokenizer(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in (*_TOKENIZER, *_TEMPLATES))


def has_tokenizer(files: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for name in files for pattern in (*_TOKENIZER, "*processor_config.json"))


def _auto_map_modules(files: Mapping[str, bytes]) -> Iterator[str]:
    for name, content in files.items():
        if name.endswith("config.json") and b"auto_map" in content:
            references = json.dumps(json.loads(content).get("auto_map"))
            yield from re.findall(r'"(\w+)\.\w+"', references)  # those with `repo--` stay on the Hub


def collect_code(files: Mapping[str, bytes], folders: Sequence[Path]) -> dict[str, bytes]:
    """The modules that the configs among `files` name, and all that those import beside themselves."""
    code: dict[str, bytes] = {}
    pending = list(_auto_map_modules(files))
    while pending:
        name = f"{pending.pop()}.py"
        path = next((folder / name for folder in folders if is_file(folder / name)), None)
        if path and name not in code and is_plain_name(name):
            code[name] = read_small(path)
            text = code[name].decode("utf-8", "replace")
            pending += re.findall(r"^\s*from\s+\.(\w+)\s+import", text, re.MULTILINE)
            for names in re.findall(r"^\s*from\s+\.\s+import\s+(.+)", text, re.MULTILINE):
                pending += re.findall(r"\w+", names)
    return code


def missing_code(files: Mapping[str, bytes]) -> list[str]:
    """The modules that the configs among `files` name, and that are not among them."""
    return sorted({f"{module}.py" for module in _auto_map_modules(files)} - files.keys())
