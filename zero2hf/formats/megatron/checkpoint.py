"""A Megatron checkpoint: the names of its files, and the record that every format is read into."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from zero2hf.containers.torch_file import TorchFile
from zero2hf.core.checkpoint import Checkpoint, Role, Weight, Weights, main_dtype
from zero2hf.core.location import Location
from zero2hf.core.parallel import Layout
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.filesystems.files import damaged, exists, is_dir, list_folder, read_line
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args, normalize
from zero2hf.formats.megatron.tokenizer import Tokenizer, find_tokenizer
from zero2hf.tensors import DType, LazyTensor

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
BACKENDS = "metadata.json"
COMMON = "common.pt"
RANK_FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_\d{2,5}(_\d{3,5}){0,2}")
# Arguments that tell one run from another of the same model, and that stay when it is resumed.
_OF_THE_RUN = ("seed", "lr", "min_lr", "weight_decay", "seq_length", "data_path", "train_data_path")


def rank_folder(layout: Layout, tp_rank: int, stage: int, ep_rank: int) -> str:
    return f"mp_rank_{tp_rank:02}" + f"_{stage:03}" * (layout.pp > 1) + f"_{ep_rank:03}" * (layout.ep > 1)


def rank_folders(folder: Path) -> list[str]:
    return list(filter(RANK_FOLDER.fullmatch, list_folder(folder)))


def is_iteration(folder: Path) -> bool:
    """Also true of one that has lost files or is being saved, so that the reader can say which."""
    if not is_dir(folder):
        return False
    names = set(list_folder(folder))
    if COMMON in names or any(map(RANK_FOLDER.fullmatch, names)):
        return True
    expected = BACKENDS in names or exists(folder.parent / TRACKER)
    return expected and (exists(folder / ".metadata") or any(name.endswith(".distcp") for name in names))


def tracked(tracker: Path) -> str:
    """The name of the folder that a tracker file selects."""
    text = read_line(tracker)
    if text != RELEASE and not re.fullmatch(r"[0-9]{1,18}", text):
        raise damaged(tracker, f"it holds neither an iteration nor '{RELEASE}'")
    return iteration_folder(None if text == RELEASE else int(text))


def iteration_folder(iteration: int | None) -> str:
    return RELEASE if iteration is None else f"iter_{iteration:07}"


# Experts as modules of their own, as Transformer Engine's `weight0`, `weight1` ..., or in two blocks for all.
ExpertForm = Literal["sequential", "numbered", "blocks"]


class Copy(NamedTuple):
    """Two tensors that must hold the same values."""

    name: str
    used: LazyTensor
    other: LazyTensor


class Passthrough(NamedTuple):
    """Part of a pickle that is passed on unread, and the file that has the bytes of any tensor in it."""

    value: Any
    file: TorchFile | None = None


ExtraStates = dict[str, dict[tuple[int, int], Passthrough]]  # by key, then by tensor and expert rank


def _model_order(name: str) -> tuple[int, list[str]]:
    section = 0 if name.startswith("embedding.") else 1 if names.LAYER.fullmatch(name) else 2
    return section, [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _require_all_layers(tensors: Mapping[str, LazyTensor], args: Args, where: Path) -> None:
    layers = names.layers_in(tensors)
    if not layers:
        found = next(iter(tensors), "no tensor")
        raise CheckpointError(
            f"{where} holds {found} and no decoder.layers, so it is not Megatron-core's GPTModel. "
            "Use the tools of the code that saved it."
        )
    if (expected := args.get("num_layers") or len(layers)) != len(layers) or max(layers) >= len(layers):
        raise damaged(where, f"it holds {len(layers)} of {expected} layers")


@dataclass(frozen=True, kw_only=True)
class MegatronCheckpoint(Checkpoint):
    """The whole model as one rank would hold it, with the vocabulary still padded."""

    weights: Weights = field(init=False, repr=False)  # these two follow from `state_dict`
    precision: DType = field(init=False)

    format: str
    args: Args
    state_dict: dict[str, LazyTensor] = field(repr=False)  # under the names that `names` describes
    layout: Layout = field(default_factory=Layout)
    ranks: int = 1
    copies: Sequence[Copy] = field(default=(), repr=False)  # yet to be compared
    sizes: Counter[str] = field(default_factory=Counter)  # bytes on disk, by use
    multimodal: bool = False  # the language model's names then had a prefix
    open_all: Callable[[], Iterable[TorchFile]] = field(default=tuple, repr=False)  # the optimizer's files too

    # How it was saved, which only resharding needs.
    layer_spec: str = "te"
    expert_tp: int = 1
    expert_form: ExpertForm = "sequential"
    layers_per_stage: tuple[int, ...] | None = None  # in the order of the layers, virtual stages included
    folded: Collection[str] = field(default=(), repr=False)  # norms that lay under the next module's name
    numbered_layers: bool = False  # `torch_dist` did not stack them
    common: Passthrough = field(default=Passthrough({}), repr=False)  # a file's entries, the model's among them
    read_extra_states: Callable[[], ExtraStates] = field(default=dict, repr=False)

    def __post_init__(self) -> None:
        weights = {}
        for name, tensor in self.state_dict.items():
            role = Role.BUFFER if name.endswith(".expert_bias") else Role.TRAINED
            weights[names.with_prefix(name, self.multimodal)] = Weight(tensor, role, tensor.dtype)
        language = (tensor for name, tensor in self.state_dict.items() if not name.startswith(names.VISION))
        object.__setattr__(self, "weights", weights)
        object.__setattr__(self, "settings", repr([self.args.get(name) for name in _OF_THE_RUN]))
        object.__setattr__(self, "precision", main_dtype(language))

    @classmethod
    def of_saved(
        cls, location: Location, args: Args, tensors: dict[str, LazyTensor], copies: Sequence[Copy] = (), **fields: Any
    ) -> MegatronCheckpoint:
        """Check that no layer is missing, take a tied output for a copy, and put the tensors in the model's order."""
        _require_all_layers(tensors, args, location.tag)
        state_dict = {name: tensors[name] for name in sorted(tensors, key=_model_order)}
        if args.get("untie_embeddings_and_output_weights") is False and names.OUTPUT in names.vocabulary_in(tensors):
            copies = [*copies, Copy(names.OUTPUT, tensors[names.EMBEDDING], state_dict.pop(names.OUTPUT))]
        return cls(location, args=args, state_dict=state_dict, copies=copies, **fields)

    @cached_property
    def normalized_args(self) -> Args:
        return normalize(self.args, self.location.tag)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The one that training used, if it is at hand. One with more tokens than there are rows is another."""
        found = find_tokenizer(self.args, self.location.tag)
        return found if found and found.size <= self.embedding_rows else None

    @property
    def embedding_rows(self) -> int:
        if names.EMBEDDING not in self.state_dict:
            raise ModelError(
                f"{self.location.tag} lacks {names.EMBEDDING}. Use another step, or --raw for what is there."
            )
        return self.state_dict[names.EMBEDDING].shape[0]


def refuse_legacy_model(where: object, keys: list[str]) -> None:
    if any(key == "language_model" or key.startswith("language_model.encoder.") for key in keys):
        raise CheckpointError(
            f"{where} holds a legacy Megatron-LM model, not a Megatron-core one. "
            "Convert it with Megatron-LM's tools/checkpoint/convert.py first."
        )
