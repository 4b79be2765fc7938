"""Plans an FSDP checkpoint without its optimizer state, as copies of byte ranges: in a new folder, or in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from zero2hf.containers import dcp, dcp_pickle
from zero2hf.containers.dcp import Metadata
from zero2hf.containers.dcp_pickle import Item
from zero2hf.containers.layout import FileLayout, Placement
from zero2hf.containers.torch_file import persistent_ids, read_torch_file
from zero2hf.containers.torch_records import storage_reference
from zero2hf.containers.torch_writer import zip_layout
from zero2hf.core.location import DEFAULT_OUTPUT
from zero2hf.core.model import Model
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import Stripping
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import UsageError
from zero2hf.filesystems.files import blaming, children_of, files_in, is_file, real_path, source_file, whole_file
from zero2hf.formats.base import Target
from zero2hf.formats.fsdp.chunks import Format
from zero2hf.formats.fsdp.distcp import optimizer_keys_in, read_tables
from zero2hf.formats.fsdp.folders import DISTCP, OPTIMIZER_FILE, is_weights_name
from zero2hf.formats.fsdp.rank_files import without_optimizers
from zero2hf.formats.fsdp.source import FsdpSource
from zero2hf.tensors import Storage, Stored

_STRIPPED = ".weights.distcp"  # under new names, so that the old metadata holds until the new one replaces it


@dataclass
class _Changes:
    """What stripping does to the files of a step."""

    written: dict[Path, FileLayout] = field(default_factory=dict)  # in order: each `.metadata` after its files
    dropped: list[Path] = field(default_factory=list)
    kept: dict[Path, list[Storage]] = field(default_factory=dict)  # the weights' bytes in each file as it is


def _copy_of(path: Path, storages: Sequence[Storage], spans: Iterable[tuple[int, int]] | None = None) -> FileLayout:
    """Ascending spans of a file end to end, by default all of it. They are cut at `storages`, to check those CRCs."""
    file = storages[0].file if storages else whole_file(path).file
    pending = sorted((each for each in storages if each.nbytes), key=lambda storage: -storage.offset)
    pieces = []
    for start, nbytes in [(0, file.size)] if spans is None else spans:
        end = start + nbytes
        while pending and pending[-1].offset + pending[-1].nbytes <= end:
            if (storage := pending.pop()).offset >= start:
                pieces += [Storage(file, "a header", start, storage.offset - start), storage]
                start = storage.offset + storage.nbytes
        pieces.append(Storage(file, "its content", start, end - start))
    offsets = [0, *accumulate(piece.nbytes for piece in pieces)]
    placed = zip(pieces, offsets, strict=False)
    return FileLayout(offsets[-1], (), [Placement(piece.name, Stored.of_bytes(piece), at) for piece, at in placed])


def _without(table: Metadata, keys: set[str], moved: dict[Item, Item]) -> Metadata:
    tensors = {
        key: entry._replace(chunks=[chunk._replace(item=moved.get(chunk.item, chunk.item)) for chunk in entry.chunks])
        for key, entry in table.tensors.items()
        if key not in keys
    }
    objects = {key: moved.get(item, item) for key, item in table.objects.items() if key not in keys}
    return Metadata(tensors, objects, {key: path for key, path in table.paths.items() if key not in keys})


def _strip_distcp(source: FsdpSource, changes: _Changes) -> None:
    listing = source.reader.listing
    tables = read_tables(listing)
    optimizer = optimizer_keys_in(tables.values())
    items = [each for table in tables.values() for each in table.items]
    mixed: dict[str, list[Item]] = {item.file: [] for key, item in items if key in optimizer}
    for item in sorted({item for key, item in items if key not in optimizer and item.file in mixed}):
        mixed[item.file].append(item)

    moved: dict[Item, Item] = {}
    for name, kept in mixed.items():
        path = listing.paths[name]
        changes.dropped.append(path)
        if kept:
            new = path.with_name(path.stem + _STRIPPED)
            starts = accumulate((item.nbytes for item in kept), initial=0)
            moved |= {item: Item(new.name, at, item.nbytes) for item, at in zip(kept, starts, strict=False)}
            changes.written[new] = _copy_of(path, changes.kept.get(path, []), (item[1:] for item in kept))
    for file, table in tables.items():
        if optimizer_keys_in([table]):
            stripped = replace(_without(table, optimizer, moved), saved_as=table.saved_as)
            changes.written[file.path] = FileLayout.of_bytes(dcp.dump_metadata(stripped, dcp_pickle.dumps))
    listed = {item.file for _, item in items}
    if any(name.endswith(_STRIPPED) for name in listed):  # a run may have been killed before it dropped the old files
        changes.dropped += [
            path for path in listing.named(DISTCP) if path.name not in listed and path not in changes.written
        ]


def _strip_file(path: Path, changes: _Changes) -> None:
    file = read_torch_file(path)
    with blaming(path):
        if (root := without_optimizers(file.root)) is not None:
            keys = {storage_reference(reference)[0] for reference in persistent_ids(root)}
            storages = {key: (key, Stored.of_bytes(file.storages[key])) for key in sorted(keys)}
            changes.written[path] = zip_layout(file.saved_as or "archive", root, storages)


class StripTarget(Target[Stripping]):
    """Without an `output`, it strips in place."""

    is_exclusive = False

    def plan(self, model: Model) -> Plan[Stripping]:
        raise AssertionError("a stripped checkpoint is never made from a model")

    def _changes(self, sources: Sequence[FsdpSource]) -> _Changes:
        changes = _Changes()
        for source in sources:
            contents = source.checkpoint.contents
            for storage in storages_of(
                [*contents.tensors.values(), *(each.other.tensor for each in contents.replicas)]
            ):
                changes.kept.setdefault(storage.file.path, []).append(storage)
            source.reader.optimizer_files.require_nothing_else()
            changes.dropped += [path for path in source.reader.optimizer_files.paths if path not in changes.dropped]
            if is_file(source.location.tag):
                _strip_file(source.location.tag, changes)
            elif contents.format is Format.DISTCP:
                _strip_distcp(source, changes)
        return changes

    def rewrite(self) -> Plan[Stripping]:
        source, location = self.source, self.source.location
        assert isinstance(source, FsdpSource)
        siblings = () if self.output is None and source.options.tag else location.siblings
        others = (replace(location, tag=location.tag.with_name(name)) for name in siblings)
        alone = replace(source.options, also=())
        changes = self._changes([source, *(replace(source, location=other, options=alone) for other in others)])

        before = {path: source_file(path).size for path in (*changes.kept, *changes.dropped)}
        before |= {path: source_file(path).size for path in changes.written if is_file(path)}
        after = {path: size for path, size in before.items() if path not in changes.dropped}
        after |= {path: layout.size for path, layout in changes.written.items()}
        result = Stripping(
            checkpoint=location.tag,
            output_dir=self.output,
            bytes_before=sum(before.values()),
            bytes_after=sum(after.values()),
        )
        if self.output:
            return Plan([self._copy(self.output, changes)], result)
        folders = [Folder(path.parent, {path.name: layout}) for path, layout in changes.written.items()]
        # Named from above, a folder goes with its last file: the Trainer takes even an empty one for an optimizer.
        for path in changes.dropped:
            folders.append(Folder(path.parent.parent, {}, stale=partial(list, [f"{path.parent.name}/{path.name}"])))
        return Plan(folders, result, in_place=[storage for storages in changes.kept.values() for storage in storages])

    def _copy(self, output: Path, changes: _Changes) -> Folder:
        """The copy of the step, in which the files that a loader starts from come last."""
        location = self.source.location
        step = location.step_folder
        root = step.parent if is_file(step) else step
        if real_path(output) in (real_path(root), real_path(location.tag)):
            raise UsageError(f"{output} is the checkpoint itself. Use --in-place, or choose another folder.")
        skip = [real_path(output), real_path(step / DEFAULT_OUTPUT)]
        names = {path: path.relative_to(root) for path in files_in(step, skip)}
        for folder in self.source.shared_folders()[1:]:
            theirs = {
                path: location.tag.relative_to(root) / path.name for path in files_in(folder) if path.parent == folder
            }
            taken = set(names.values())
            names |= {path: name for path, name in theirs.items() if name not in taken}

        dropped = set(changes.dropped)
        files = {
            str(name): _copy_of(path, changes.kept.get(path, []))
            for path, name in names.items()
            if path not in dropped and path not in changes.written
        }
        for path, layout in changes.written.items():
            inside = path if path.is_relative_to(root) else location.tag / path.name
            files[str(inside.relative_to(root))] = layout
        tables = [name for name in files if name.endswith(dcp.NAME)]
        entries = list(dict.fromkeys([*tables, *(name for name in files if name == location.trainer.finished)]))
        files |= {name: files.pop(name) for name in entries}

        def stale() -> list[str]:
            """The files of another save, which would be read along with these."""
            places = dict.fromkeys((output / name).parent for name in files)
            paths = (path for place in places for path in children_of(place))
            found = (path for path in paths if is_weights_name(path.name) or OPTIMIZER_FILE.fullmatch(path.name))
            return [str(path.relative_to(output)) for path in found]

        return Folder(output, files, entries, stale)
