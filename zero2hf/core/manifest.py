"""`zero2hf.json`: what an output was made from, so that a second run can tell whether it has work to do."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zero2hf._version import __version__
from zero2hf.core.checkpoint import Checkpoint, fingerprint
from zero2hf.core.model import json_bytes
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import exists, is_file, read_json, real_path
from zero2hf.formats.huggingface.target import Folder
from zero2hf.options import Options

NAME = "zero2hf.json"
FORMAT_VERSION = 1
# Those that change what is written. Where inputs come from shows in the fingerprint instead.
_RECORDED = (
    "adapter_dtype",
    "max_shard_size",
    "format",
    "weights",
    "adapter",
    "adapter_only",
    "merge_lora",
    "raw",
    "no_model_check",
    "exclude_frozen_parameters",
    "prefix",
    "allow_nonfinite",
)


@dataclass(frozen=True)
class Manifest:
    content: dict[str, Any]

    @staticmethod
    def describe(folder: Folder, checkpoint: Checkpoint, dtype: object, options: Options, recipe: bytes) -> Manifest:
        """`recipe` is whatever else decides the weights' values, such as the config of a merged adapter."""
        layouts = hashlib.sha256(recipe)
        for name, layout in folder.weights.items():
            layouts.update(name.encode("utf-8", "backslashreplace"))
            for _, data in layout.pieces:
                layouts.update(data)
        for name, data in sorted(folder.files.items()):
            layouts.update(name.encode("utf-8", "backslashreplace") + data)
        tensors = (placement.tensor for layout in folder.weights.values() for placement in layout.placements)
        recorded = {name: getattr(options, name) for name in _RECORDED} | {"dtype": dtype}
        source = {
            # Relative, so that moving a step together with its output changes nothing.
            "path": os.path.relpath(real_path(checkpoint.location.tag), real_path(folder.path)),
            "tag": checkpoint.location.tag.name,
            "step": checkpoint.step,
            "fingerprint": fingerprint(tensors),
        }
        return Manifest(
            {
                "format_version": FORMAT_VERSION,
                "zero2hf_version": __version__,
                "complete": True,
                "source": source,
                "options": {
                    name: v if isinstance(v, (int, str, type(None))) else str(v) for name, v in recorded.items()
                },
                "layout": layouts.hexdigest(),
                "weights": {name: layout.size for name, layout in folder.weights.items()},
                "files": sorted(folder.files),
                "holds_adapter": folder.holds_adapter,
            }
        )

    @staticmethod
    def read(folder: Path) -> Manifest | None:
        """One that cannot be understood is as good as none: the weights beside it are then someone else's."""
        try:
            content = read_json(folder / NAME)
        except CheckpointError:
            return None
        shaped = all(isinstance(content.get(key), dict) for key in ("source", "options", "weights"))
        known = content.get("format_version") == FORMAT_VERSION and isinstance(content.get("files"), list)
        return Manifest(content) if shaped and known else None

    def to_bytes(self, crcs: dict[str, int] | None) -> bytes:
        """Without the CRCs of the files, it says that they are not all in place yet."""
        return json_bytes(self.content | {"complete": crcs is not None, "crc32": crcs or {}})

    def crc(self, name: str) -> int | None:
        crcs = self.content.get("crc32")
        crc = crcs.get(name) if isinstance(crcs, dict) else None
        return crc if isinstance(crc, int) else None

    @property
    def names(self) -> list[str]:
        """The files that it lists, less any that would lie outside its folder."""
        listed = [name for name in (*self.content["weights"], *self.content["files"]) if isinstance(name, str)]
        return [name for name in listed if "\0" not in name and not {"", ".", ".."} & set(name.split("/"))]

    def _same(self, other: Manifest, *keys: str) -> bool:
        return all(self.content["source"].get(key) == other.content["source"].get(key) for key in keys)

    def is_same_conversion(self, other: Manifest) -> bool:
        """Of the same checkpoint, by name or by content, with the same options."""
        same_source = self._same(other, "path") or self._same(other, "tag", "step", "fingerprint")
        return same_source and self.content["options"] == other.content["options"]

    def is_fulfilled_by(self, other: Manifest, folder: Path) -> bool:
        same = all(self.content[key] == other.content.get(key) for key in ("complete", "options", "layout", "weights"))
        sizes = self.content["weights"].items()
        return (
            same
            and self._same(other, "tag", "step", "fingerprint")
            and all(is_file(folder / name) and os.path.getsize(folder / name) == size for name, size in sizes)
            and all(exists(folder / name) for name in self.content["files"])
        )
