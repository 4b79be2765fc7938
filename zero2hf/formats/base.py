"""The two protocols that a format implements. All but the abstract methods have defaults that suit most formats."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from zero2hf.core.checkpoint import Checkpoint, Role
from zero2hf.core.location import Location, Trainer
from zero2hf.core.model import Model
from zero2hf.core.plan import Folder, Plan, Result
from zero2hf.core.results import Inspection, TensorInfo
from zero2hf.errors import CheckpointError, Faults, ModelError, UsageError
from zero2hf.filesystems.files import read_json, read_line
from zero2hf.models import raw
from zero2hf.models.adapter_names import DEFAULT
from zero2hf.models.build import ModelBuilder
from zero2hf.models.hints import Hints
from zero2hf.models.matching.completion import is_named
from zero2hf.models.matching.prefix import guess_prefix
from zero2hf.models.model_folders import ModelFolders
from zero2hf.models.peft.configs import find_adapter_configs
from zero2hf.models.training_names import SplitWeights, TrainingNames, clean_names
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, ModelOptions, OutputOptions, SourceOptions
from zero2hf.tensors import FLOAT32, LazyTensor, SourceFile, Storage
from zero2hf.text import some

Saved = TypeVar("Saved", bound=Checkpoint)
Named = dict[str, LazyTensor]


class TrainingState(NamedTuple):
    """What resuming takes from a step besides its weights, by names that are the same at every layout."""

    tensors: Named
    settings: dict[str, str]  # a text that is equal where they are
    files: dict[str, Path]


def declared_class(config: Path | None) -> str | None:
    """The class, or else the model type, that a config.json names."""
    document = read_json(config) if config else {}
    names = document.get("architectures")
    name = names[0] if isinstance(names, list) and names else document.get("_class_name") or document.get("model_type")
    return None if name is None else str(name)


def split_by_names(checkpoint: Checkpoint) -> tuple[TrainingNames, SplitWeights]:
    """A checkpoint's base and adapters, as far as their names tell without a model."""
    names, prefix = TrainingNames(clean_names(checkpoint.weights)), ""
    with suppress(ModelError):
        prefix = names.peft_root() or guess_prefix(names.weights, None, checkpoint.location.trainer)
    return names, names.sort(prefix, lambda name: False)


