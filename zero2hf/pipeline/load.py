"""The steps that every entry point shares: from a path to a checked checkpoint, and on to an assembly."""

from __future__ import annotations

from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.location import Location
from zero2hf.errors import CheckpointError, UsageError
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.formats.deepspeed.read.copies import check_copies
from zero2hf.formats.deepspeed.read.rank_files import RankFiles
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.read.reader import DeepSpeedReader
from zero2hf.formats.huggingface.source import Export, read_export
from zero2hf.formats.megatron.families.to_hf import MegatronBuilder
from zero2hf.formats.megatron.read import copies as megatron_copies
from zero2hf.formats.megatron.read.reader import read_megatron
from zero2hf.models.build import ModelBuilder
from zero2hf.models.hints import read_hints
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.runs.locate import NoCheckpoint, locate, locate_also


def find(path: PathLike, options: Options, notes: Notes) -> Location | Export:
    """A training checkpoint if there is one, else Hugging Face weights."""
    adapter_folder = absolute(options.adapter_dir) if options.adapter_dir else None
    try:
        return locate(path, options.tag, notes)
    except NoCheckpoint:
        if export := read_export(absolute(path), adapter_folder):
            return export
        raise


def open_reader(location: Location, options: Options, notes: Notes) -> tuple[DeepSpeedReader, ModelBuilder]:
    also = [locate_also(path, location) for path in options.also]
    save = RankSet(RankFiles.find([location.tag, *also]), options.num_proc)
    reader = DeepSpeedReader(location, save, options.num_proc, notes)
    return reader, ModelBuilder(location, read_hints(location, reader.first.root), options, notes)


def _read_megatron(location: Location, options: Options, notes: Notes) -> tuple[Checkpoint, MegatronBuilder]:
    checkpoint = read_megatron(location, options)
    assembler = MegatronBuilder(checkpoint, options, notes)
    if not options.dry_run:
        megatron_copies.check_copies(checkpoint.state.copies, options.num_proc)
    return checkpoint, assembler


def read_checkpoint(
    location: Location, options: Options, notes: Notes
) -> tuple[Checkpoint, ModelBuilder | MegatronBuilder]:
    if location.trainer.megatron:
        return _read_megatron(location, options, notes)
    if options.family or options.vocab_size:
        raise UsageError(f"--family and --vocab-size are for Megatron, and {location.tag} is not. Leave them out.")
    reader, assembler = open_reader(location, options, notes)
    checkpoint = reader.read(use_masters=options.weights != "module", shape_of=assembler.shape_of)
    forced = options.dtype or location.trainer.dtype
    if checkpoint.masters_lost and options.weights != "module":
        problem = f"{checkpoint.location.tag} has no *_optim_states.pt files, which hold the master weights"
        if forced not in (None, checkpoint.precision) or options.weights == "masters":
            raise CheckpointError(f"{problem}. Restore them, or pass --weights module for the 16-bit copy.")
        notes.warn(f"{problem}. The {checkpoint.precision} copy that training used is exported.")
    if options.weights is None and not options.dry_run:  # naming --weights says which side to trust
        check_copies(checkpoint.probes, options.num_proc, notes)
    return checkpoint, assembler
