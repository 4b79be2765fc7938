"""Megatron's and ModelScope's checkpoints as a source."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from zero2hf.core.location import Trainer
from zero2hf.core.model import Model
from zero2hf.core.parallel import with_rows
from zero2hf.core.results import Inspection
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import is_dir, matching, read_json
from zero2hf.formats.base import Named, Source, tensor_infos
from zero2hf.formats.megatron import folders, modelscope_folder, names
from zero2hf.formats.megatron.families.configs import fitting_families
from zero2hf.formats.megatron.families.family import BUILT_IN
from zero2hf.formats.megatron.families.normalized_args import normalized_args
from zero2hf.formats.megatron.families.to_hf import MegatronBuilder, config_for
from zero2hf.formats.megatron.families.vocabulary import own_config, recorded_size, true_size
from zero2hf.formats.megatron.read.copies import check_copies
from zero2hf.formats.megatron.read.missing_tensors import require_no_gaps
from zero2hf.formats.megatron.read.reader import MegatronCheckpoint, read_megatron
from zero2hf.formats.megatron.read.torch_dist import open_items, read_table
from zero2hf.libraries.transformers.config import vocabulary_of
from zero2hf.models.model_folders import ModelFolders
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import Storage

_MEGATRON = Trainer("Megatron", levels_up=0, config=(".", ".."), always_points=True, ordered_by_name=True, extras=())


class MegatronSource(Source[MegatronCheckpoint]):
    pointers = (folders.TRACKER,)

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return folders.is_iteration(folder) or modelscope_folder.holds_modelscope(folder)

    @classmethod
    def trainer_of(cls, folder: Path) -> Trainer:
        if not matching(folder, modelscope_folder.PATTERNS[:1]):
            return _MEGATRON
        return Trainer("ModelScope", levels_up=int(modelscope_folder.root_of(folder) != folder), extras=())

    @classmethod
    def is_part(cls, path: Path) -> bool:
        return any(folders.RANK_FOLDER.fullmatch(each.name) and is_dir(each) for each in (path, path.parent))

    @classmethod
    def pointed_at(cls, pointer: Path) -> str:
        return folders.tracked(pointer)

    def read(self) -> MegatronCheckpoint:
        if self.options.also:
            raise UsageError(
                f"--also is for DeepSpeed. Copy or link all files of the iteration into {self.location.tag}."
            )
        if self.options.weights == "masters":
            raise UsageError("The masters in Megatron's optimizer state cannot be read. Leave out --weights.")
        return read_megatron(self.location, self.threads, self.model_options.config or self.model_options.base)

    def check_structure(self) -> None:
        require_no_gaps(self.checkpoint.state, self.location.tag)

    def compare_copies(self) -> None:
        check_copies(self.checkpoint.state.copies, self.threads)

    def other_storages(self) -> list[Storage]:
        state, tag = self.checkpoint.state, self.location.tag
        files = list(state.files)
        if state.format == "torch_dist":
            files += open_items(tag, read_table(tag)[1].items, self.threads).values()
        known = {(storage.file.path, storage.offset) for storage in storages_of(state.tensors.values())}
        members = (member for file in files for member in (*file.storages.values(), *file.records.values()))
        by_place = {(member.file.path, member.offset): member for member in members}
        return [member for place, member in by_place.items() if place not in known]

    @property
    def default_layout_format(self) -> str:
        return self.checkpoint.state.format

    @property
    def is_derived(self) -> bool:
        return self.location.tag.name == folders.RELEASE

    def to_model(self, options: ModelOptions) -> Model:
        return MegatronBuilder(self.checkpoint, options, self.notes).build(self.checkpoint)

    def likely_model(self) -> None:
        """Its names are never transformers'."""

    def _token_count(self, rows: int) -> int | None:
        state, options = self.checkpoint.state, self.model_options
        if not options.vocab_size and (recorded := recorded_size(state.args, rows)):
            return recorded
        config = own_config(state, self.location, options, self.notes) if "num_layers" in state.args else None
        configured = vocabulary_of(config[0]) if config else None
        if options.vocab_size or configured:
            return true_size(state.args, rows, options.vocab_size, configured, self.location.tag)
        return None

    def native_pair(self, other: Source[MegatronCheckpoint]) -> tuple[Named, Named]:
        """Rows that may be tokens on either side are compared. Those that only one side has must be zero."""
        assert isinstance(other, MegatronSource)
        ours, theirs = dict(self.checkpoint.state.tensors), dict(other.checkpoint.state.tensors)
        for name in set(names.vocabulary_in(ours)) & set(names.vocabulary_in(theirs)):
            rows = [ours[name].shape[0], theirs[name].shape[0]]
            tokens = [self._token_count(rows[0]), other._token_count(rows[1])]
            longer = rows.index(max(rows))
            if rows[0] != rows[1] and tokens[longer] is None and tokens[1 - longer]:
                raise ModelError(
                    f"{(self, other)[longer].location.tag} has {max(rows)} rows in {name}, of which the other kept "
                    f"{min(rows)}, and does not say how many are tokens. Pass --vocab-size with the tokenizer's size."
                )
            sizes = [count or number for count, number in zip(tokens, rows, strict=True)]
            for side, size in zip((ours, theirs), sizes, strict=True):
                side[name] = with_rows(side[name], size if all(tokens) else max(sizes))
        return ours, theirs

    def describe(self, report: Inspection) -> tuple[Inspection, list[str]]:
        checkpoint, state = self.checkpoint, self.checkpoint.state
        tensors, args = state.tensors, normalized_args(state.args, self.location.tag)
        families, needs = fitting_families(args) if "num_layers" in args else [], []
        if config := config_for(state, ModelFolders(self.location, self.model_options, None, None, Notes(silent=True))):
            model_type = read_json(config)["model_type"]
            families = [family for family in BUILT_IN.values() if family.model_type == model_type]
        elif "num_layers" not in args or names.EMBEDDING not in tensors:
            needs = ["--config", "MODEL_FOLDER_OR_ID"]
        elif recorded_size(args, tensors[names.EMBEDDING].shape[0]) is None:
            needs = ["--vocab-size", "TOKENS"]
        if len(families) != 1 and "--config" not in needs:
            needs += ["--family", "_OR_".join(family.model_type for family in families) or "FAMILY_JSON"]
        report = replace(
            report,
            format="ModelScope GPT-3" if state.format == "modelscope" else f"Megatron {state.format}",
            ranks=state.ranks,
            parallelism=state.layout._asdict(),
            step=checkpoint.step,
            precision=checkpoint.precision.name,
            model_class=" or ".join(family.architecture for family in families) or None,
            trained_parameters=sum(tensor.numel for tensor in tensors.values()),
            sizes={use: state.sizes[use] for use in ("weights", "optimizer", "other")},
            output_bytes=sum(tensor.nbytes for tensor in tensors.values()),
            tensors=tensor_infos(checkpoint),
        )
        return report, needs
