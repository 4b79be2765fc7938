"""A folder or a Hub id, as a folder. An id may be followed by a subfolder: `org/name/transformer`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from zero2hf.containers.hf_weights import ADAPTER_ENTRIES, MODEL_ENTRIES, find_entry
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.filesystems.files import absolute, is_dir, is_file, lexists

_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?P<subfolder>(?:/\w[\w.-]*)*)")
# One format at a time. diffusers keeps variants such as `.fp16` beside its weights, so its patterns are narrow.
_WEIGHTS = [
    (
        f"{stem}*.{suffix}",
        f"{stem}.{suffix}.index.json",
        *(
            f"diffusion_pytorch_model{end}"
            for end in (f".{suffix}", f"-?????-of-?????.{suffix}", f".{suffix}.index.json")
        ),
    )
    for stem, suffix in (("model", "safetensors"), ("pytorch_model", "bin"))
]


def is_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def is_repository(name: str) -> bool:
    """Whether the Hub would allow it as the id of a whole repository."""
    parts = name.split("/")
    is_allowed = not re.search(r"--|\.\.|\.git$", name) and len(parts) <= 2
    return is_allowed and all(re.fullmatch(r"\w([\w.-]{0,94}\w)?", part, re.ASCII) for part in parts)


def local_folder(name: str) -> Path | None:
    path = absolute(name)
    if is_file(path):
        return path.parent
    return path if is_dir(path) else None


def _split(name: str) -> tuple[str, str]:
    """The repository, and the subfolder as a prefix of its files' names."""
    match = _HUB_ID.fullmatch(name)
    assert match
    return match["repository"], f"{match['subfolder']}/".removeprefix("/")


def cached_folder(name: str, revision: str | None) -> Path | None:
    """What is on this machine of a Hub model, without asking the Hub."""
    if not is_id(name):
        return None
    from huggingface_hub import try_to_load_from_cache

    repository, subfolder = _split(name)
    for config in ("config.json", "model_index.json", "adapter_config.json"):
        try:
            found = try_to_load_from_cache(repository, subfolder + config, revision=revision)
        except (OSError, ValueError):
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit that `revision` stood for when this machine last loaded the model."""
    folder = cached_folder(name, revision)
    return (folder, *folder.parents)[_split(name)[1].count("/")].name if folder else None


def config_file(name: str, beside: Sequence[str] = ()) -> Path:
    """`name` may be the file itself. From the Hub, the files `beside` it come too."""
    path = absolute(name)
    return path if is_file(path) else fetch_folder(name, ["config.json", *beside], False) / "config.json"


def _download(name: str, files: Sequence[str], weights: bool, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    repository, subfolder = _split(name)
    for of_weights in _WEIGHTS if weights else [()]:
        patterns = [subfolder + pattern for pattern in (*files, *of_weights)]
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=patterns), subfolder)
        if is_dir(folder) and find_entry(folder, MODEL_ENTRIES):
            break
    return folder


def fetch_folder(name: str, files: Sequence[str], weights: bool, revision: str | None = None) -> Path:
    """The folder `name`, or else the Hub's."""
    return local_folder(name) or fetch_from_hub(name, files, weights, revision)


def fetch_source(name: str, files: Sequence[str]) -> Path | None:
    """The model or adapter that `name` is on the Hub. `None` if it is more likely a path, whether there or not."""
    if not is_id(name) or lexists(absolute(name.partition("/")[0])) or not ("/" in name or cached_folder(name, None)):
        return None
    try:
        for adapter in ADAPTER_ENTRIES:
            folder = _download(name, [*files, "adapter_config.json", adapter], True, None)
            if find_entry(folder, (*MODEL_ENTRIES, *ADAPTER_ENTRIES)):
                break
        return folder
    except Exception as error:
        if (cached := cached_folder(name, None)) and find_entry(cached, (*MODEL_ENTRIES, *ADAPTER_ENTRIES)):
            return cached
        raise CheckpointError(
            f"{name} does not exist here, and the Hub does not serve it: {_reason(error)} Check the path or the id."
        ) from error


def _reason(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0].partition(". ")[0][:200].rstrip(".") + "."


def fetch_from_hub(name: str, files: Sequence[str], weights: bool, revision: str | None) -> Path:
    """Downloads only `files`, and of the weights one format. Offline, what `from_pretrained` cached is enough."""
    if not is_id(name):
        raise ModelError(f"{name} does not exist. Give the model's folder or its Hub id with --base or --config.")
    try:
        return _download(name, files, weights, revision)
    except Exception as error:
        cached = cached_folder(name, revision)
        if cached and (not weights or find_entry(cached, MODEL_ENTRIES)):
            return cached
        raise ModelError(
            f"{name} is no folder, and the Hub does not serve it: {_reason(error)} "
            "Give the model's folder or its Hub id with --base or --config."
        ) from error
