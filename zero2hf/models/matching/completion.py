"""Makes the whole model's tensors from the checkpoint's, the base's and, when merging, the adapter's."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from zero2hf.core.checkpoint import Role, Weights
from zero2hf.core.model import Document, Tensors
from zero2hf.errors import ModelError
from zero2hf.libraries import skeleton_of
from zero2hf.libraries.skeleton import Skeleton, Whole
from zero2hf.libraries.transformers.config import vocabulary_of
from zero2hf.models.matching import base_weights
from zero2hf.models.matching.base_weights import Named
from zero2hf.models.matching.match import Fit
from zero2hf.models.matching.sizes import with_trained_vocabulary
from zero2hf.models.model_folders import Base, ModelFolders
from zero2hf.models.peft.adapters import AdapterParts, base_name
from zero2hf.models.peft.merging import Patch, apply_patch, merge_patches
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import LazyTensor
from zero2hf.text import count, some


@dataclass(frozen=True)
class Completed:
    """A model's tensors and config, as they are to be saved."""

    tensors: Tensors
    document: Document
    by_training_name: dict[str, LazyTensor]
    leftovers: Weights  # what it has no place for
    skeleton: Skeleton | None = None


def is_named(name: str, patterns: Collection[str]) -> bool:
    """Whether a pattern matches `name`. A pattern is a glob, or the name of a module, and may start at any dot."""
    tails = [name, *(name[at + 1 :] for at, character in enumerate(name) if character == ".")]
    globs = [glob for pattern in patterns for glob in (pattern, pattern.removesuffix(".") + ".*")]
    return any(fnmatchcase(tail, glob) for tail in tails for glob in globs)


def require_named(leftovers: Weights, named: Collection[str], base: Base) -> None:
    """Refuse trained tensors without a place while `base` fills places: they may be the same under other names."""
    unnamed = [name for name, weight in leftovers.items() if weight.role is Role.TRAINED and not is_named(name, named)]
    if unnamed:
        raise ModelError(
            f"The model has no place for the trained {some(unnamed)}, while other weights come from {base.folder}. "
            "If those are its weights under other names, the output would be the untrained model. "
            "Give --config the config of the class that has them, or name them with --extra if they are no part of it."
        )


def _patch_before_fusing(
    patches: Mapping[str, Patch], fit: Fit, own: Named, base: Base | None, adapter: AdapterParts
) -> Base | None:
    """An adapter trained under transformers 4 sits on single experts, which this release fuses as it loads."""
    renamed = fit.skeleton.renamed
    from_base = dict(base.tensors) if base else {}
    base_names = {renamed(name): name for name in from_base}
    for name, patch in patches.items():
        tensors, key = (own, name) if name in own else (from_base, base_names.get(renamed(name), name))
        tensors[key] = apply_patch(patch, name, tensors.get(key), adapter)
    return base and replace(base, tensors=from_base)


