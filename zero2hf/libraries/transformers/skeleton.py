"""A transformers model on the meta device: which tensors must exist, and how they are loaded and saved."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import transformers

from zero2hf.core.model import Document, Tensors
from zero2hf.errors import Error, ModelError
from zero2hf.libraries import skeleton
from zero2hf.libraries.transformers import config as config_edits
from zero2hf.libraries.transformers import internals, parts
from zero2hf.libraries.transformers.tracing import Trace
from zero2hf.tensors import FLOAT32, DType, LazyTensor, origin_of


@contextmanager
def quietly() -> Iterator[None]:
    """What transformers says about running a model does not concern one that is never run."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


class Skeleton(skeleton.Skeleton):
    loads_ties_apart = internals.CONVERTS_ON_LOAD

    def __init__(self, model_class: Any, config_class: Any, document: Document, dtype: DType, origin: Path) -> None:
        self._config_class, self.name, self.origin = config_class, model_class.__name__, origin
        config_edits.require_plausible(document, origin)
        with self._asking_transformers("build"):
            document = config_edits.with_dtype(document, dtype) | {"architectures": [self.name]}
            if not internals.CONVERTS_ON_LOAD:
                document = config_edits.with_legacy_rope(document)
            super().__init__(model_class, document, dtype, origin)
            self.conversions = internals.conversions(self.model)
        self.backbone_prefix = f"{self.model.base_model_prefix}."
        never_saved = internals.never_saved(self.model)
        self.required = [name for name in self.shapes if name not in never_saved]
        # Tens of thousands of experts are asked about and traced several times, at seconds each time.
        self._target, self._renamed = cache(self.conversions.target), cache(self.conversions.renamed)
        self._last_load: tuple[dict[str, LazyTensor], dict[str, LazyTensor]] | None = None

    @contextmanager
    def _asking_transformers(self, to: str) -> Iterator[None]:
        try:
            with quietly():
                yield
        except Error:
            raise
        except Exception as error:
            raise ModelError(
                f"transformers {transformers.__version__} cannot {to} {self.name} as {self.origin} describes it: "
                f"{error!r:.300}. Give --config the config that training used."
            ) from error

    def make_config(self) -> Any:
        config = self._config_class.from_dict(config_edits.as_arguments(self.document))
        for key in config.sub_configs:
            if (section := getattr(config, key, None)) is not None:
                section.dtype = self.dtype.as_torch
        return config

    def build(self) -> Any:
        return internals.build_on_meta(self.model_class, self.make_config(), self.dtype.as_torch)

    def with_document(self, document: Document) -> Skeleton:
        return Skeleton(self.model_class, self._config_class, document, self.dtype, self.origin)

    @property
    def vocabulary(self) -> int | None:
        size: int | None = getattr(self.model.config.get_text_config(), "vocab_size", None)
        return size

    @property
    def labels(self) -> int | None:
        return int(self.model.config.num_labels) if "Classification" in self.name else None

    @property
    def is_from_newer_release(self) -> bool:
        return not internals.CONVERTS_ON_LOAD and str(self.document.get("transformers_version")).startswith("5.")

    @property
    def tie_changes_forward(self) -> bool:
        """T5 and its kin scale their output by whether the config says tied."""
        return "tie_word_embeddings" in inspect.getsource(self.model_class.forward)

    @property
    def submodels(self) -> list[str]:
        return [prefix for prefix, model in parts.submodels(self.model).items() if not parts.submodels(model)]

    def parts(self) -> Iterator[Skeleton]:
        for model_class, config_class, document in parts.part_classes(self.model):
            with suppress(ModelError):
                yield Skeleton(model_class, config_class, document, self.dtype, self.origin)

    def around(self, part: skeleton.Skeleton) -> skeleton.Whole | None:
        if not isinstance(part, Skeleton) or not (located := parts.locate(part.model, self.model)):
            return None
        path, names = located
        document = config_edits.with_section(self.document, path, part.document)
        whole = Skeleton(self.model_class, self._config_class, document, part.dtype, self.origin)
        placed = {name: there for name, there in names.items() if whole.shapes.get(there) == part.shapes[name]}
        return skeleton.Whole(whole, placed)

    def renamed(self, name: str) -> str:
        return self._renamed(name)

    def target(self, name: str) -> str | None:
        return self._target(name)

    def load(self, saved: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        if self._last_load is None or self._last_load[0] != saved:
            trace = Trace()
            stand_ins = {name: trace.stand_in(tensor, self.dtype.as_torch) for name, tensor in saved.items()}
            with self._asking_transformers("fit the tensors into"), trace:
                loaded = self.conversions.load(stand_ins)
            self._last_load = dict(saved), {name: trace.lazy(meta) for name, meta in loaded.items()}
        return dict(self._last_load[1])

    def _without_tied_copies(self, tensors: Mapping[str, LazyTensor]) -> list[str]:
        """The names to save. One goes only if it shares its values with the name that loading ties it to."""
        patterns = internals.tied_patterns(self.model)
        dropped: set[str] = set()
        for tie in self.ties:
            names = sorted(name for name in tie if name in self.required)
            copies = [name for name in names if any(re.search(pattern, name) for pattern in patterns)]
            if originals := {tensors[name] for name in names if name not in copies}:
                dropped.update(name for name in copies if originals == {tensors[name]})
            elif len({tensors[name] for name in names}) == 1:
                dropped.update(copies[:-1])
        return [name for name in self.required if name not in dropped]

    def save(self, tensors: Mapping[str, LazyTensor], like: Collection[str], only: bool) -> Tensors:
        trace, in_fp32 = Trace(), internals.kept_in_fp32(self.model, self.dtype.as_torch)
        stand_ins = {}
        for name in self._without_tied_copies(tensors):
            wide = in_fp32(name) and self._meta[name].is_floating_point()
            stand_ins[name] = trace.stand_in(tensors[name], FLOAT32.as_torch if wide else self._meta[name].dtype)
        with self._asking_transformers("save"), trace:
            saved = self.conversions.save(stand_ins, like, only)
        sources = {name: origin_of(trace.lazy(meta)) for name, meta in saved.items()}
        buffers = {tensors[name] for name in self.buffers if name in tensors}
        return Tensors(
            sources,
            buffers={name for name, source in sources.items() if source in buffers},
            bundles={name: internals.storage_identity(meta) for name, meta in saved.items()},
            dtypes={name: DType.of(meta.dtype) for name, meta in saved.items()},
        )

    def ignores(self, name: str) -> bool:
        return internals.ignored_on_load(self.model, name)

    def generation_config(self) -> bytes | None:
        if not self.model.can_generate() or self.model.generation_config is None:
            return None
        with quietly():
            text: str = self.model.generation_config.to_json_string(use_diff=True)
        return text.encode()
