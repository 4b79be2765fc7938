"""What trainers record about the base model and the adapter outside the usual config files."""

from __future__ import annotations

import ast
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zero2hf.containers.pickles.records import as_mapping, is_mapping
from zero2hf.core.location import Location
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import is_dir, read_json

_CONFIG_TEXT_MOST = 200_000


@dataclass(frozen=True)
class Hints:
    base: str | None = None
    lora: dict[str, Any] | None = None  # arguments of LoraConfig


def _keywords(node: ast.AST | None) -> dict[str, ast.AST]:
    return {word.arg: word.value for word in node.keywords if word.arg} if isinstance(node, ast.Call) else {}


def _from_xtuner(text: str) -> Hints:
    """mmengine pickles its config as Python source. It is parsed, never run."""
    body = ast.parse(text).body
    names = {t.id: s.value for s in body if isinstance(s, ast.Assign) for t in s.targets if isinstance(t, ast.Name)}

    def value(node: ast.AST) -> Any:
        return ast.literal_eval(names.get(node.id, node) if isinstance(node, ast.Name) else node)

    model = _keywords(names.get("model"))
    base = _keywords(model.get("llm")).get("pretrained_model_name_or_path") or names.get("llm_name_or_path")
    lora = _keywords(model.get("lora") or model.get("llm_lora"))
    arguments = {key: value(node) for key, node in lora.items() if key != "type"}
    # Where a size is left to PEFT's default, that default may have changed since.
    complete = {"r", "lora_alpha"} <= arguments.keys()
    return Hints(str(value(base)) if base else None, {"peft_type": "LORA", **arguments} if complete else None)


def read_hints(location: Location, client_state: dict[Any, Any]) -> Hints:
    meta = client_state.get("meta")
    text = as_mapping(meta).get("cfg") if is_mapping(meta) else None
    if isinstance(text, str) and len(text) < _CONFIG_TEXT_MOST:
        try:
            return _from_xtuner(text)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return Hints()
    for folder in (location.step_folder, *location.folders(location.trainer.config)):
        with suppress(CheckpointError):  # ms-swift's, if it is there and not some other program's
            arguments = read_json(folder / "args.json")
            names = [name for key in ("model_dir", "model") if isinstance(name := arguments.get(key), str)]
            if "model_dir" in arguments and names:
                return Hints(next((name for name in names if not in_bucket(name) and is_dir(Path(name))), names[-1]))
    return Hints()
