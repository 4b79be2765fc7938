"""Completes a model with the base's weights and its own ties, and accounts for what is left over."""

from __future__ import annotations

from collections.abc import Callable

from zero2hf.core.checkpoint import Role, Weights
from zero2hf.engine.compare import same_values, share_differing
from zero2hf.errors import ModelError
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.libraries.transformers import config as config_edits
from zero2hf.models.matching.match import Fit
from zero2hf.models.matching.prefix import layer_pattern
from zero2hf.models.model_folders import Base
from zero2hf.notes import Notes
from zero2hf.tensors import LazyTensor
from zero2hf.text import count, some

Named = dict[str, LazyTensor]
_RIGHT_BASE = "Give --base the model that training started from."


def load_base(skeleton: Skeleton, base: Base) -> Named:
    """The base's tensors under the model's names, tied as loading would tie them."""
    patterns = set(map(layer_pattern, skeleton.shapes))
    for name in base.tensors:
        beyond = skeleton.target(name) is None and not skeleton.ignores(name)
        if beyond and layer_pattern(skeleton.renamed(name)) in patterns:
            raise ModelError(f"{base.folder} holds {name}, so it is deeper than the trained model. {_RIGHT_BASE}")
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


def require_same_base(frozen: Named, base_tensors: Named, base: Base) -> None:
    """Frozen weights that both hold are a witness of whether this is the base that training used."""
    both = [
        name for name, tensor in frozen.items() if name in base_tensors and base_tensors[name].shape == tensor.shape
    ]
    matrices = [name for name in both if len(frozen[name].shape) > 1][:4]
    if matrices and all(share_differing(frozen[name], base_tensors[name]) > 0.5 for name in matrices):
        raise ModelError(
            f"{matrices[0]} was frozen in training, yet differs from its namesake in {base.folder}. {_RIGHT_BASE}"
        )


def fill(fit: Fit, own: Named, base_tensors: Named, stand_ins: Named, base: Base | None) -> Named:
    """`stand_ins` are an adapter's trained copies, for modules that the base lacks or has at another size."""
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
        raise ModelError(
            f"{misfit} has the shape {base_tensors[misfit].shape} in {base.folder}, but the trained model needs "
            f"{skeleton.shapes[misfit]}. {_RIGHT_BASE}"
        )
    if missing:
        where = f"neither the checkpoint nor {base.folder} holds" if base else "the checkpoint lacks"
        advice = "If they were frozen and left out, pass --base; otherwise check --config."
        if base:
            advice = f"{_RIGHT_BASE} What training initialised at random and then froze is in no file."
        if fit.strays or fit.parts.outside:
            spare = [*(fit.parts.prefix + name for name in fit.strays), *fit.parts.outside]
            advice += (
                f" It has no place for {some(spare)}: see --prefix, and "
                "--no-model-check if the model only shares its name with this class."
            )
        raise ModelError(
            f"{skeleton.name}, as {skeleton.origin} describes it, needs {count(len(missing), 'tensor')} that "
            f"{where}: {some(fit.parts.prefix + name for name in missing)}. {advice}"
        )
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
                "describes it. Pass --config with the config that training used, --no-model-check, or --extra "
                "if it is rightly no part of the model."
            )
    if recomputed:
        notes.remark(f"Left out as buffers that {skeleton.name} computes itself: {some(recomputed)}.")
    return kept
