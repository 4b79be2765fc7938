"""Completes a model with the base's weights and its own ties, and accounts for what is left over."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from zero2hf.core.checkpoint import Role, Weights, main_dtype
from zero2hf.core.model import Tensors
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.compare import same_values, share_differing
from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.libraries.skeleton import Skeleton, Whole
from zero2hf.libraries.transformers import config as config_edits
from zero2hf.models.matching.match import RIGHT_CONFIG, Fit
from zero2hf.models.matching.prefix import layer_pattern
from zero2hf.models.model_folders import Base
from zero2hf.notes import Notes
from zero2hf.tensors import LazyTensor
from zero2hf.text import count, some

Named = dict[str, LazyTensor]
RIGHT_BASE = "Give --base the model that training started from."
RESIZE_BASE = "The new rows were frozen and are in no file: resize the base as training did, and give --base that."
_PREDICTS_AHEAD = re.compile(r"(^|[._])(mtp|nextn)([._]|$)")
_LAYER_NUMBER = re.compile(r"\.(\d+)\.")


def _layer_of(name: str) -> int:
    return int(match[1]) if (match := _LAYER_NUMBER.search(name)) else -1


def _is_ignored(name: str, skeleton: Skeleton) -> bool:
    """Whether a base rightly holds `name`, although the class has no place for it: mostly multi-token prediction."""
    text = config_edits.text_sections(skeleton.document)[-1]
    depth, ahead = text.get("num_hidden_layers") or 0, text.get("num_nextn_predict_layers") or 0
    is_next_layer = bool(ahead) and depth <= _layer_of(name) < depth + ahead
    return is_next_layer or skeleton.ignores(name) or _PREDICTS_AHEAD.search(name) is not None


def with_ignored(saved: Tensors, skeleton: Skeleton, base: Base, own_class: str | None) -> Tensors:
    """`saved` with what the base holds for other loaders. Buffers that old releases saved stay out."""
    if (own_class or skeleton.name) not in (base.document.get("architectures") or ()):
        return saved

    def is_old_buffer(name: str) -> bool:
        module = skeleton.renamed(name).rpartition(".")[0]
        return name.endswith(".inv_freq") or not skeleton.modules.isdisjoint(
            {module, skeleton.backbone_prefix + module}
        )

    spare = {name: t for name, t in base.tensors.items() if name not in saved.values and skeleton.target(name) is None}
    kept = {
        name: tensor
        for name, tensor in spare.items()
        if (own_class and not name.endswith(".inv_freq")) or (_is_ignored(name, skeleton) and not is_old_buffer(name))
    }
    usual = main_dtype(base.tensors.values())
    dtypes = {name: skeleton.dtype for name, tensor in kept.items() if tensor.dtype == usual}
    return replace(saved, values={**saved.values, **kept}, dtypes={**saved.dtypes, **dtypes})


def with_rest_of(whole: Whole, part: Named, base: Base) -> Named:
    """The tensors of a trained part under the whole model's names, and the base's for all else."""
    tensors = load_base(whole.skeleton, base) | {
        there: part[name] for name, there in whole.names.items() if name in part
    }
    for name in whole.skeleton.required:
        if name not in tensors or tensors[name].shape != whole.skeleton.shapes[name]:
            raise ModelError(f"{base.folder} has no {name} that fits the trained part of its model. {RIGHT_BASE}")
    return tensors


def require_only_frozen_absent(fit: Fit, may_be_frozen: bool) -> None:
    """Refuse to fill in what training dropped."""
    if dropped := fit.dropped():
        cause = "None was left out for being frozen, so the trained model had no such layers."
        if may_be_frozen:
            cause = "If they were frozen and left out, pass --base. Otherwise the trained model had no such layers."
        raise _lacking(fit, dropped, "the checkpoint lacks", f"{cause} {RIGHT_CONFIG}")


def require_last_layers(held: Collection[str], lacking: Collection[str], config: Path) -> None:
    """Refuse the base's own `config` if a checkpoint lacks only last layers, and does not say that it left any out."""
    deepest: dict[str, int] = {}
    for name in held:
        deepest[layer_pattern(name)] = max(_layer_of(name), deepest.get(layer_pattern(name), -1))
    if lacking and all(_layer_of(name) > deepest.get(layer_pattern(name), _layer_of(name)) for name in lacking):
        raise ModelError(
            f"{config} has more layers than the checkpoint, which lacks {some(lacking)}. "
            f"Training probably dropped them. {RIGHT_CONFIG}"
        )


