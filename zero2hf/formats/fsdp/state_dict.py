"""Tells a model's tensors from the rest of a training state, and which of them were trained."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

from zero2hf.core.checkpoint import Role, Weight, Weights, without_wrappers
from zero2hf.models.adapter_names import DEFAULT, PROMPT_ENCODER, TUNER_PREFIX, parse_names
from zero2hf.models.matching.prefix import layer_pattern
from zero2hf.tensors import LazyTensor

_PARAM_GROUPS = re.compile(r"(.*\.|)param_groups(\..*)?")
_OPTIMIZER = re.compile(
    r"(.*\.)?opt(im(izer)?)?s?(_\w+|\d+)?(\.\d+)?\.state\..*|(.*\.)?state\..*\.(exp_avg(_sq)?|momentum_buffer)"
)
_LOOP_STATE = re.compile(
    r"(\w+_)?(scheduler|scaler|data_?loader|sampler|rng|random)s?(_\w+)?"
    r"|train(er|ing)?_state|loops|callbacks|hyper_parameters|(global_)?step|epoch|iter(ation)?|(best_)?(val_)?loss"
)
_BUFFER = re.compile(
    r"(.*\.)?(running_(mean|var)|\w*inv_freq|\w*mask|masked_bias|attn\.bias|e_score_correction_bias|expert_bias\w*)"
)


def optimizer_keys(keys: Collection[str]) -> set[str]:
    """Those of the flattened `keys` that are an optimizer's: whatever has `param_groups` is one."""
    roots = {match[1] for key in keys if (match := _PARAM_GROUPS.fullmatch(key))}
    starts = tuple(root + part for root in roots for part in ("state.", "param_groups"))
    return {key for key in keys if key.startswith(starts) or _OPTIMIZER.fullmatch(key)}


def is_loop_state(path: Iterable[object]) -> bool:
    """Whether a path through nested dictionaries leads to the training loop's own state."""
    return any(_LOOP_STATE.fullmatch(str(part)) for part in path)


def owner_of(path: tuple[object, ...]) -> str:
    return "".join(f"{part}." for part in path[:-1])


def without_owner(tensors: Mapping[str, LazyTensor], owners: Mapping[str, str]) -> dict[str, LazyTensor]:
    """The tensors under the names that their module gave them, if just one dictionary is a module's.

    Counters and random states that lie outside any module's dictionary are left out.
    """
    leaves = {key: key.removeprefix(owners.get(key, "")) for key in tensors}
    of_modules = {owners.get(key, "") for key, leaf in leaves.items() if "." in leaf}
    kept = [key for key in tensors if owners.get(key, "") in of_modules or not is_loop_state([leaves[key]])]
    names = {key: leaves[key] if {owners.get(key, "")} == of_modules else key for key in kept}
    is_unambiguous = len(set(names.values())) == len(kept)
    return {names[key] if is_unambiguous else key: tensors[key] for key in kept}


def as_weights(tensors: Mapping[str, LazyTensor], frozen: Collection[str] = ()) -> Weights:
    """A state dict does not say what is a buffer, so that goes by dtype and name."""
    weights, first_names = {}, dict[LazyTensor, str]()
    for name, tensor in tensors.items():
        is_buffer = _BUFFER.fullmatch(name) or not (tensor.dtype.castable or name.endswith("weight"))
        role = Role.BUFFER if is_buffer else Role.FROZEN if name in frozen else Role.TRAINED
        first = first_names.setdefault(tensor, name)
        weights[name] = Weight(tensor, role, tensor.dtype, None if first == name else first)
    return weights


def adapter_names(names: Collection[str]) -> set[str]:
    """The tensors of adapters, as far as that shows without their config."""
    by_default = {name for name in names if TUNER_PREFIX in name and f".{DEFAULT}." in f"{name}."}
    if named := parse_names(names, ()).keys() | by_default:
        return named
    # PEFT's file for a rarer method. A module of the user's own may keep its model in `base_model` too.
    is_under_peft = all(without_wrappers(name).startswith(TUNER_PREFIX) for name in names)
    has_norms = any(re.search(r"norm|\bln", name, re.IGNORECASE) for name in names)
    return set(names) if is_under_peft and not has_norms else set()


def holds_base(names: Collection[str]) -> bool:
    """Whether the frozen model was saved with its adapter. Otherwise no layer has the weight that the adapter wraps."""
    parsed = parse_names(names, ())
    in_layers = [name for name in names if layer_pattern(name) != name and name not in parsed]
    if any(each.attribute == PROMPT_ENCODER for each in parsed.values()):  # it wraps no layer
        return bool(in_layers)
    return any(".base_layer." in name and not name.endswith("bias") for name in in_layers or names)


def optimized_names(keys: Iterable[str]) -> set[str]:
    """The parameters that an optimizer keeps state for, if its keys name them."""
    matches = (re.fullmatch(r"(?:.*?\.)?state\.(.+)\.\w+", key) for key in keys)
    return {without_wrappers(match[1]) for match in matches if match}
