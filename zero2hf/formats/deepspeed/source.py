"""Every fault of a training checkpoint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

from zero2hf.containers.bundle import Bundle
from zero2hf.containers.read_ahead import READS_IN_FLIGHT
from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.containers.zip_reader import Outlines
from zero2hf.core.location import Location
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.compare import compare
from zero2hf.engine.pool import map_in_order
from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import whole_file
from zero2hf.formats.deepspeed.read.copies import check_copies
from zero2hf.formats.deepspeed.read.moments import files_below
from zero2hf.formats.deepspeed.read.rank_files import RankFiles
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.read.reader import DeepSpeedCheckpoint, DeepSpeedReader
from zero2hf.models import raw
from zero2hf.pipeline.findings import Findings
from zero2hf.runs.locate import locate_also
from zero2hf.tensors import SourceFile, Storage, cast
from zero2hf.text import some


def _compare_copies_in_full(checkpoint: DeepSpeedCheckpoint, findings: Findings) -> None:
    """Where a file has no CRCs, the 16-bit copy is the only witness of its masters."""
    probes = [probe for probe in checkpoint.probes if storages_of([probe.master])[0].crc is None]
    with Reader(findings.options.num_proc) as reader:
        gaps = compare([(cast(probe.master, probe.copy.dtype), probe.copy) for probe in probes], reader, lambda _: None)
    findings.add(
        f"{probe.file.path} has no CRCs, and {gap.elements:,} values of {probe.name} in it differ from the 16-bit "
        "copy. Unless training changed that copy on purpose, restore the file."
        for probe, gap in zip(probes, gaps, strict=True)
        if gap.elements
    )


def _other_members(files: Sequence[TorchFile], known: Iterable[Storage], findings: Findings) -> list[Storage]:
    """Those that hold bytes and are not among `known`, alone or in a bundle."""
    offsets: dict[SourceFile, list[Sequence[int]]] = {}
    for storage in known:
        offsets.setdefault(storage.file, []).append(
            storage.offsets if isinstance(storage, Bundle) else [storage.offset]
        )
    outlines: Outlines = {}

    def others_of(file: TorchFile) -> list[Storage] | CheckpointError:
        if not file.is_unlisted:
            return [*file.storages.values(), *file.records.values()]
        try:
            places = file.places(outlines)
        except CheckpointError as fault:
            return fault
        seen = set(chain.from_iterable(offsets.get(file.file, ())))
        return [
            Storage(file.file, f"{file.saved_as}/{name}", *p) for name, p in places.items() if p[1] and p[0] not in seen
        ]

    found = map_in_order(others_of, files, READS_IN_FLIGHT)
    findings.add(fault for fault in found if isinstance(fault, CheckpointError))
    return [member for members in found if isinstance(members, list) for member in members]


def verify_checkpoint(location: Location, findings: Findings) -> None:
    options = findings.options
    also = [locate_also(path, location) for path in options.also]
    faults: list[CheckpointError] = []
    save = RankSet(RankFiles.find([location.tag, *also]), options.num_proc, faults)
    findings.add(sorted(faults, key=str))

    checkpoint, files = None, list(save.files.values())
    if not faults:
        with findings.noting():
            checkpoint = DeepSpeedReader(location, save, options.num_proc, findings.notes).read()
            files = list(checkpoint.torch_files)
    weights = raw.as_trained(checkpoint.weights, None) if checkpoint else None
    tensors = checkpoint.tensors if checkpoint else {}
    storages: list[Storage] = storages_of(tensors.values())
    seen = {file.path for file in files} | {storage.file.path for storage in storages}
    for path in (path for folder in save.listing.folders for path in files_below(folder) if path not in seen):
        with findings.noting():
            if path.suffix == ".pt":
                files.append(read_torch_file(path))
            else:
                storages.append(whole_file(path))
    storages += _other_members(files, storages, findings)
    findings.read_everything(tensors, weights.buffers if weights else (), dict.fromkeys(storages))

    if unguarded := sorted({storage.file.path.name for storage in storages if storage.crc is None}):
        findings.notes.warn(f"{some(unguarded)} have no CRCs, so damage to their values may go unnoticed.")
    if checkpoint:
        if checkpoint.masters_lost:
            findings.add([save.listing.missing("all *_optim_states.pt files, and with them the master weights")])
        with findings.noting():
            check_copies(checkpoint.probes, options.num_proc, findings.notes)
            _compare_copies_in_full(checkpoint, findings)