@dataclass
class Source(ABC, Generic[Saved]):
    """Reads one saved state. The class methods recognise the format's files, and an instance reads them."""

    from_training: ClassVar[bool] = True  # False for an export, which is made from a checkpoint and is no step
    has_model_names: ClassVar[bool] = True  # its tensors are named as in the model that was trained
    pointers: ClassVar[tuple[str, ...]] = ("latest",)  # files beside the tags that name the newest

    location: Location
    options: SourceOptions
    model_options: ModelOptions
    threads: int
    notes: Notes
    faults: Faults = field(default_factory=Faults)
    _outcome: Saved | CheckpointError | None = field(default=None, init=False, repr=False)

    @classmethod
    @abstractmethod
    def detect(cls, folder: Path) -> bool:
        """Whether `folder` holds a save in this format, whole or not."""

    @classmethod
    def detect_file(cls, path: Path) -> bool:
        """Whether one file may be a whole save in this format. It then stands where the folder would."""
        return False

    @classmethod
    def trainer_of(cls, folder: Path) -> Trainer | None:
        """The arrangement around a detected folder, if the format fixes it. Otherwise `runs.trainers` tells."""
        return None

    @classmethod
    def is_part(cls, path: Path) -> bool:
        """Whether `path` is named like a rank's file or folder."""
        return False

    @classmethod
    def pointed_at(cls, pointer: Path) -> str | None:
        """The name of the tag or step that one of `pointers` selects. `None` if the file is another format's."""
        return read_line(pointer)

    @classmethod
    def stored_step(cls, folder: Path) -> int | None:
        """The step count in the files, for ordering steps whose names do not tell."""
        return None

    @abstractmethod
    def read(self) -> Saved:
        """The tensors, from metadata alone. Faults that do not stop the reading go to `faults`."""

    @property
    def checkpoint(self) -> Saved:
        """The outcome of `read`, which runs once."""
        if self._outcome is None:
            try:
                self._outcome = self.read()
            except CheckpointError as error:
                self._outcome = error
        if isinstance(self._outcome, CheckpointError):
            raise self._outcome
        return self._outcome

    def files_read(self) -> Sequence[SourceFile]:
        """The files of `checkpoint`, if that has been read."""
        return self._outcome.files if isinstance(self._outcome, Checkpoint) else ()

    def check_structure(self) -> None:
        """Report to `faults` what else `verify` can find wrong without reading weights."""

    def compare_copies(self) -> None:
        """Raise if weights that the files hold twice disagree."""

    def other_storages(self) -> Iterable[Storage]:
        """The bytes besides the weights that `verify` checks, as far as they can be found."""
        return ()

    def buffers(self) -> Collection[str]:
        """The tensors that may hold NaN and infinity."""
        return raw.as_trained(self.checkpoint.weights, None).buffers

    def holds_optimizer(self) -> bool:
        """Whether training can resume its optimizer from it."""
        return False

    def training_state(self) -> TrainingState | None:
        """For comparing it with another save of its format. `None` if it holds none, or none that can be told."""
        return None

    def shared_folders(self) -> list[Path]:
        """The folders that other nodes may hold more ranks of, under `--distributed`."""
        return []

    def holds_first_rank(self) -> bool:
        return True

    @property
    def hints(self) -> Hints:
        return Hints()

    @property
    def default_layout_format(self) -> str:
        return "torch_dist"

    def to_model(self, options: ModelOptions) -> Model:
        """The weights under Hugging Face's names, checked against their model."""
        return self.build(self.checkpoint, options)

    def build(self, checkpoint: Checkpoint, options: ModelOptions) -> Model:
        """The model of tensors that are named as in training with a Hugging Face model."""
        if options.vocab_size or (options.family and not options.needs_model):
            raise UsageError(
                f"--family and --vocab-size are for Megatron, and {self.location.tag} is not. Leave them out."
            )
        return ModelBuilder(checkpoint.location, self.hints, options, self.notes).build(checkpoint)

    def likely_model(self) -> Model | None:
        """A guess at `to_model` that needs no library: the training names, as they are."""
        options, trainer = self.model_options, self.location.trainer
        if options.merge_lora:
            return self._likely_merge()
        is_plain = not (options.raw or options.no_model_check or options.base or options.prefix or trainer.wraps)
        if not (is_plain and self.has_model_names and self.from_training):
            return None
        weights = {name: weight for name, weight in clean_names(self.checkpoint.weights).items() if not weight.tied_to}
        if TrainingNames(weights).parsed or any(".experts." in name for name in weights):
            return None
        dtype = options.dtype or trainer.dtype or self.checkpoint.precision
        return Model(dtype, raw.as_trained(weights, dtype))

    def _likely_merge(self) -> Model | None:
        """The merge as it is without a model's class. Foreign code might change torch under the threads."""
        options = self.model_options
        if not (options.raw or options.no_model_check or options.trust_remote_code or options.imports):
            _ = self.checkpoint  # so that its notes are said, and once
            quiet = copy.copy(self)
            quiet.notes = Notes(silent=True)
            with suppress(ModelError):
                return quiet.to_model(replace(options, no_model_check=True))
        return None

    def native_pair(self, other: Source[Saved]) -> tuple[Named, Named]:
        """Its tensors and those of another save in the same format, under the same names."""
        ours, theirs = (clean_names(each.checkpoint.weights) for each in (self, other))
        return (
            {name: weight.tensor for name, weight in ours.items() if weight.tensor},
            {name: weight.tensor for name, weight in theirs.items() if weight.tensor},
        )

    @property
    def is_derived(self) -> bool:
        """Whether its values may have been rounded from another checkpoint's."""
        return not self.from_training

    def describe(self, report: Inspection) -> tuple[Inspection, list[str]]:
        """`report` with what the metadata tells, and the options that converting will ask for."""
        return self.describe_weights(replace(report, step=self.checkpoint.step), self.checkpoint)

    def describe_weights(self, report: Inspection, checkpoint: Checkpoint) -> tuple[Inspection, list[str]]:
        trainer = self.location.trainer
        names, parts = split_by_names(checkpoint)
        left_out = parts.looks_incomplete(checkpoint.frozen_excluded)
        adapter_alone = bool(parts.adapters) and left_out

        numel: Counter[Role] = Counter()
        output_bytes = 0
        for name, weight in names.weights.items():
            if weight.tensor and not weight.tied_to:
                numel[weight.role] += weight.tensor.numel
                dtype = FLOAT32 if name in names.parsed else trainer.dtype or weight.dtype
                if weight.role is Role.TRAINED or not adapter_alone:
                    output_bytes += weight.tensor.numel * (dtype if weight.dtype.castable else weight.dtype).itemsize

        config = ModelFolders(
            self.location, self.model_options, self.hints.base, None, Notes(silent=True)
        ).find_config()
        needs = []
        described = (
            find_adapter_configs(self.location, None).keys() & {DEFAULT, *parts.adapters} if parts.adapters else ()
        )
        if parts.adapters and not described and not self.hints.lora:
            needs += ["--adapter-config", "ADAPTER_CONFIG_JSON"]
        if not self.hints.base and not adapter_alone:
            needs += ["--base", "BASE_MODEL"] if left_out else [] if config else ["--config", "MODEL_FOLDER_OR_ID"]
        report = replace(
            report,
            precision=checkpoint.precision.name,
            model_class=declared_class(config),
            trained_parameters=numel[Role.TRAINED],
            frozen_parameters=numel[Role.FROZEN],
            base_left_out=left_out,
            adapters=tuple(parts.adapters),
            output_bytes=output_bytes,
            tensors=tensor_infos(checkpoint),
        )
        return report, needs


