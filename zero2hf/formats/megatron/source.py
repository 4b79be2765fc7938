"""Megatron's and ModelScope's checkpoints as a source."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from zero2hf.core.location import Trainer
from zero2hf.core.model import Model
from zero2hf.core.results import Inspection
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import is_dir
from zero2hf.formats.base import Named, Source, tensor_infos
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.checkpoint import (
    BACKENDS,
    RANK_FOLDER,
    RELEASE,
    TRACKER,
    MegatronCheckpoint,
    is_iteration,
    rank_folders,
    tracked,
)
from zero2hf.formats.megatron.families.configs import fitting_families
from zero2hf.formats.megatron.families.family import BUILT_IN
from zero2hf.formats.megatron.families.to_hf import find_config, to_hf
from zero2hf.formats.megatron.read import modelscope
from zero2hf.formats.megatron.read.checks import check_copies, require_no_gaps
from zero2hf.formats.megatron.read.per_rank import read_per_rank
from zero2hf.formats.megatron.read.run_config import NEMO_WEIGHTS
from zero2hf.formats.megatron.read.torch_dist import read_torch_dist
from zero2hf.formats.megatron.tokenizer import find_base_model
from zero2hf.formats.megatron.vocabulary import known_token_count, own_config, recorded_size
from zero2hf.formats.megatron.write.padding import padded
from zero2hf.models.model_folders import ModelFolders
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import Storage

_MEGATRON = Trainer("Megatron", levels_up=0, config=(".", ".."), always_points=True, ordered_by_name=True, extras=())
_NEMO = Trainer("NeMo", levels_up=1, finished=f"{NEMO_WEIGHTS}/{BACKENDS}", extras=())


class MegatronSource(Source[MegatronCheckpoint]):
    pointers = (TRACKER,)
    has_model_names = False

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return is_iteration(folder) or modelscope.holds_modelscope(folder)

    @classmethod
    def trainer_of(cls, folder: Path) -> Trainer:
        if not modelscope.has_rank_files(folder):
            return _NEMO if folder.name == NEMO_WEIGHTS else _MEGATRON
        return Trainer("ModelScope", levels_up=int(modelscope.root_of(folder) != folder), extras=())

    @classmethod
    def is_part(cls, path: Path) -> bool:
        return any(RANK_FOLDER.fullmatch(each.name) and is_dir(each) for each in (path, path.parent))

    @classmethod
    def pointed_at(cls, pointer: Path) -> str:
        return tracked(pointer)

    @classmethod
    def stored_step(cls, folder: Path) -> int | None:
        """NeMo's names hold a loss and a count of samples besides."""
        step = re.search(r"step=(\d+)", folder.parent.name)
        return int(step[1]) if step else None

    def read(self) -> MegatronCheckpoint:
        if self.options.also:
            raise UsageError(
                f"--also is for DeepSpeed. Copy or link all files of the iteration into {self.location.tag}."
            )
        if self.options.weights == "masters":
            raise UsageError("The masters in Megatron's optimizer state cannot be read. Leave out --weights.")
        if modelscope.has_rank_files(self.location.tag):
            config = self.model_options.config or self.model_options.base
            return modelscope.read_modelscope(self.location, self.threads, config)
        read = read_per_rank if rank_folders(self.location.tag) else read_torch_dist
        return read(self.location, self.threads)

    def check_structure(self) -> None:
        require_no_gaps(self.checkpoint)

    def compare_copies(self) -> None:
        check_copies(self.checkpoint.copies, self.threads)

    def other_storages(self) -> list[Storage]:
        checkpoint = self.checkpoint
        files = checkpoint.open_all()
        known = {(storage.file.path, storage.offset) for storage in storages_of(checkpoint.state_dict.values())}
        members = (member for file in files for member in (*file.storages.values(), *file.records.values()))
        by_offset = {(member.file.path, member.offset): member for member in members}
        return [member for start, member in by_offset.items() if start not in known]

    @property
    def default_layout_format(self) -> str:
        return self.checkpoint.format

    @property
    def is_derived(self) -> bool:
        return self.location.tag.name == RELEASE

    def to_model(self, options: ModelOptions) -> Model:
        return to_hf(self.checkpoint, self._with_named_base(options), self.notes)

    def _with_named_base(self, options: ModelOptions) -> ModelOptions:
        """Arguments without the model's shape, as ms-swift 4 saves them, name the model that has it."""
        args = self.checkpoint.args
        if options.config or options.base or "num_layers" in args:
            return options
        base = find_base_model(args, self.location.tag)
        return replace(options, base=str(base)) if base else options

    def _token_count(self) -> int | None:
        checkpoint, options = self.checkpoint, self.model_options
        is_told = options.vocab_size or recorded_size(checkpoint)
        config = None if is_told or "num_layers" not in checkpoint.args else own_config(checkpoint, options, self.notes)
        return known_token_count(checkpoint, options.vocab_size, config)

    def native_pair(self, other: Source[MegatronCheckpoint]) -> tuple[Named, Named]:
        """Rows that may be tokens on either side are compared. Those that only one side has must be padding."""
        assert isinstance(other, MegatronSource)
        ours, theirs = dict(self.checkpoint.state_dict), dict(other.checkpoint.state_dict)
        for name in set(names.vocabulary_in(ours)) & set(names.vocabulary_in(theirs)):
            rows = [ours[name].shape[0], theirs[name].shape[0]]
            tokens = [self._token_count(), other._token_count()]
            longer = rows.index(max(rows))
            if rows[0] != rows[1] and tokens[longer] is None and tokens[1 - longer]:
                raise ModelError(
                    f"{(self, other)[longer].location.tag} has {max(rows)} rows in {name}, of which the other kept "
                    f"{min(rows)}, and does not say how many are tokens. Pass --vocab-size with the tokenizer's size."
                )
            sizes = [count or number for count, number in zip(tokens, rows, strict=True)]
            for side, size in zip((ours, theirs), sizes, strict=True):
                side[name] = padded(side[name], size if all(tokens) else max(sizes))
        return ours, theirs

    def describe(self, report: Inspection) -> tuple[Inspection, list[str]]:
        checkpoint = self.checkpoint
        tensors, args = checkpoint.state_dict, checkpoint.normalized_args
        families, needs = fitting_families(args) if "num_layers" in args else [], []
        sources = ModelFolders(self.location, self._with_named_base(self.model_options), None, None, Notes(silent=True))
        if config := find_config(checkpoint, sources):
            model_type = config.document.get("model_type")
            families = [family for family in BUILT_IN.values() if family.model_type == model_type]
        elif "num_layers" not in args or names.EMBEDDING not in tensors:
            needs = ["--config", "MODEL_FOLDER_OR_ID"]
        elif recorded_size(checkpoint) is None:
            needs = ["--vocab-size", "TOKENS"]
        if len(families) != 1 and "--config" not in needs:
            needs += ["--family", "_OR_".join(family.model_type for family in families) or "FAMILY_JSON"]
        report = replace(
            report,
            format="ModelScope GPT-3" if checkpoint.format == "modelscope" else f"Megatron {checkpoint.format}",
            ranks=checkpoint.ranks,
            parallelism=checkpoint.layout._asdict(),
            step=checkpoint.step,
            precision=checkpoint.precision.name,
            model_class=" or ".join(family.architecture for family in families) or None,
            trained_parameters=sum(tensor.numel for tensor in tensors.values()),
            sizes={use: checkpoint.sizes[use] for use in ("weights", "optimizer", "other")},
            output_bytes=sum(tensor.nbytes for tensor in tensors.values()),
            tensors=tensor_infos(checkpoint),
        )
        return report, needs
