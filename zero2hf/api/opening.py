"""The steps that every entry point shares: from a path to a checked checkpoint, and on to an assembly."""

from __future__ import annotations

import os

from zero2hf.checkpoints.checkpoint import Checkpoint
from zero2hf.checkpoints.deepspeed.copies import check_copies
from zero2hf.checkpoints.deepspeed.rank_files import RankFiles
from zero2hf.checkpoints.deepspeed.reader import DeepSpeedReader
from zero2hf.checkpoints.deepspeed.save import Save
from zero2hf.checkpoints.export import Export, read_export
from zero2hf.checkpoints.locate import NoCheckpoint, locate, locate_also
from zero2hf.checkpoints.megatron import copies as megatron_copies
from zero2hf.checkpoints.megatron.reader import read_megatron
from zero2hf.checkpoints.trainers import Location
from zero2hf.containers.files import absolute
from zero2hf.errors import UsageError
from zero2hf.models.assemble import Assembler
from zero2hf.models.hints import read_hints
from zero2hf.models.megatron.to_hf import MegatronAssembler
from zero2hf.notes import Notes
from zero2hf.options import Options

PathLike = str | os.PathLike[str]


def find(path: PathLike, options: Options, notes: Notes) -> Location | Export:
    """A training checkpoint if there is one, else Hugging Face weights."""
    adapter_folder = absolute(options.adapter_dir) if options.adapter_dir else None
    try:
        return locate(path, options.tag, notes)
    except NoCheckpoint:
        if export := read_export(absolute(path), adapter_folder):
            return export
        raise


def open_reader(location: Location, options: Options, notes: Notes) -> tuple[DeepSpeedReader, Assembler]:
    also = [locate_also(path, location) for path in options.also]
    save = Save(RankFiles.find([location.tag, *also]), options.num_proc)
    reader = DeepSpeedReader(location, save, options.num_proc, notes)
    return reader, Assembler(location, read_hints(location, reader.first.root), options, notes)


def _read_megatron(location: Location, options: Options, notes: Notes) -> tuple[Checkpoint, MegatronAssembler]:
    checkpoint = read_megatron(location, options)
    assembler = MegatronAssembler(checkpoint, options, notes)
    if not options.dry_run:
        megatron_copies.check_copies(checkpoint.state.copies, options.num_proc)
    return checkpoint, assembler


def read_checkpoint(
    location: Location, options: Options, notes: Notes
) -> tuple[Checkpoint, Assembler | MegatronAssembler]:
    if location.trainer.megatron:
        return _read_megatron(location, options, notes)
    if options.family or options.vocab_size:
        raise UsageError(f"--family and --vocab-size are for Megatron, and {location.tag} is not. Leave them out.")
    reader, assembler = open_reader(location, options, notes)
    checkpoint = reader.read(use_masters=options.weights != "module", shape_of=assembler.shape_of)
    if options.weights is None and not options.dry_run:  # naming --weights says which side to trust
        check_copies(checkpoint.probes, options.num_proc, notes)
    return checkpoint, assembler