def tensor_infos(checkpoint: Checkpoint) -> tuple[TensorInfo, ...]:
    infos = []
    for name, weight in checkpoint.weights.items():
        shape, dtype = (weight.tensor.shape, weight.tensor.dtype) if weight.tensor else (None, weight.dtype)
        infos.append(TensorInfo(name, shape, dtype.name, weight.role.value, weight.tied_to))
    return tuple(infos)


@dataclass
class Target(ABC, Generic[Result]):
    """Plans one output from one source. It touches nothing: `pipeline.publish` carries the plan out."""

    signs: ClassVar[tuple[str, ...]] = ()  # glob patterns that show a folder to hold this kind of output
    is_exclusive: ClassVar[bool] = True  # it cannot share a folder with another kind, which it would hide
    compares_copies: ClassVar[bool] = True  # it keeps one of the copies of a weight, so they must agree
    needs_model: ClassVar[bool] = True  # it has no use for an adapter alone

    source: Source[Any]
    output: Path | None  # None: the target's default
    layout: LayoutRequest
    options: OutputOptions

    @classmethod
    def explain(cls, folder: Path) -> str | None:
        """What to tell whoever takes a folder of this target's files for a checkpoint, if no source reads them."""
        return None

    def rewrite(self) -> Plan[Result] | None:
        """The plan straight from a source in the target's own format, where that needs no model."""
        return None

    @abstractmethod
    def plan(self, model: Model) -> Plan[Result]: ...

    def likely_folder(self, model: Model, force: bool) -> Folder | None:
        """The weights files of `Source.likely_model`, if it pays to start on them early."""
        return None

    @classmethod
    def ranks(cls, model: Model, layout: LayoutRequest, options: ModelOptions) -> Sequence[Callable[[], Named]]:
        """For an inference engine that is fed from memory: what makes the tensors of each of its ranks."""
        raise UsageError(f"{cls.__name__} writes only files.")

    @property
    def folder(self) -> Path:
        return self.output or self.source.location.default_output

    def require_plain(self, model: Model) -> None:
        """For a format that holds one whole model: refuse to leave a part behind unless the user names it."""
        where = self.source.location.tag
        if model.adapters or model.weights is None:
            remedy = "Pass --merge-lora" if self.source.from_training else "Merge it into its base"
            raise ModelError(f"{where} holds an adapter, which cannot be resharded. {remedy}.")
        if model.config_path is None:
            raise ModelError(f"{where} has no config.json. Pass --config with the model's folder or Hub id.")
        beside = [*model.extras.values, *model.components]
        if unnamed := [name for name in beside if not is_named(name, self.source.model_options.extra)]:
            raise ModelError(
                f"{where} holds {some(unnamed)}, for which the output has no place. "
                "If the model is rightly without them, name them with --extra."
            )
        if beside:
            self.source.notes.remark(f"Left out, as no part of the model: {some(beside)}.")
