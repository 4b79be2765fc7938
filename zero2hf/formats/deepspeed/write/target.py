"""Plans a ZeRO step for another world size or stage. It moves bytes, and rounds only the 16-bit copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

from zero2hf import limits
from zero2hf.containers.layout import FileLayout
from zero2hf.core.model import Model
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import Resharding
from zero2hf.errors import UsageError
from zero2hf.filesystems.files import children_of, files_in, is_file, real_path
from zero2hf.formats.base import Target
from zero2hf.formats.deepspeed import step_files
from zero2hf.formats.deepspeed.read.rank_files import rank_file_kind
from zero2hf.formats.deepspeed.source import DeepSpeedSource
from zero2hf.formats.deepspeed.write.trainer_files import trainer_files
from zero2hf.options import ModelOptions
from zero2hf.text import flag_of

_HARMLESS_OPTIONS = ("allow_nonfinite", "needs_model", "is_converted")


def _is_partitioned(source: DeepSpeedSource) -> bool:
    return source.ranks.has_optimizers or source.reader.partitioned or source.reader.first.has_optimizer_files


class ZeroTarget(Target[Resharding]):
    """A whole step, which plain `load_checkpoint` resumes."""

    signs = (step_files.POINTER,)
    is_exclusive = False
    needs_model = False

    def plan(self, model: Model) -> Plan[Resharding]:
        raise AssertionError("a ZeRO checkpoint is never made from a model")

    def _require_own_options(self) -> None:
        self.layout.allow_only("zero", "world_size", "stage", "deepspeed_config")
        options = self.source.model_options
        given = [each.name for each in fields(ModelOptions) if getattr(options, each.name) != each.default]
        given += ["weights"] if self.source.options.weights == "module" else []
        if name := next((name for name in given if name not in _HARMLESS_OPTIONS), None):
            raise UsageError(f"{flag_of(name)} does not apply to the zero format. Leave it out.")
        if (self.layout.world_size or 1) > limits.RANKS:
            raise UsageError(f"--world-size is beyond the limit of {limits.RANKS:,}. Give a smaller one.")

    def _sources(self) -> list[DeepSpeedSource]:
        """Every model of the step."""
        source, location = self.source, self.source.location
        if not isinstance(source, DeepSpeedSource):
            raise UsageError(
                f"{location.tag} is no DeepSpeed checkpoint, and the zero format needs one for its optimizer. "
                "Convert it, and start a new run from the model."
            )
        sources = [source, *map(source.sibling, location.siblings)]
        saves = {each.location.tag: each.ranks for each in sources}
        is_inside = real_path(self.folder).is_relative_to(real_path(location.step_folder))
        if is_inside or step_files.is_the_source(self.folder, location, saves):
            raise UsageError(f"{self.folder} is in the checkpoint, which is never changed. Choose another folder.")
        return sources

    def _step(
        self,
        sources: Sequence[DeepSpeedSource],
        tags: Mapping[Path, Mapping[str, FileLayout]],
        world_size: int,
        micro_batch: int | None,
    ) -> Folder:
        """The step with new `tags`. A model that was saved without ZeRO loads at any world size, and is copied."""
        location, root = self.source.location, step_files.root_of(self.source.location)
        ranks: dict[str, FileLayout] = {}
        others = step_files.every_file(location)
        for source in sources:
            tag, save = source.location.tag.relative_to(root), source.ranks
            files = tags.get(root / tag) or {f.path.name: step_files.checked_copy(f) for f in save.files.values()}
            ranks |= {str(tag / name): layout for name, layout in files.items()}
            for folder in save.listing.folders:
                for path in files_in(folder):
                    others.setdefault(name := str(tag / path.relative_to(folder)), path)
                    if path.parent == folder and rank_file_kind(path.name):
                        del others[name]
        beside = location.tag.parent.relative_to(root)
        for path in (path for folder in sources[0].other_step_folders() for path in children_of(folder)):
            if is_file(path):
                others.setdefault(str(beside / path.name), path)
        copied = trainer_files(others, beside, world_size, micro_batch)
        step = step_files.copy_of_step(location, self.folder, ranks, step_files.with_pointer(location, copied))

        def stale() -> list[str]:
            names = (path.name for path in children_of(self.folder / beside))
            return [*step.stale(), *(str(beside / name) for name in names if step_files.RANDOM_STATE.fullmatch(name))]

        return replace(step, stale=stale)

    def rewrite(self) -> Plan[Resharding]:
        # Every command imports every target.
        from zero2hf.formats.deepspeed.write.model_files import FROZEN
        from zero2hf.formats.deepspeed.write.save import ReshardedSave

        self._require_own_options()
        sources = self._sources()
        partitioned = list(filter(_is_partitioned, sources)) or sources
        saves = {each.location.tag: ReshardedSave(each, self.layout) for each in partitioned}
        first, reader = saves[partitioned[0].location.tag], partitioned[0].reader
        request, world_size = first.request, first.request.ranks * reader.mp_size
        step = self._step(sources, {tag: save.files for tag, save in saves.items()}, world_size, request.batch.micro)
        result = Resharding(
            source=self.source.location.tag,
            output_dir=self.folder,
            format="zero",
            family=None,
            dtype=request.precision.name,
            tp=1 if reader.first.is_pipeline else reader.mp_size,
            pp=reader.mp_size if reader.first.is_pipeline else 1,
            ep=first.expert_ranks,
            files={self.folder / name: layout.size for name, layout in step.files.items()},
            mapping={},
            world_size=world_size,
            stage=request.stage,
            global_batch=request.batch.total,
            micro_batch=request.batch.micro,
            accumulation=request.batch.accumulation,
        )
        return Plan([step], result, buffers=[FROZEN])