class Completer:
    """Completes a model that a library has a class for."""

    def __init__(
        self,
        fit: Fit,
        adapters: Sequence[AdapterParts],
        sources: ModelFolders,
        named: Collection[str],
        options: ModelOptions,
        notes: Notes,
    ) -> None:
        self._fit, self._adapters, self._sources = fit, adapters, sources
        self._named, self._options, self._notes = named, options, notes

    def complete(self, base: Base | None) -> Completed:
        fit, own = self._fit, self._fit.parts.tensors
        merged = self._adapters[0] if self._options.merge_lora else None
        patches = merge_patches(merged, fit) if merged else {}
        early = {name: patches.pop(name) for name in list(patches) if not fit.model_name(name)}
        if merged and early:
            base = _patch_before_fusing(early, fit, own, base, merged)

        whole = self._whole_of(base)
        unfilled = fit.unfilled()
        source = base if unfilled else None
        from_base = self._base_tensors(source, whole) if source else {}
        if source and not early and not any(adapter.config.changes_base for adapter in self._adapters):
            frozen = {name: tensor for name, tensor in own.items() if fit.parts.base[name].role is Role.FROZEN}
            base_weights.require_same_base(fit.place(frozen), from_base, source)
        tensors = base_weights.fill(fit, fit.place(own), from_base, self._trained_copies(), source)
        leftovers = base_weights.sort_strays(fit, lambda name: is_named(name, self._named), self._notes)
        leftovers |= fit.parts.distinct_outside()
        if source:
            require_named(leftovers, self._named, source)
            self._require_all_rows(source)
            self._notes.remark(f"Filled in {count(len(unfilled), 'frozen tensor')} from {source.folder}.")

        for name, patch in patches.items():
            target = fit.model_name(name)
            assert merged and target
            tensors[target] = apply_patch(patch, name, tensors.get(target), merged)
        placed = set(fit.direct.values()) | set(fit.place(own))
        by_training_name = {name: tensor for name, tensor in tensors.items() if name not in placed} | own
        by_training_name |= {name: tensors[target] for name, target in fit.direct.items() if target in tensors}

        skeleton = fit.skeleton
        if base and whole and self._goes_into(whole):
            require_named(leftovers, self._named, base)
            self._notes.remark(f"The trained {skeleton.name} goes back into the {whole.skeleton.name} of its base.")
            skeleton, tensors = whole.skeleton, base_weights.with_rest_of(whole, tensors, base)
        elif whole:
            base = None  # its names are another model's
        skeleton = base_weights.follow_ties(skeleton, tensors, self._notes)
        saved = skeleton.save(tensors, like=[*fit.converted, *(base.tensors if base else ())], only=base is not None)
        if base and not self._options.needs_model:
            saved = base_weights.with_ignored(saved, skeleton, base, fit.own_class)
        return Completed(saved, skeleton.document, by_training_name, leftovers, skeleton)

    def _whole_of(self, base: Base | None) -> Whole | None:
        """The base's model, if the trained one is a part of it."""
        part = self._fit.skeleton
        if not base or base.document.get("model_type") in (None, part.document.get("model_type")):
            return None
        skeleton: Skeleton | None = skeleton_of(base.folder / "config.json", self._options)
        return skeleton.around(part) if skeleton else None

    def _goes_into(self, whole: Whole) -> bool:
        """An adapter beside the model has the part's names, and so keeps the part alone."""
        options = self._options
        has_adapter = bool(self._adapters) and not options.merge_lora
        return not (has_adapter or options.needs_model) and whole.names.keys() >= set(self._fit.skeleton.required)

    def _base_tensors(self, base: Base, whole: Whole | None) -> Named:
        """The base's tensors under the trained model's names, and at its vocabulary."""
        fit = self._fit
        loaded = base_weights.load_base(whole.skeleton if whole else fit.skeleton, base)
        if whole:
            loaded = {name: loaded[there] for name, there in whole.names.items() if there in loaded}
        rows = {fit.model_name(name) or name: ids for each in self._adapters for name, ids in each.token_rows.items()}
        is_larger = (vocabulary_of(base.document) or 0) > (fit.skeleton.vocabulary or 0)
        may_cut = is_larger and self._sources.has_first_rows(fit.skeleton.origin, base.folder, fit.resized)
        return with_trained_vocabulary(loaded, fit.skeleton, rows, may_cut)

    def _trained_copies(self) -> Named:
        """The adapters' `modules_to_save`, under the model's names."""
        copies = {key: tensor for adapter in reversed(self._adapters) for key, tensor in adapter.modules.items()}
        return {name: tensor for key, tensor in copies.items() if (name := self._fit.model_name(base_name(key)))}

    def _require_all_rows(self, base: Base) -> None:
        rows = vocabulary_of(base.document)
        if (
            rows
            and rows == self._fit.skeleton.vocabulary
            and (tokens := self._sources.tokens_beyond(base.folder)) > rows
        ):
            raise ModelError(
                f"Training's tokenizer has {tokens} tokens, but the embedding in {base.folder} has {rows} rows. "
                + base_weights.RESIZE_BASE
            )
