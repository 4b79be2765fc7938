"""Whether an adapter, loaded on the base that its config names, gives the model that was trained."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from zero2hf.engine.compare import share_differing
from zero2hf.errors import Error
from zero2hf.filesystems.files import read_json
from zero2hf.libraries.side_files import collect_side_files
from zero2hf.libraries.transformers.config import vocabulary_of
from zero2hf.libraries.transformers.special_tokens import special_ids
from zero2hf.models.matching.completion import Completed
from zero2hf.models.matching.match import Fit
from zero2hf.models.matching.prefix import layer_pattern
from zero2hf.models.model_folders import ModelFolders, read_base
from zero2hf.models.peft.adapters import AdapterParts, base_name
from zero2hf.models.training_names import SplitWeights
from zero2hf.tensors import LazyTensor

_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


def _are_alike(ours: Mapping[str, LazyTensor], theirs: Mapping[str, LazyTensor]) -> bool:
    """Judged by a sample of each tensor, and one layer for all."""
    for name in {layer_pattern(name): name for name in ours}.values():
        if name not in theirs or theirs[name].shape != ours[name].shape or share_differing(ours[name], theirs[name]):
            return False
    return True


def is_other_than_named(done: Completed, adapter: AdapterParts, fit: Fit | None, sources: ModelFolders) -> bool:
    """Whether the exported base is seen to differ from the named one: by a new head, say, or an earlier merge."""
    if (folder := sources.named_on_this_machine()) is None:
        return False
    named = read_json(folder / "config.json")
    if (named.get("model_type"), vocabulary_of(named)) != (
        done.document.get("model_type"),
        vocabulary_of(done.document),
    ):
        return True
    replaced = set(map(base_name, (*adapter.modules, *adapter.borrowed)))
    ours = {name: tensor for name, tensor in done.by_training_name.items() if name not in replaced}
    with suppress(Error):  # a named base that cannot be read shows nothing
        if fit and not named.get("quantization_config") and (base := read_base(folder)):
            skeleton = fit.skeleton
            parameters = {name: tensor for name, tensor in fit.place(ours).items() if name not in skeleton.buffers}
            return not _are_alike(parameters, skeleton.with_ties(skeleton.load(base.tensors)))
    return False


def lost_head(adapter: AdapterParts, base: Path | None) -> str | None:
    """Says so if the adapter's task needs a head that neither it nor `base` has."""
    head = _HEADS.get(str(adapter.config.document.get("task_type")))
    if not head or not base or adapter.modules or adapter.is_copied:
        return None
    classes = read_json(base / "config.json").get("architectures") or [head]
    if any(str(name).endswith(head) for name in classes):
        return None
    return f"The adapter was trained under a new head, which {base} lacks. That head was frozen and is in no file."


def new_rows(sources: ModelFolders, base: Path | None, config: Path | None) -> range:
    """The rows that training added to the embedding of `base`, as its tokenizer or its own `config` shows."""
    rows = vocabulary_of(read_json(base / "config.json")) if base else None
    if not base or not rows:
        return range(0)
    recorded = vocabulary_of(read_json(config)) if config and sources.is_near(config) else None
    return range(rows, max(recorded or 0, sources.tokens_beyond(base)))


def holds_rows(adapters: Sequence[AdapterParts], parts: SplitWeights, rows: range) -> bool:
    """Whether the adapters replace the whole embedding, so that loading needs no resized base."""
    whole = {key: tensor for adapter in adapters for key, tensor in adapter.modules.items()}
    tensors = parts.tensors
    whole |= {key: tensors[base_name(key)] for each in adapters for key in each.borrowed if base_name(key) in tensors}
    return any(tensor.shape[:1] >= (rows.stop,) for key, tensor in whole.items() if "head." not in key)


def knows_rows(adapters: Sequence[AdapterParts], sources: ModelFolders, rows: range) -> bool:
    """Whether each new row is a trainable token, or the padding token, whose row no output depends on."""
    known = {row for adapter in adapters for trained in adapter.token_rows.values() for row in trained}
    ids = special_ids(collect_side_files(sources.folders))
    if "pad_token_id" in ids and ids["pad_token_id"] != ids.get("eos_token_id"):
        known.add(ids["pad_token_id"])
    return known.issuperset(rows)