def _lacking(fit: Fit, names: list[str], where: str, advice: str) -> ModelError:
    skeleton, prefix = fit.skeleton, fit.parts.prefix
    if spare := [*(prefix + name for name in fit.strays), *fit.parts.outside]:
        advice = f"It has no place for {some(spare)}. {advice}"
    return ModelError(
        f"{skeleton.name}, as {skeleton.origin} describes it, needs {count(len(names), 'tensor')} that "
        f"{where}: {some(prefix + name for name in names)}. {advice}"
    )


def load_base(skeleton: Skeleton, base: Base) -> Named:
    """The base's tensors under the model's names, tied as loading would tie them."""
    patterns = set(map(layer_pattern, skeleton.shapes))
    for name in base.tensors:
        beyond = skeleton.target(name) is None and not _is_ignored(name, skeleton)
        if beyond and layer_pattern(skeleton.renamed(name)) in patterns:
            raise ModelError(f"{base.folder} holds {name}, so it is deeper than the trained model. {RIGHT_BASE}")
    tensors = skeleton.load(base.tensors)
    _tie_equals(skeleton, tensors)
    return skeleton.with_ties(tensors)


def _tie_equals(skeleton: Skeleton, tensors: Named) -> None:
    """Files often hold a tied weight twice."""
    for tie in skeleton.ties:
        distinct: list[LazyTensor] = []
        for name in filter(tensors.__contains__, tie):
            tensors[name] = next((t for t in distinct if same_values(t, tensors[name])), tensors[name])
            distinct.append(tensors[name])


def require_equal_ties(fit: Fit, tag: Path) -> None:
    """For files that store tied weights as copies. Those that agree become one tensor in `fit`."""
    skeleton, weights = fit.skeleton, fit.parts.base
    stored = {own: name for name, own in fit.direct.items() if weights[name].tensor}
    for tie in skeleton.ties:
        names = [stored[own] for own in tie if own in stored]
        for name in names[1:]:
            first, copy = weights[names[0]].tensor, weights[name].tensor
            assert first and copy
            if same_values(first, copy):
                weights[name] = replace(weights[name], tensor=first)
            elif not skeleton.tie_changes_forward and config_edits.untied(skeleton.document) != skeleton.document:
                with Reader() as reader:  # damage has its own message
                    reader.check(storages_of([first, copy]))
                raise CheckpointError(
                    f"{skeleton.origin} ties {names[0]} and {name}, but their copies in {tag} differ. If its files "
                    "are from two steps, restore those of one. If training kept the two apart, give --config a "
                    "config whose tie_word_embeddings is false."
                )


def require_same_base(frozen: Named, base_tensors: Named, base: Base) -> None:
    """Frozen weights that both hold are a witness of whether this is the base that training used."""
    both = [
        name for name, tensor in frozen.items() if name in base_tensors and base_tensors[name].shape == tensor.shape
    ]
    matrices = [name for name in both if len(frozen[name].shape) > 1][:4]
    if matrices and all(share_differing(frozen[name], base_tensors[name]) > 0.5 for name in matrices):
        raise ModelError(
            f"{matrices[0]} was frozen in training, yet differs from its namesake in {base.folder}. {RIGHT_BASE}"
        )


