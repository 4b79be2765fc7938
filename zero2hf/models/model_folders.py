"""Where the config, the tokenizer and the base model's weights come from."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from zero2hf.containers.hf_weights import MODEL_ENTRIES, find_entry, read_weights
from zero2hf.core.location import Location
from zero2hf.core.model import Document
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.filesystems.files import absolute, exists, is_file, list_folder, modified_ns, read_json, real_path
from zero2hf.libraries import find_library
from zero2hf.libraries.side_files import HUB_PATTERNS, collect_side_files, has_tokenizer
from zero2hf.libraries.transformers.special_tokens import count_tokens, token_ids
from zero2hf.models import hub
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import LazyTensor
from zero2hf.text import some


@dataclass(frozen=True)
class Base:
    """The saved model that training started from."""

    folder: Path
    document: Document  # its config, or nothing
    tensors: dict[str, LazyTensor]  # under their on-disk names


class ModelFolders:
    """The folders of one checkpoint. `named` is the base that it mentions, which is fetched only when needed."""

    def __init__(
        self, location: Location, options: ModelOptions, named: str | None, revision: str | None, notes: Notes
    ):
        self._location, self._options, self._notes = location, options, notes
        self.named, self._revision = named, revision
        self._near = location.folders(location.trainer.config)
        self._given = hub.fetch_folder(options.config, HUB_PATTERNS, weights=False) if options.config else None
        self._base = hub.fetch_folder(options.base, HUB_PATTERNS, weights=False) if options.base else None

    @property
    def folders(self) -> list[Path]:
        """Training may have added tokens, so what lies beside the checkpoint comes first."""
        near = [*self._location.folders(self._location.trainer.tokenizer), *self._near]
        return [*near, *filter(None, (self._given, self._base))]

    def find_config(self) -> Path | None:
        if self._options.config and self._given:
            path = absolute(self._options.config)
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

    def _named_folders(self) -> tuple[list[Path], list[Path]]:
        """The folders that training may have loaded, and those of that name that it more likely wrote.

        `from_pretrained` takes a name for a folder relative to where it runs, which is here or above the
        checkpoint, and otherwise for a Hub id.
        """
        name, step = os.path.expanduser(self.named or ""), self._location.step_folder
        here, is_id = absolute(name), hub.is_id(name)
        paths = [here, *(root / name for root in step.parents)] if name else []
        found = {real_path(path): path for path in reversed(paths) if is_file(path / "config.json")}
        cached = hub.cached_folder(name, self._revision)
        is_cached = cached is not None and find_entry(cached, MODEL_ENTRIES) is not None
        loaded: list[Path] = []
        written: list[Path] = []
        for real, path in found.items():
            holds_step = real in real_path(step).parents
            is_doubtful = holds_step or is_cached or (is_id and name.count("/") == 1 and path != here)
            is_output = (holds_step and is_id) or (is_doubtful and self._is_newer(path))
            (written if is_output else loaded).append(path)
        if cached and here not in loaded and (is_cached or not loaded):
            loaded.append(cached)
        return loaded, written

    def _is_newer(self, folder: Path) -> bool:
        entry = find_entry(folder, MODEL_ENTRIES)
        return entry is not None and modified_ns(entry) > modified_ns(self._location.tag)

    def named_on_this_machine(self) -> Path | None:
        """The folder of the named base, if exactly one can be it."""
        loaded, _ = self._named_folders()
        return loaded[0] if len(loaded) == 1 else None

    def is_near(self, config: Path) -> bool:
        """Whether `config` lies with the checkpoint, and so is training's own."""
        return config.parent in self._near

    def lacks_trainers_config(self, origin: Path) -> bool:
        """Whether the Trainer saved a tokenizer, but not the config that it aligned with it, as happens under PEFT."""
        for folder in self._near:
            is_trainers = exists(folder / "training_args.bin") or exists(folder / "trainer_state.json")
            if is_trainers and has_tokenizer(list_folder(folder)):
                return not exists(folder / "config.json") and origin.parent != folder
        return False

    def has_first_rows(self, origin: Path, base: Path, is_shown_by_tensors: bool) -> bool:
        """Whether a vocabulary that is smaller than that of `base` is training's, and is the base's first tokens."""
        ours = token_ids(collect_side_files([folder for folder in self.folders if folder != base]))
        theirs = token_ids(collect_side_files([base]))
        if any(theirs.get(token, number) != number for token, number in ours.items()):
            return False
        return is_shown_by_tensors or self.is_near(origin) or bool(ours)

    def tokens_beyond(self, base: Path) -> int:
        """How many tokens training's tokenizer has, if that is more than the tokenizer of `base` has; else 0."""
        tokens = count_tokens(collect_side_files(self.folders))
        return tokens if tokens > count_tokens(collect_side_files([base])) else 0

    def _use_named(self, weights: bool) -> Path:
        assert self.named
        loaded, written = self._named_folders()
        if len(loaded) > 1:
            raise ModelError(f"The base model '{self.named}' could be any of {some(loaded)}. Pass --base.")
        if not loaded and (unfit := next(iter(written), None) or hub.local_folder(self.named)):
            raise ModelError(
                f"{unfit} is named like the base model '{self.named}', but does not seem to be what training loaded. "
                "Pass --base."
            )
        if loaded and loaded[0] != hub.cached_folder(self.named, self._revision):
            folder = loaded[0]
        else:  # the Hub may have moved on since the cache was filled
            revision = hub.cached_commit(self.named, self._revision) or self._revision
            folder = hub.fetch_from_hub(self.named, HUB_PATTERNS, weights, revision)
        self._notes.remark(f"Using the base model that the checkpoint names: {folder}.")
        self._base = folder
        return folder

    def require_base(self) -> Base | None:
        """The base with all its weights, downloaded if need be. `None` if none is given or named."""
        if self._options.base:
            folder = hub.fetch_folder(self._options.base, HUB_PATTERNS, weights=True)
        elif self.named:
            folder = self._use_named(weights=True)
        else:
            return None
        if (base := read_base(folder)) is None:
            raise ModelError(f"{folder} has no weights to fill in the frozen ones. Give --base the whole base model.")
        if base.document.get("quantization_config"):
            raise ModelError(f"The base model in {folder} is quantised. Give --base the unquantised model.")
        return base

    def base_at_hand(self) -> Base | None:
        """--base, or for a merge the named base, if its weights are on this machine and not quantised."""
        base = None
        if self._options.base and self._base:
            base = read_base(self._base)
        elif self._options.merge_lora and (folder := self.named_on_this_machine()):
            with suppress(CheckpointError):
                base, self._base = read_base(folder), folder
        return None if base is None or base.document.get("quantization_config") else base


def _config_in(folder: Path) -> Document:
    return read_json(folder / "config.json") if exists(folder / "config.json") else {}


def read_base(folder: Path) -> Base | None:
    """`None` for a folder without weights."""
    entry = find_entry(folder, MODEL_ENTRIES)
    return Base(folder, _config_in(folder), read_weights(entry)) if entry else None
