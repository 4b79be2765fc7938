"""Keeps local paths, with the user names in them, and credentials out of what is uploaded."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from zero2hf.errors import OutputError
from zero2hf.filesystems.files import absolute, is_dir, lexists, real_path
from zero2hf.models import hub

PLACEHOLDER = "LOCAL_PATH"

_CREDENTIAL = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bA[KS]IA[A-Z0-9]{16}\b|\bgh[pousr]_\w{36,}|\bsk-[\w-]{32,}"
    r"|(?<=://)[^\s/:@]+:[^\s/@]+@|(?<=[?&])(?i:[\w-]*(sig|signature|token|credential|key))=[^\s&\"')]+"
)
_SECRET_KEY = re.compile(
    r"_?(token|.*(auth|hf|hub|access|api|session)_token|.*(api|access|secret)_?key|.*(secret|password))"
)
_PATH_KEY = re.compile(r"(.*_)?(path|dir|directory|file|folder|checkpoint|tower|base_model|model_name|model_id)s?")
_CONTENT_KEY = re.compile(r"id2label|label2id|.*(tokens?|tokens_decoder|template|prompts?|strings|pattern|regex)")
_PATH = re.compile(r"(~\w*|\.\.?)/.*|(/+[^/\n]+){2,}/*|[A-Za-z]:\\.*|(?!https?:)[a-z][a-z0-9]+://.*")
_SNAPSHOT = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?")
_PATH_IN_TEXT = re.compile(
    r"(?:(?:(?<![^\W_])(?<![:/.~<>)\]}-])|(?<=\w/))"  # by itself, or pasted after a URL as the Trainer's cards have it
    r"""(?:~\w*|/(?P<top>[\w.-]+))/|\b(?:s3a?|gs|az|file)://)[^\s"'`<>|,;)\]]+"""
)
_USUAL_TOPS = {"home", "Users", "root", "mnt", "scratch", "data", "workspace", "fsx", "lustre", "gpfs", "nfs"}
_SYSTEM_TOPS = {"usr", "bin", "dev", "etc", "proc", "sys"}


def without_credentials(text: str) -> str:
    from huggingface_hub import get_token

    token = get_token()
    return _CREDENTIAL.sub("", text.replace(token, "") if token and len(token) > 7 else text)


@dataclass
class Scrubber:
    """For the files of one export."""

    places: Sequence[Path]  # the export and its steps
    names: Collection[str]  # of the files that are uploaded, to which a relative path may rightly lead
    has_model: Callable[[str], bool]  # whether the Hub has it
    removed: list[str] = field(default_factory=list)  # the keys whose values had to go
    _known: set[str] = field(default_factory=set)  # those values, which prose may repeat

    def hub_model(self, name: object) -> tuple[str, str | None] | None:
        """The id and the commit that a model's name stands for, unless it is a folder of the user's own."""
        if not isinstance(name, str):
            return None
        if cached := _SNAPSHOT.fullmatch(name):
            return cached["name"].replace("--", "/"), cached["commit"]
        if not hub.is_repository(name):
            return None
        if hub.cached_folder(name, None):
            return name, None
        roots = [absolute("."), *(root for place in self.places for root in place.parents)]
        is_folder = any(lexists(root / name / "config.json") for root in roots)
        return (name, None) if not is_folder and self.has_model(name) else None

    def _is_local(self, key: str, value: str) -> bool:
        if _PATH.fullmatch(value):
            return True
        is_uploaded = any(f"{name}/".startswith(f"{value}/") for name in self.names)
        is_path = "/" in value or key.endswith("name_or_path")
        is_web = value.startswith(("http://", "https://"))
        return bool(_PATH_KEY.fullmatch(key) and value and is_path and not is_web and not is_uploaded)

    def settings(self, value: Any, key: str = "") -> Any:
        """A config or a card's metadata. A path in the Hub's cache becomes its id, and any other `null`."""
        if _CONTENT_KEY.fullmatch(key):  # a token or a label may well look like a path
            return value
        if isinstance(value, dict):
            secrets = [name for name, item in value.items() if _SECRET_KEY.fullmatch(str(name).lower())]
            kept = {name: item for name, item in value.items() if name not in secrets or not isinstance(item, str)}
            kept = {name: self.settings(item, str(name)) for name, item in kept.items()}
            # Loaders set these themselves, and would take a null for a name.
            return {name: item for name, item in kept.items() if item is not None or not _is_reset(name, value[name])}
        if isinstance(value, list):
            return [self.settings(item, key) for item in value]
        if not isinstance(value, str):
            return value
        if not self._is_local(key, value):
            return self.text(value)
        if model := self.hub_model(value):
            return model[0]
        self._known |= {value} if "/" in value else set()
        self.removed += [] if _is_reset(key, value) else [key]
        return None

    def text(self, text: str) -> str:
        """Prose, in which a path counts as local if it begins like one of this machine or of a usual cluster."""

        def replacement(path: re.Match[str]) -> str:
            top = path["top"]
            if top and top not in _USUAL_TOPS and (top in _SYSTEM_TOPS or not is_dir(Path("/", top))):
                return path[0]
            cached = _SNAPSHOT.fullmatch(path[0])
            return cached["name"].replace("--", "/") if cached else PLACEHOLDER

        for known in sorted(self._known, key=len, reverse=True):
            text = re.sub(rf"{re.escape(known)}(?![\w/-])", PLACEHOLDER, text)
        return _PATH_IN_TEXT.sub(replacement, without_credentials(text))

    def _own_paths(self) -> list[bytes]:
        """Where the user's things lie, innermost first."""
        folders = {absolute("~"), *(place.parent for place in self.places)}
        folders |= set(map(real_path, folders))
        return sorted((os.fsencode(each) for each in folders if len(each.parts) > 2), key=len, reverse=True)

    def other_file(self, path: Path, content: bytes) -> bytes:
        """Code, vocabularies and data, which cannot be rewritten without changing what they do."""
        for own in self._own_paths() if path.suffix in (".model", ".spm") else ():
            content = content.replace(own, b"_" * len(own))  # SentencePiece records its input; lengths must stay
        text = content.decode("latin-1")
        if without_credentials(text) != text and path.suffix in (".py", ".jinja", ""):
            raise OutputError(f"{path} holds a credential. Take it out where the file came from, and convert again.")
        if own_path := next((own for own in self._own_paths() if own + b"/" in content), None):
            raise OutputError(
                f"{path} holds the local path {os.fsdecode(own_path)}. "
                "Take it out where the file came from, and convert again."
            )
        return content


def _is_reset(key: object, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"_?name_or_path|cache_dir|\w+_file", str(key)) is not None
