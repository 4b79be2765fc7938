"""A folder or a Hub id, as a folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from zero2hf.containers.hf_weights import MODEL_ENTRIES, find_entry
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import absolute, is_dir, is_file

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHTS = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.*"),
)


def local_folder(name: str) -> Path | None:
    path = absolute(name)
    if is_file(path):
        return path.parent
    return path if is_dir(path) else None


def cached_folder(name: str, revision: str | None) -> Path | None:
    """What is on this machine of a Hub model, without asking the Hub."""
    if not _HUB_ID.fullmatch(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    return Path(found).parent if isinstance(found, str) else None


def config_file(name: str, beside: Sequence[str] = ()) -> Path:
    """`name` may be the file itself. From the Hub, the files `beside` it come too."""
    path = absolute(name)
    return path if is_file(path) else fetch_folder(name, ["config.json", *beside], False) / "config.json"


def fetch_folder(name: str, files: Sequence[str], weights: bool, revision: str | None = None) -> Path:
    """Downloads only `files`, and of the weights one format."""
    if folder := local_folder(name):
        return folder
    if not _HUB_ID.fullmatch(name):
        raise ModelError(f"{name} does not exist. Give the model's folder or its Hub id with --base or --config.")
    from huggingface_hub import snapshot_download

    try:
        for patterns in _WEIGHTS if weights else ((),):
            folder = Path(snapshot_download(name, revision=revision, allow_patterns=[*files, *patterns]))
            if find_entry(folder, MODEL_ENTRIES):
                break
    except Exception as error:
        reason = (str(error).strip() or repr(error)).splitlines()[0][:200]
        raise ModelError(
            f"{name} is no folder, and the Hub does not serve it: {reason} "
            "Give the model's folder or its Hub id with --base or --config."
        ) from error
    assert folder is not None
    return folder
