"""Reads a DeepSpeed checkpoint of any layout as whole tensors under their training names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from zero2hf.containers.torch_file import TorchFile
from zero2hf.core.checkpoint import Checkpoint, Role, ShapeOf, Weights
from zero2hf.core.location import Location
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, damaged, is_dir
from zero2hf.formats.deepspeed.read import autotp, pipeline
from zero2hf.formats.deepspeed.read.consistency import require_same_step
from zero2hf.formats.deepspeed.read.copies import AsTrained, check_copies
from zero2hf.formats.deepspeed.read.experts import Experts, undo_autoep
from zero2hf.formats.deepspeed.read.fragments import read_fragments
from zero2hf.formats.deepspeed.read.masters import Masters, read_masters, read_universal
from zero2hf.formats.deepspeed.read.module import Module
from zero2hf.formats.deepspeed.read.rank_files import UNIVERSAL_FOLDER, FileKind
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.read.stage0 import name_masters, optimized_shapes
from zero2hf.formats.deepspeed.read.states import ModelState
from zero2hf.notes import Notes
from zero2hf.tensors import FLOAT32, DType, LazyTensor


@dataclass(frozen=True, kw_only=True)
class DeepSpeedCheckpoint(Checkpoint):
    """A checkpoint, with what only DeepSpeed's reports and checks need."""

    format: str
    release: str | None
    stage: int
    ranks: int
    torch_files: Sequence[TorchFile] = field(repr=False)
    masters_lost: bool  # it had masters, but no file that holds them is left
    unnamed_masters: int = 0  # of stage 0; the 16-bit copy stands in for them
    expert_blocks: Sequence[str] = ()  # the modules that AutoEP replaced

    def with_model_names(self, weights: Weights, prefix: str, in_model: Callable[[str], bool]) -> Weights:
        blocks = [block.removeprefix(prefix) for block in self.expert_blocks]
        return undo_autoep(weights, blocks, in_model) if blocks else weights


