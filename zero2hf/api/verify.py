"""`zero2hf.verify`."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zero2hf.core import manifest
from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.location import Location
from zero2hf.engine.compare import compare
from zero2hf.engine.progress import progress
from zero2hf.engine.reader import Reader
from zero2hf.filesystems.files import PathLike, absolute, exists
from zero2hf.formats.deepspeed.source import verify_checkpoint
from zero2hf.formats.huggingface.checks import check_structure, verify_export
from zero2hf.formats.huggingface.side_files import warn_if_inside
from zero2hf.formats.huggingface.source import Export, read_export
from zero2hf.formats.megatron import source
from zero2hf.formats.megatron.folders import RELEASE
from zero2hf.models.hints import Hints
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline import compare as pairing
from zero2hf.pipeline.findings import Findings
from zero2hf.pipeline.load import find, open_reader, read_checkpoint
from zero2hf.runs.locate import tags_in
from zero2hf.runs.trainers import MEGATRON
from zero2hf.tensors import FLOAT32, LazyTensor, cast
from zero2hf.text import some
from zero2hf.transforms import cast_model

_OPTIONS = (
    *("tag", "also", "weights", "config", "base", "prefix", "adapter", "adapter_config", "adapter_dir"),
    *("family", "vocab_size"),
    *("no_model_check", "trust_remote_code", "imports", "allow_nonfinite", "num_proc", "quiet", "progress"),
)


@dataclass(frozen=True)
class Difference:
    name: str
    problem: str
    largest: float | None = None
    """The largest absolute difference; `None` where the two cannot be subtracted."""


@dataclass(frozen=True)
class Verification:
    """What `verify` found."""

    ok: bool
    path: Path
    other: Path | None
    faults: tuple[str, ...]
    differences: tuple[Difference, ...]
    tensors: int
    bytes_checked: int
    seconds: float
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def _read(location: Location, options: Options, notes: Notes) -> tuple[Checkpoint, Hints]:
    reader, assembler = open_reader(location, options, notes)
    checkpoint = reader.read(use_masters=options.weights != "module", shape_of=assembler.shape_of)
    return checkpoint, assembler.hints


def _pair_megatron(
    left: Location, right: Location | Export, options: Options, notes: Notes
) -> tuple[pairing.Side, pairing.Side]:
    if isinstance(right, Export):
        return source.pair_megatron_and_model(left, pairing.side_of_export(right), right.config, options)
    if right.trainer.megatron:
        return source.pair_megatron_checkpoints(left, right, options, notes)
    checkpoint, assembler = read_checkpoint(
        right, replace(options, needs_model=True, family=None, vocab_size=None, dtype=FLOAT32), notes
    )
    assembly = cast_model(assembler.build(checkpoint))
    theirs = pairing.Side(dict(assembly.weights.values if assembly.weights else {}), {}, {})
    config = assembly.config_path
    return source.pair_megatron_and_model(left, theirs, config, replace(options, also=(), weights=None))


def _pair(left: Location | Export, right: Location | Export, findings: Findings) -> tuple[pairing.Side, pairing.Side]:
    options, notes = findings.options, findings.notes
    if isinstance(left, Export):
        return (
            pairing.pair_exports(left, right, options)
            if isinstance(right, Export)
            else _pair(right, left, findings)[::-1]
        )
    if left.trainer.megatron:
        return _pair_megatron(left, right, options, notes)
    if isinstance(right, Location) and right.trainer.megatron:
        return _pair_megatron(right, left, options, notes)[::-1]
    if isinstance(right, Export):
        # Where the files do not say how tensors were cut, the export's config can.
        with_config = replace(options, base=options.base or (str(right.config.parent) if right.config else None))
        checkpoint, hints = _read(left, with_config, notes)
        return pairing.pair_checkpoint_and_export(checkpoint, right, hints, options, notes)
    ours, theirs = _read(left, options, notes)[0], _read(right, replace(options, also=()), notes)[0]
    return pairing.side_of_checkpoint(ours), pairing.side_of_checkpoint(theirs)


def _is_made_from_another(found: Location | Export) -> bool:
    return isinstance(found, Export) or (found.trainer is MEGATRON and found.tag.name == RELEASE)


def _same_cast(left: LazyTensor, right: LazyTensor, exports: tuple[bool, bool]) -> tuple[LazyTensor, LazyTensor]:
    """An export was rounded from a checkpoint; otherwise the narrower of the two was, or else the second."""
    if exports[0] != exports[1]:
        dtype = left.dtype if exports[0] else right.dtype
    else:
        dtype = min(right.dtype, left.dtype, key=lambda dtype: dtype.itemsize)
    return cast(left, dtype), cast(right, dtype)


def _differences(left: Location | Export, right: Location | Export, findings: Findings) -> list[Difference]:
    sides = _pair(left, right, findings)
    findings.add(pairing.config_faults(*sides))
    ours, theirs = (side.tensors for side in sides)
    found = [Difference(name, "is only in the first") for name in ours if name not in theirs]
    found += [Difference(name, "is only in the second") for name in theirs if name not in ours]
    pairs, exports = {}, (_is_made_from_another(left), _is_made_from_another(right))
    for name in filter(theirs.__contains__, ours):
        if ours[name].shape == theirs[name].shape:
            pairs[name] = _same_cast(ours[name], theirs[name], exports)
        else:
            found.append(Difference(name, f"has the shapes {ours[name].shape} and {theirs[name].shape}"))
    findings.tensors, findings.nbytes = len(pairs), sum(tensor.nbytes for tensor, _ in pairs.values())
    if not pairs:
        findings.add(["The two have no tensor in common. Check the paths, --prefix and --config."])
    options = findings.options
    with Reader(options.num_proc) as reader, progress("Comparing", findings.nbytes, options.shows_progress) as advance:
        gaps = compare(list(pairs.values()), reader, advance)
        findings.add(reader.faults())
    for (name, (tensor, _)), gap in zip(pairs.items(), gaps, strict=True):
        if gap.elements:
            found.append(Difference(name, f"differs in {gap.elements:,} of {tensor.numel:,} values", gap.largest))
    return found


def _place(found: Location | Export) -> Path:
    return found.tag if isinstance(found, Location) else found.path


def verify(path: PathLike, other: PathLike | None = None, **options: Any) -> Verification:
    """Check every byte of a checkpoint or export; or, given `other`, that the two hold the same weights.

    Faults and differences are returned, not raised: look at `ok`. Takes the options of `zero2hf verify`.
    """
    started = time.monotonic()
    settings = Options.parse(options, _OPTIONS)
    findings = Findings(settings, Notes(settings.quiet))
    first, second, differences = find(path, settings, findings.notes), None, []
    if other is None:
        if isinstance(first, Location) and (
            rest := [tag.name for tag in tags_in(first.tag.parent) if tag != first.tag]
        ):
            findings.notes.remark(f"Only {first.tag.name} is checked, not {some(rest)} beside it. --tag chooses.")
        if isinstance(first, Location) and first.trainer.megatron:
            source.verify_megatron(first, findings)
        elif isinstance(first, Location):
            verify_checkpoint(first, findings)
        else:
            verify_export(first, findings)
    else:
        second = find(other, settings, findings.notes)
        if isinstance(second, Location) and second == first:
            # A model may have been exported into the step's own folder.
            exported = exists(absolute(other) / manifest.NAME) and read_export(absolute(other))
            second = exported or second
        if _place(first) == _place(second):
            findings.notes.warn(f"Both paths lead to {_place(first)}, so it is compared with itself.")
        for side, opposite in ((first, second), (second, first)):
            if isinstance(side, Export):
                check_structure(side, findings)
                if isinstance(opposite, Location):
                    warn_if_inside(side, opposite, findings)
        with findings.noting():
            differences = _differences(first, second, findings)
    return Verification(
        ok=not findings.faults and not differences,
        path=_place(first),
        other=_place(second) if second else None,
        faults=tuple(findings.faults),
        differences=tuple(differences),
        tensors=findings.tensors,
        bytes_checked=findings.nbytes,
        seconds=time.monotonic() - started,
        notes=tuple(findings.notes.remarks),
        warnings=tuple(findings.notes.warnings),
    )
