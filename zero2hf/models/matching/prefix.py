"""Works out which part of the trained module is the model, by matching names against it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping

from zero2hf.core.checkpoint import Role, Weight
from zero2hf.core.location import Trainer
from zero2hf.errors import ModelError
from zero2hf.models.adapter_names import PEFT_PREFIX

_DEEPEST = 6


def layer_pattern(name: str) -> str:
    """What the tensors in the same place of each layer have in common."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "#", name)


def _prefixes(name: str) -> Iterator[str]:
    yield ""
    for match in list(re.finditer(r"\.", name))[:_DEEPEST]:
        yield name[: match.end()]


def _several(candidates: Collection[str]) -> ModelError:
    listed = ", ".join(f"'{prefix}'" for prefix in sorted(candidates))
    return ModelError(f"Several parts of the checkpoint could be the model: {listed}. Choose one with --prefix.")


def _within(names: Collection[str], given: str | None) -> list[str]:
    inside = [name for name in names if name.startswith(given or "")]
    if given and not inside:
        tops = ", ".join(sorted({f"'{name.partition('.')[0]}.'" for name in names})[:8])
        raise ModelError(f"No tensor's name starts with '{given}'. Give --prefix one of: {tops}.")
    return inside


def match_prefix(
    names: Mapping[str, Weight],
    all_names: Collection[str],
    direct: Collection[str],
    converted: Callable[[str], bool],
    given: str | None,
    trainer: Trainer,
) -> str:
    """`direct` holds the model's names; `converted` accepts those that it can load under another name."""
    inside = _within(names, given)
    # One layer stands for all: the test for converted names is slow.
    samples = list({layer_pattern(name): name for name in reversed(inside)}.values())
    exact: Counter[str] = Counter()
    matched: dict[str, list[str]] = {}
    for name in samples:
        for prefix in (prefix for prefix in _prefixes(name) if prefix.startswith(given or "")):
            rest = name.removeprefix(prefix)
            exact[prefix] += rest in direct
            if rest in direct or converted(rest):
                matched.setdefault(prefix, []).append(name)
    if not matched:
        return guess_prefix(all_names, given, trainer)

    def trained(prefix: str) -> bool:
        return any(names[name].role is Role.TRAINED for name in matched[prefix])

    def values(prefix: str) -> set[object]:
        return {names[name].tensor for name in matched[prefix]}

    # Loose renames match under many prefixes, so one that needs none counts for more.
    ranked = sorted(matched, key=lambda prefix: (-len(matched[prefix]) - exact[prefix], len(prefix), prefix))
    candidates = ranked[:1]
    for prefix in ranked[1:]:
        apart = not any(set(matched[prefix]) & set(matched[other]) for other in candidates)
        serious = 2 * len(matched[prefix]) >= len(matched[ranked[0]]) or (trained(prefix) and not trained(ranked[0]))
        if (
            apart
            and serious
            and not values(prefix) <= values(ranked[0])
            and not _is_part_of(prefix, ranked[0], matched, direct)
        ):
            candidates.append(prefix)
    usual = [prefix for prefix in candidates if trainer.prefix and prefix.startswith(trainer.prefix)]
    if len(usual or candidates) > 1 and given not in candidates:
        raise _several(usual or candidates)
    return given if given is not None and given in candidates else (usual or candidates)[0]


def _is_part_of(prefix: str, best: str, matched: Mapping[str, list[str]], direct: Collection[str]) -> bool:
    """Whether what matches under `prefix` is simply more of the model that stands at `best`."""
    return prefix.startswith(best) and all(name.removeprefix(best) in direct for name in matched[prefix])


def usual_prefix(names: Collection[str], trainer: Trainer) -> str | None:
    return trainer.prefix if trainer.prefix and any(name.startswith(trainer.prefix) for name in names) else None


def peft_wrappers(names: Collection[str], given: str | None) -> set[str]:
    """The prefixes of the modules under `given` that `get_peft_model` was given."""
    roots = {name[: name.index(PEFT_PREFIX)] + PEFT_PREFIX for name in names if f".{PEFT_PREFIX}" in f".{name}"}
    return {root for root in roots if root.startswith(given or "")}


def wrapped_by_peft(names: Collection[str], given: str | None) -> str | None:
    """The only one of `peft_wrappers`, if there is one."""
    roots = peft_wrappers(names, given)
    if len(roots) > 1:
        raise _several(roots)
    return roots.pop() if roots else None


def guess_prefix(names: Collection[str], given: str | None, trainer: Trainer) -> str:
    """With no model to match against, only what PEFT and the trainer are known to add comes off."""
    inside = _within(names, given)
    given = given or usual_prefix(names, trainer)
    if root := wrapped_by_peft(inside, given):
        return root
    attributes = {name.partition(".")[0] + "." for name in inside if given is None and trainer.wraps}
    if len(attributes) > 1:
        raise _several(attributes)
    return attributes.pop() if attributes else given or ""
