"""A whole Hugging Face model, whichever kind of checkpoint it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from zero2hf.core.model import Document
from zero2hf.tensors import LazyTensor


@dataclass(frozen=True)
class HfModel:
    tensors: Mapping[str, LazyTensor]  # under any names that transformers loads
    document: Document
    origin: Path  # of the document
    where: Path  # the tensors are
    files: Mapping[str, bytes] = field(default_factory=dict)  # tokenizer and the like, but no config.json
