"""Every fault of a Megatron checkpoint, and its side of a comparison."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from zero2hf.core.location import Location
from zero2hf.core.parallel import with_rows
from zero2hf.engine.blocks import storages_of
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.families.checks import is_derived
from zero2hf.formats.megatron.families.normalized_args import ZERO_CENTRED
from zero2hf.formats.megatron.families.to_hf import MegatronBuilder
from zero2hf.formats.megatron.families.vocabulary import recorded_size
from zero2hf.formats.megatron.read.copies import check_copies
from zero2hf.formats.megatron.read.missing_tensors import warn_of_gaps
from zero2hf.formats.megatron.read.reader import read_megatron
from zero2hf.formats.megatron.read.torch_dist import open_items, read_table
from zero2hf.libraries import skeleton_of
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.compare import Side
from zero2hf.pipeline.findings import Findings
from zero2hf.tensors import FLOAT32
from zero2hf.text import some
from zero2hf.transforms import cast_model


def verify_megatron(location: Location, findings: Findings) -> None:
    threads = findings.options.num_proc
    with findings.noting():
        checkpoint = read_megatron(location, findings.options)
        files = list(checkpoint.state.files)
        storages = {(s.file.path, s.offset): s for s in storages_of(checkpoint.tensors.values())}
        if checkpoint.state.format == "torch_dist":
            files += open_items(location.tag, read_table(location.tag)[1].items, threads).values()
        for member in (member for file in files for member in (*file.storages.values(), *file.records.values())):
            storages.setdefault((member.file.path, member.offset), member)
        findings.read_everything(checkpoint.tensors, (), storages.values())
        if unguarded := sorted({storage.file.path for storage in storages.values() if storage.crc is None}):
            findings.notes.warn(f"{some(unguarded)} have no CRCs, so damage to their values may go unnoticed.")
        warn_of_gaps(checkpoint.state, location.tag, findings.notes)
        check_copies(checkpoint.state.copies, threads)


def pair_megatron_checkpoints(left: Location, right: Location, options: Options, notes: Notes) -> tuple[Side, Side]:
    """Where nothing says which rows are padding, those that only one side has must be zero."""
    states = [read_megatron(location, options).state for location in (left, right)]
    sides = [dict(state.tensors) for state in states]
    for name in set(names.vocabulary_in(sides[0])) & set(names.vocabulary_in(sides[1])):
        rows = [side[name].shape[0] for side in sides]
        sizes = [options.vocab_size or recorded_size(state.args, n) for state, n in zip(states, rows, strict=True)]
        if None in sizes and (size := sizes[0] or sizes[1]) and size < rows[sizes.index(None)]:
            notes.warn(f"Only one of the two says that there are {size} tokens. Later rows were not compared.")
        for side, size in zip(sides, sizes, strict=True):
            side[name] = with_rows(side[name], size or next(filter(None, sizes), max(rows)))
    return Side(sides[0], {}, {}), Side(sides[1], {}, {})


def pair_megatron_and_model(
    location: Location, theirs: Side, config: Path | None, options: Options
) -> tuple[Side, Side]:
    """Without a config, `theirs` is what --raw writes."""
    checkpoint = read_megatron(location, options)
    if config is None and not (options.config or options.base):
        return Side(checkpoint.tensors, {}, {}), theirs
    given = options.config or options.base or str(config)
    options = replace(
        options, config=given, dtype=FLOAT32 if checkpoint.state.args.get(ZERO_CENTRED) else None, extra=("*",)
    )
    assembly = cast_model(MegatronBuilder(checkpoint, options, Notes(silent=True)).build(checkpoint))
    assert assembly.weights and assembly.skeleton
    ours = Side(dict(assembly.weights.values), {}, dict(assembly.extras.values))
    theirs.model = {name: t for name, t in theirs.model.items() if name in ours.model or not is_derived(name)}
    if ours.model.keys() != theirs.model.keys():
        ours.model = (assembly.skeleton).as_loaded(ours.model)
        theirs.model = (skeleton_of(config, options) or assembly.skeleton).as_loaded(theirs.model)
    return ours, theirs