def fill(fit: Fit, own: Named, base_tensors: Named, stand_ins: Named, base: Base | None) -> Named:
    """Every tensor of the model: from `own`, else its tied twin, else the base, else an adapter's `stand_ins`."""
    skeleton = fit.skeleton
    tensors = dict(own)
    for name, twin in fit.twins(own):
        if not base_tensors.keys() >= {name, twin} or base_tensors[name] is base_tensors[twin]:
            tensors.setdefault(name, own[twin])
    for name in skeleton.shapes.keys() - tensors.keys():
        if name in base_tensors and base_tensors[name].shape == skeleton.shapes[name]:
            tensors[name] = base_tensors[name]
    tensors = stand_ins | tensors
    for name, weight in fit.parts.base.items():
        alias, first = fit.model_name(name), fit.model_name(weight.tied_to) if weight.tied_to else None
        if alias and alias not in own and first in tensors:
            tensors[alias] = tensors[first]
    _tie_equals(skeleton, tensors)

    missing = [name for name in skeleton.required if name not in tensors]
    if base and (misfit := next(filter(base_tensors.__contains__, missing), None)):
        found, needed = base_tensors[misfit].shape, skeleton.shapes[misfit]
        has_grown = needed[:1] == (skeleton.vocabulary,) and found < needed and found[1:] == needed[1:]
        raise ModelError(
            f"{misfit} has the shape {found} in {base.folder}, but the trained model needs {needed}. "
            + (RESIZE_BASE if has_grown else RIGHT_BASE)
        )
    if missing and base:
        advice = f"{RIGHT_BASE} What training initialised at random and then froze is in no file."
        raise _lacking(fit, missing, f"neither the checkpoint nor {base.folder} holds", advice)
    if missing:
        advice = "If they were frozen and left out, pass --base; otherwise the config is not training's."
        raise _lacking(fit, missing, "the checkpoint lacks", advice)
    for name in skeleton.required:
        if skeleton.holds_floats(name) and not tensors[name].dtype.castable:
            raise ModelError(
                f"{name} is quantised ({tensors[name].dtype}). Give --base the unquantised model, or use --raw."
            )
    return tensors


def follow_ties(skeleton: Skeleton, tensors: Named, notes: Notes) -> Skeleton:
    """Untie the config where it ties tensors that differ, or loading would overwrite one with the other."""

    def broken(model: Skeleton) -> list[list[str]]:
        return [tie for tie in model.ties if len({tensors[name] for name in tie if name in tensors}) > 1]

    if not (ties := broken(skeleton)):
        return skeleton
    untied = skeleton.with_document(config_edits.untied(skeleton.document))
    if not broken(untied) and not skeleton.tie_changes_forward and untied.shapes.keys() == skeleton.shapes.keys():
        notes.remark(f"{' and '.join(ties[0])} differ, so the config no longer ties them.")
        return untied
    if skeleton.loads_ties_apart:
        return skeleton
    raise ModelError(
        f"{' and '.join(ties[0])} differ, but {skeleton.name} always ties them in this release of transformers. "
        "Convert with transformers 5, or without --merge-lora."
    )


def _is_attached(name: str, skeleton: Skeleton) -> bool:
    """Whether a stray belongs to a module that was added beside the model's own, not inside one."""
    inner = name.removeprefix(skeleton.backbone_prefix)
    owner = skeleton.model if inner == name else skeleton.model.base_model
    return not hasattr(owner, inner.partition(".")[0])


def sort_strays(fit: Fit, is_named: Callable[[str], bool], notes: Notes) -> Weights:
    """The strays to keep beside the model. One inside its layers means that the config is wrong."""
    skeleton, prefix = fit.skeleton, fit.parts.prefix
    kept: Weights = {}
    recomputed = []
    for name in fit.strays:
        weight = fit.parts.base[name]
        if weight.tied_to and fit.model_name(weight.tied_to) and _is_attached(name, skeleton):
            continue
        if weight.role is Role.BUFFER and (name in skeleton.buffers or skeleton.ignores(name)):
            recomputed.append(name)
        elif weight.role is Role.BUFFER or _is_attached(name, skeleton) or is_named(prefix + name):
            kept[prefix + fit.parts.wrapped.get(name, name)] = weight
        else:
            raise ModelError(
                f"The checkpoint holds {name}, for which {skeleton.name} has no place as {skeleton.origin} "
                f"describes it. {RIGHT_CONFIG} For a class of your own, bring it in with --import."
            )
    if recomputed:
        notes.remark(f"Left out as buffers that {skeleton.name} computes itself: {some(recomputed)}.")
    return kept
