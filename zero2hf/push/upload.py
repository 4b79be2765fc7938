"""Decides what of an export is uploaded, in which form, and what it replaces."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from zlib_ng import zlib_ng

from zero2hf.containers import hf_weights
from zero2hf.core import manifest, side_files
from zero2hf.core.location import Location
from zero2hf.core.manifest import Manifest
from zero2hf.core.model import Document, json_bytes
from zero2hf.core.results import Exported, Push
from zero2hf.errors import CheckpointError, OutputError
from zero2hf.filesystems.files import is_file, parse_json, read_json, read_small, source_file
from zero2hf.filesystems.writes import write_text
from zero2hf.libraries.side_files import is_of_tokenizer
from zero2hf.models.hints import read_hints
from zero2hf.models.peft.configs import CONFIG_NAME
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.push import card
from zero2hf.push.card import Card
from zero2hf.push.privacy import Scrubber
from zero2hf.push.repository import MAIN, Account, Branch, Content
from zero2hf.runs.history import logged_of
from zero2hf.text import some

_BASE = "base_model_name_or_path"
_PUBLIC_SOURCE = ("step", "fingerprint", "run")  # of a manifest's `source`


def _settings_in(folders: Sequence[Path], name: str, key: str) -> Iterator[object]:
    for folder in folders:
        with suppress(CheckpointError):
            yield read_json(folder / name).get(key) if is_file(folder / name) else None


class Upload:
    """One finished export. Only the files that its manifests list leave the machine."""

    def __init__(
        self, result: Exported, steps: Sequence[Location], options: Options, notes: Notes, account: Account | None
    ) -> None:
        self._result, self._steps, self._options, self._notes = result, steps, options, notes
        inside = f"{hf_weights.ADAPTER_FOLDER}/" if result.model_dir else ""
        places = (("", result.model_dir), (inside, result.adapter_dir))
        self._folders = {prefix: folder for prefix, folder in places if folder}  # by their place in the repository
        has_model: Callable[[str], bool] = cache(account.has_model) if account else lambda name: True
        self._scrubber = Scrubber([self._folders[""], *(step.step_folder for step in steps)], self._paths, has_model)

    @cached_property
    def _manifests(self) -> dict[str, Manifest]:
        found = {}
        for prefix, folder in self._folders.items():
            if not (record := Manifest.read(folder)) or not record.is_complete:
                raise OutputError(f"{folder} holds no finished export any more. Convert it again.")
            found[prefix] = record
        return found

    @cached_property
    def _paths(self) -> dict[str, Path]:
        return {at + name: self._folders[at] / name for at, each in self._manifests.items() for name in each.names}

    def _named_bases(self) -> Iterator[object]:
        """The names under which training may have loaded its base, the surest first."""
        step = self._steps[-1]
        yield from _settings_in(list(self._folders.values()), CONFIG_NAME, _BASE)
        yield from _settings_in(step.folders(step.trainer.adapter), CONFIG_NAME, _BASE)
        yield self._options.model.base
        yield from _settings_in(step.folders(step.trainer.config), "config.json", "_name_or_path")
        yield read_hints(step, {}).base
        yield from map(card.base_in_card, step.folders((".", *step.trainer.config)))

    def _generated_card(self, repository: str | None, revision: str) -> Card:
        found = (model[0] for name in self._named_bases() if (model := self._scrubber.hub_model(name)))
        base = self._options.hub.base_id or next((name for name in found if name != repository), None)
        logged = list(map(logged_of, self._steps))
        facts = card.Facts(self._result, self._paths, logged, self._options.model.coefficients or (), base)
        return facts.card(repository, revision, self._scrubber)

    def _written_card(self) -> Card | None:
        """The one that someone put into the export, or else into its step."""
        folders = [self._folders[""], *(step.step_folder for step in self._steps if len(self._steps) == 1)]
        return next((found for found in map(Card.in_folder, folders) if found and found.is_written), None)

    def write_card(self) -> None:
        """Into the export. It is the user's to edit, so the manifest does not list it."""
        folder = self._folders[""]
        present = Card.in_folder(folder)
        if card.NAME not in self._paths and not (present and present.is_written):
            new = self._written_card() or self._generated_card(None, MAIN)
            if (new := new.over(present) if present else new) != present:
                write_text(folder / card.NAME, str(new))

    def _card_for(self, branch: Branch) -> dict[str, bytes]:
        if written := self._written_card():
            return {card.NAME: str(written.scrubbed(self._scrubber)).encode()}
        new = self._generated_card(branch.repository, branch.name)
        if (present := branch.read(card.NAME)) is None:
            return {card.NAME: str(new).encode()}
        with suppress(ValueError):
            if not (earlier := Card.parse(present.decode("utf-8-sig"))).is_written:
                return {card.NAME: str(new.over(earlier)).encode()}
        self._notes.remark(f"The card of {branch.repository} was not written by zero2hf, so it stays as it is.")
        return {}

    def _base_of_adapter(self, config: Document, branch: Branch) -> Document:
        """Its base under a name that works on another machine."""
        name, given = config.get(_BASE), self._options.hub.base_id
        is_exported = isinstance(name, str) and f"{name}/".startswith(f"{self._folders['']}/")
        if not is_exported:
            if given and given != name:
                return {_BASE: given, "revision": None}
            if model := self._scrubber.hub_model(name) or (given and (given, None)):
                return {_BASE: model[0]} | ({"revision": model[1]} if model[1] else {})
        if self._result.model_dir:
            return {_BASE: branch.repository, "revision": None if branch.name == MAIN else branch.name}
        if not is_exported:
            self._notes.warn(
                f"The adapter's base ({name or 'unnamed'}) is not known on the Hub, so the pushed adapter names none. "
                "Pass --base-id to name it."
            )
        return {_BASE: None, "revision": None}

    def _public(self, path: Path, branch: Branch) -> bytes:
        content = read_small(path)
        if not fnmatch(path.name, "*config*.json"):
            return self._scrubber.other_file(path, content)
        document = parse_json(path, content)
        base = self._base_of_adapter(document, branch) if path.name == CONFIG_NAME else {}
        self._scrubber.removed.clear()
        public = self._scrubber.settings(document | dict.fromkeys(base)) | base
        if removed := dict.fromkeys(self._scrubber.removed):
            self._notes.warn(f"{path.name} is pushed without the local paths in {some(removed)}. Set them on the Hub.")
        return content if public == document else (json.dumps(public, indent=2) + "\n").encode()

    def _files(self, branch: Branch) -> dict[str, Content]:
        """With manifests that fit what is uploaded, so that a download passes `verify`."""
        files: dict[str, Content] = {}
        for prefix, record in self._manifests.items():
            crcs = {}
            for name in (name for name in record.names if prefix + name != card.NAME):
                path = self._paths[prefix + name]
                content = files[prefix + name] = (
                    source_file(path) if record.is_weights(name) else self._public(path, branch)
                )
                crcs[name] = zlib_ng.crc32(content) if isinstance(content, bytes) else record.crc(name)
            public = {
                "source": {key: record.content["source"].get(key) for key in _PUBLIC_SOURCE},
                "files": [name for name in crcs if not record.is_weights(name)],
                "crc32": crcs,
            }
            files[prefix + manifest.NAME] = json_bytes(record.content | public)
        return files | self._card_for(branch)

    def _stale(self, files: dict[str, Content], branch: Branch) -> list[str]:
        """What an earlier push uploaded, and whatever else a loader would mix with the new files."""
        stale = set()
        for prefix in ("", f"{hf_weights.ADAPTER_FOLDER}/"):
            if earlier := Manifest.of(side_files.parsed(branch.read(prefix + manifest.NAME) or b"")):
                stale |= {prefix + name for name in (*earlier.names, manifest.NAME) if name != card.NAME}
        folders = {PurePosixPath(name).parent for name in files}
        for path in map(PurePosixPath, branch.files):
            is_loaded = hf_weights.is_weights_name(path.name) or path.name == CONFIG_NAME
            if path.parent in folders and (is_loaded or self._would_mix(str(path))):
                stale.add(str(path))
        return sorted(stale.intersection(branch.files) - files.keys())

    def _would_mix(self, name: str) -> bool:
        """A tokenizer's files belong together, and beside an adapter a config.json stands for a model."""
        if name == "config.json":
            return self._result.model_dir is None
        return is_of_tokenizer(name) and any(map(is_of_tokenizer, self._paths))

    def push(self, branch: Branch) -> Push:
        steps = [step for location in self._steps if (step := logged_of(location).step) is not None]
        what = (
            f"the mean of {len(self._steps)} models" if self._steps[1:] else f"step {steps[0]}" if steps else "a model"
        )
        files, general = self._files(branch), self._options.general
        return branch.commit(files, self._stale(files, branch), f"Upload {what} with zero2hf", general.shows_progress)


def keep_card(result: Exported, steps: Sequence[Location], options: Options, notes: Notes) -> None:
    """Write the card that was asked for. One that an earlier conversion wrote must not describe other weights."""
    folder = result.model_dir or result.adapter_dir
    is_outdated = result.status == "converted" and folder and card.is_generated_in(folder)
    if not options.general.dry_run and (options.hub.model_card or is_outdated):
        Upload(result, steps, options, notes, None).write_card()


class Pusher:
    """Pushes for one command. The token is checked once, at the first need."""

    def __init__(self, options: Options) -> None:
        self._options = options

    @cached_property
    def account(self) -> Account:
        return Account()

    def open(self, repository: str, revision: str, notes: Notes) -> Branch:
        """Raises unless a push there is allowed."""
        options = self._options
        branch = self.account.open(repository, revision, options.hub.public, options.general.dry_run)
        if options.hub.public and branch.private:
            notes.warn(f"{branch.repository} exists and stays private: --public is for a new one. See its settings.")
        return branch

    def push(self, result: Exported, steps: Sequence[Location], branch: Branch, notes: Notes) -> Push:
        if self._options.general.dry_run:
            return branch.result("dry run")
        return Upload(result, steps, self._options, notes, self.account).push(branch)