class DeepSpeedReader:
    """Turns the files of one save into a `DeepSpeedCheckpoint`."""

    def __init__(self, location: Location, save: RankSet, threads: int, notes: Notes) -> None:
        self.location, self._threads, self._notes = location, threads, notes
        self.save = save
        self.first = self.save.model(0)
        self.mp_size = self.save.count_mp_ranks()
        self.partitioned = self.save.model_kind is FileKind.RANK_MODEL
        self.universal = not self.save.has_optimizers and is_dir(location.tag / UNIVERSAL_FOLDER)
        self.has_experts = bool(self.first.root.get("num_experts") or self.save.listing.slots(FileKind.EXPERT))
        self._refuse_unsupported()
        self._expert_blocks: list[str] = []
        self._unnamed_masters, self._cross_check = 0, False

    def _refuse_unsupported(self) -> None:
        combination = None
        if self.has_experts and (self.mp_size > 1 or self.first.is_pipeline):
            combination = "expert parallelism with tensor or pipeline parallelism"
        elif self.universal and (self.has_experts or self.first.is_pipeline):
            combination = "a universal checkpoint of a pipeline or of expert parallelism"
        elif self.partitioned and self.first.is_pipeline:
            combination = "a pipeline at ZeRO stage 3"
        if combination:
            raise CheckpointError(
                f"{self.location.tag} is not supported: it is {combination}. Use the trainer's own export."
            )

    def read(
        self,
        use_masters: bool = True,
        shape_of: ShapeOf | None = None,
        by_value: bool = True,
        cross_check: bool = False,
    ) -> DeepSpeedCheckpoint:
        """The whole tensors. Without `by_value` no weight is read, so stage 0's masters stay unused.

        `cross_check` holds the masters against the 16-bit copy, or at stage 3 against the model files' step.
        """
        if self.partitioned and not use_masters:
            raise CheckpointError(
                f"{self.location.tag} is ZeRO stage 3, which keeps no 16-bit copy. Leave out --weights module."
            )
        masters_lost = self.first.has_optimizer_files and not self.save.has_optimizers and not self.universal
        if masters_lost and self.partitioned:
            self.save.optimizers(0)  # says which files are missing
        use_masters = use_masters and not masters_lost
        self._unnamed_masters, self._cross_check = 0, cross_check
        files = list(self.save.files.values())

        whole: dict[str, LazyTensor] = {}
        if self.universal and use_masters:
            shapes = {name: shape for group in self.first.groups or () for name, shape in group.items()}
            folder = self.location.tag / UNIVERSAL_FOLDER
            whole, more_files = read_universal(folder, shapes, self.mp_size > 1, self._threads)
            files += more_files
        if self.first.is_pipeline:
            weights = self._read_pipeline(use_masters, by_value)
        else:
            by_mp_rank = [self.read_mp_rank(mp_rank, whole, use_masters, by_value) for mp_rank in range(self.mp_size)]
            weights = by_mp_rank[0] if self.mp_size == 1 else self._join(by_mp_rank, whole, shape_of, by_value)

        stage = self._stage()
        lists_no_frozen = self.first.root.get("frozen_param_shapes", {}) is None
        excluded = stage >= 2 and bool(self.first.config) and lists_no_frozen
        holds_no_frozen = self.first.root.get("frozen_param_fragments", {}) is None and bool(self.first.config)
        return DeepSpeedCheckpoint(
            self.location,
            weights,
            precision=self.first.precision or _usual_dtype(weights),
            format=self._format(),
            release=self.first.release,
            stage=stage,
            ranks=self.save.count_ranks(0) * self.mp_size,
            step=self.first.step,
            files=[file.file for file in files],
            torch_files=files,
            settings=self.first.settings,
            frozen_excluded=excluded,
            may_lack_frozen=excluded
            or holds_no_frozen
            or stage < 2
            or any(weight.tensor is None for weight in weights.values()),
            masters_lost=masters_lost,
            unnamed_masters=self._unnamed_masters,
            expert_blocks=self._expert_blocks,
        )

    def _join(
        self, by_mp_rank: list[Weights], whole: dict[str, LazyTensor], shape_of: ShapeOf | None, by_value: bool
    ) -> Weights:
        local = [
            {name: weight for name, weight in each.items() if (weight.tied_to or name) not in whole}
            for each in by_mp_rank
        ]
        return by_mp_rank[0] | autotp.join_shards(local, self.first, shape_of, by_value)

    def read_mp_rank(self, mp_rank: int, whole: dict[str, LazyTensor], use_masters: bool, by_value: bool) -> Weights:
        """One tensor-parallel rank's shards. `whole` are the masters of a universal checkpoint."""
        model = self.save.model(mp_rank)
        rank_models = self.save.rank_models(mp_rank) if self.partitioned else []
        experts = Experts(self.save, model, rank_models)
        self._expert_blocks = list(experts.blocks)
        masters = Masters.of_whole(whole)
        if use_masters and self.save.has_optimizers:
            masters = self._read_masters(mp_rank, experts, None)
        trained = None if model.groups is None else {name for group in model.groups for name in group}

        module = Module.read(model, self._notes).renamed_like({*masters.tensors, *(trained or ()), *model.fragments})
        module.tensors |= experts.copies
        module.shared |= experts.router_aliases(list(module.tensors))
        if self.partitioned:
            if self._cross_check and self.save.has_optimizers:
                require_same_step(rank_models, self.save.optimizers(mp_rank))
            frozen = read_fragments(rank_models, experts, self.save.threads)
        else:
            frozen = {name: module.tensors.get(name) or model.file.tensor(v) for name, v in model.fragments.items()}
            self._require_same_shapes(model, module, masters)
        if trained is None and not self.save.has_optimizers:
            if use_masters and by_value:
                masters = Masters.of_whole(self._name_stage_0_masters(model, module, experts))
            trained = None if self.has_experts else _maybe_trained(model, module)
        if trained is not None and not use_masters:
            trained |= experts.copies.keys() - frozen.keys()  # the groups number them locally
        if trained is None and self.save.has_optimizers and use_masters:
            trained = set(masters.tensors)
        tensors = masters.tensors if self.partitioned else self._checked([masters], masters.tensors, module)
        weights = module.weights(tensors, frozen, trained, self.partitioned)
        if lost := next((name for name in trained or () if name not in weights), None):
            raise CheckpointError(f"{model.file.path} holds no copy of {lost}. Restore the optimizer files.")
        return weights

    def _require_same_shapes(self, model: ModelState, module: Module, masters: Masters) -> None:
        for name, master in masters.tensors.items() if not self.universal else ():
            if name in module.tensors and module.tensors[name].numel not in (master.numel, 0):
                raise damaged(model.file.path, f"it gives {name} two different shapes")

    def _read_masters(self, mp_rank: int, experts: Experts, layers: Module | None) -> Masters:
        model, optimizers = self.save.model(mp_rank), self.save.optimizers(mp_rank)
        groups = model.groups
        if not groups and layers:
            groups = pipeline.groups_from_slices(optimizers, layers)
        if not groups:
            raise CheckpointError(
                f"{model.file.path} does not name the parameters in the optimizer files beside it. "
                "If they are from another save, move them away; or pass --weights module."
            )
        return read_masters(model, groups, optimizers, experts, self.save.listing.folders)

    def _read_pipeline(self, use_masters: bool, by_value: bool) -> Weights:
        layers = pipeline.read_layers(self.save)
        models = [self.save.model(mp_rank) for mp_rank in range(self.mp_size)]
        layers.buffers = {name for model in models for name in model.buffers}
        if not (use_masters and self.save.has_optimizers):
            masters: dict[str, LazyTensor] = {}
            for model in models if use_masters and by_value else ():
                masters |= self._name_stage_0_masters(model, layers, Experts(self.save, model))
            masters = self._checked([Masters.of_whole(masters)], masters, layers)
            return layers.weights(masters, {}, None, partitioned=False)
        stages = [
            self._read_masters(mp_rank, Experts(self.save, models[mp_rank]), layers) for mp_rank in range(self.mp_size)
        ]
        masters = {name: tensor for stage in reversed(stages) for name, tensor in stage.tensors.items()}
        pipeline.name_tied_layers(self.save, layers, masters, by_value)
        return layers.weights(self._checked(stages, masters, layers), {}, masters, partitioned=False)

    def _checked(
        self, by_mp_rank: Sequence[Masters], masters: dict[str, LazyTensor], module: Module
    ) -> dict[str, LazyTensor]:
        """`masters`, with the changes that training made to the 16-bit copy if that is to be checked."""
        if not self._cross_check:
            return masters
        probes = [probe for each in by_mp_rank for probe in each.probes(module.tensors)]
        changed = check_copies(probes, self._threads, self._notes)
        return masters | {name: AsTrained(masters[name], module.tensors[name]) for name in changed}

    def _name_stage_0_masters(self, model: ModelState, module: Module, experts: Experts) -> dict[str, LazyTensor]:
        """Stage 0's masters, from the model file or from a file for each expert rank."""
        copies = {name: module.tensors[name] for name in module.first_names() if name not in experts.copies}
        files = [self.save.files[slot] for slot in self.save.listing.slots(FileKind.EXPERT_OPTIMIZER)] or [model.file]
        by_rank = []
        for rank, file in enumerate(files):
            with blaming(model.file.path):
                held = copies | experts.local_copies(rank, len(files))
            named, unnamed = name_masters(file, held, experts.copies)
            by_rank.append(named)
            self._unnamed_masters += unnamed
        found = {name: master for named in reversed(by_rank) for name, master in named.items()}
        masters = {name: master for name, master in found.items() if not experts.is_stacked(name)}
        with blaming(model.file.path):
            masters |= experts.unite_stacked(by_rank)
        self._unnamed_masters += len(found) - len(masters)
        return masters

    def _stage(self) -> int:
        if self.partitioned:
            return 3
        configured = self.first.setting("zero_optimization", "stage")
        return self.save.optimizer_stage or (configured if isinstance(configured, int) else 0)

    def _format(self) -> str:
        features = {
            "universal": self.universal,
            "pipeline": self.first.is_pipeline,
            "AutoTP": self.mp_size > 1 and not self.first.is_pipeline,
            "AutoEP": bool(self._expert_blocks),
            "MoE": self.has_experts and not self._expert_blocks,
        }
        return "DeepSpeed " + (" ".join(name for name in features if features[name]) or "ZeRO")


def _maybe_trained(model: ModelState, module: Module) -> set[str] | None:
    """The parameters whose shapes stage 0's optimizer knows. It names none, but the others were frozen."""
    shapes = optimized_shapes(model.file)
    firsts = module.first_names()
    return {name for name in firsts if module.tensors[name].shape in shapes} if shapes else None


def _usual_dtype(weights: Weights) -> DType:
    sizes: Counter[DType] = Counter()
    for weight in weights.values():
        if weight.dtype.castable and weight.role is not Role.BUFFER and weight.tensor:
            sizes[weight.dtype] += weight.tensor.numel
    return sizes.most_common(1)[0][0] if sizes else FLOAT32
