"""Where the config, the tokenizer and the base model's weights come from."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from zero2hf.containers.hf_weights import MODEL_ENTRIES, find_entry, read_weights
from zero2hf.core.location import Location
from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import exists, is_file, read_json, real_path
from zero2hf.libraries import find_library
from zero2hf.libraries.side_files import HUB_PATTERNS, collect_side_files, count_tokens
from zero2hf.models import hub
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import LazyTensor


@dataclass(frozen=True)
class Base:
    folder: Path
    tensors: dict[str, LazyTensor]  # under their on-disk names


class ModelFolders:
    """`named` is the base model that the checkpoint itself mentions. It is fetched only when it is needed."""

    def __init__(
        self, location: Location, options: ModelOptions, named: str | None, revision: str | None, notes: Notes
    ):
        self._location, self._options, self._notes = location, options, notes
        self.named, self._revision = named, revision
        self._files = [*HUB_PATTERNS, *(["*.py"] if options.trust_remote_code else [])]
        self._near = location.folders(location.trainer.config)
        self._given = hub.fetch_folder(options.config, self._files, weights=False) if options.config else None
        self._base = hub.fetch_folder(options.base, self._files, weights=False) if options.base else None

    @property
    def folders(self) -> list[Path]:
        """Training may have added tokens, so what lies beside the checkpoint comes first."""
        near = [*self._location.folders(self._location.trainer.tokenizer), *self._near]
        return [*near, *filter(None, (self._given, self._base))]

    def find_config(self) -> Path | None:
        if self._options.config and self._given:
            path = Path(self._options.config).expanduser()
            path = path if is_file(path) else self._given / "config.json"
            if not is_file(path):
                raise ModelError(f"{self._given} has no config.json. Give --config the model's folder or Hub id.")
            return path
        for folder in (*self._near, *filter(None, [self._base])):
            # A run folder may hold the config of something else, DeepSpeed's own for one.
            if exists(folder / "config.json") and find_library(folder / "config.json"):
                return folder / "config.json"
        return None

    def require_config(self) -> Path:
        if self.find_config() is None and self.named and not self._base:
            self._use_named(weights=False)
        if path := self.find_config():
            return path
        places = ", ".join(map(str, (*self._near, *filter(None, [self._base]))))
        raise ModelError(
            f"There is no model's config.json in {places}. Pass --config or --base with the model's folder or "
            "Hub id, or --raw for the bare state dict."
        )

    def named_on_this_machine(self) -> Path | None:
        """A relative path was relative to where training ran, which is usually above the checkpoint."""
        if not self.named:
            return None
        roots = [Path.cwd(), *self._location.step_folder.parents]
        paths = (root / os.path.expanduser(self.named) for root in roots)
        found = {str(real_path(path)): path for path in paths if is_file(path / "config.json")}
        if len(found) > 1:
            self._notes.warn(f"The base model '{self.named}' could be any of {', '.join(found)}, so none is used.")
            return None
        return next(iter(found.values()), None) or hub.cached_folder(self.named, self._revision)

    def named_differs(self, document: Document) -> bool:
        """Whether the named base is at hand and has another vocabulary than the config `document`."""
        folder = self.named_on_this_machine()
        return folder is not None and vocabulary_of(read_json(folder / "config.json")) != vocabulary_of(document)

    def added_beyond_vocabulary(self, base: Path | None) -> str | None:
        """Says so if training's tokenizer has tokens that neither the base's tokenizer nor its embedding has."""
        if base is None or not exists(base / "config.json"):
            return None
        rows, tokens = vocabulary_of(read_json(base / "config.json")), count_tokens(collect_side_files(self.folders))
        if rows is None or tokens <= max(rows, count_tokens(collect_side_files([base]))):
            return None
        return f"Training's tokenizer has {tokens} tokens, but the embedding in {base} has {rows} rows."

    def _use_named(self, weights: bool) -> Path:
        assert self.named
        folder = self.named_on_this_machine()
        if folder is None and hub.local_folder(self.named):
            raise ModelError(f"It is not clear which folder the base model '{self.named}' is. Pass --base.")
        if folder is None or (weights and folder == hub.cached_folder(self.named, self._revision)):
            folder = hub.fetch_folder(self.named, self._files, weights, self._revision)
        self._notes.remark(f"Using the base model that the checkpoint names: {folder}.")
        self._base = folder
        return folder

    def base(self, needed: bool) -> Base | None:
        """Without `needed`, only what --base holds already; nothing large is downloaded."""
        if self._options.base:
            folder = hub.fetch_folder(self._options.base, self._files, weights=needed)
        elif needed and self.named:
            folder = self._use_named(weights=True)
        else:
            return None
        base = read_base(folder)
        if needed and base is None:
            raise ModelError(f"{folder} has no weights to fill in the frozen ones. Give --base the whole base model.")
        if needed and _is_quantised(folder):
            raise ModelError(f"The base model in {folder} is quantised. Give --base the unquantised model.")
        return base


def vocabulary_of(config: Document) -> int | None:
    size = config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")
    return size if isinstance(size, int) else None


def _is_quantised(folder: Path) -> bool:
    config: Document = read_json(folder / "config.json") if exists(folder / "config.json") else {}
    return bool(config.get("quantization_config"))


def read_base(folder: Path) -> Base | None:
    entry = find_entry(folder, MODEL_ENTRIES)
    return Base(folder, read_weights(entry)) if entry else None
