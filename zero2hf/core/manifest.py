"""`zero2hf.json`: what an export was made from, and the checksum of each of its files."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from zero2hf import __version__
from zero2hf.containers.layout import FileLayout
from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.model import Document, json_bytes
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import modified_ns, read_json, real_path, relative_to_output

NAME = "zero2hf.json"
FORMAT_VERSION = 1


def _encoded(name: str) -> bytes:
    return name.encode("utf-8", "backslashreplace")


def run_digest(checkpoint: Checkpoint) -> str:
    """Equal for every save of one run: a digest of training's settings and of the tensors' names and shapes."""
    shapes = sorted((name, tensor.shape) for name, tensor in checkpoint.tensors.items())
    return hashlib.sha256(_encoded(repr((checkpoint.settings, shapes)))).hexdigest()


def describe_source(checkpoint: Checkpoint, fingerprint: str, metrics: Mapping[str, float]) -> Document:
    tag = checkpoint.location.tag
    source = {"path": real_path(tag), "tag": tag.name, "step": checkpoint.step, "fingerprint": fingerprint}
    finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
    return source | {"run": run_digest(checkpoint)} | ({"metrics": finite} if finite else {})


def is_newer_than_manifest(folder: Path, name: str) -> bool:
    """Whether a file was written after its export. An edit shows so, and a disk's fault does not."""
    return modified_ns(folder / name) > modified_ns(folder / NAME)


@dataclass(frozen=True)
class Manifest:
    content: Document

    @staticmethod
    def describe(
        folder: Path,
        weights: Mapping[str, FileLayout],
        files: Mapping[str, bytes],
        source: Document,
        options: Document,
        recipe: bytes,
        holds_adapter: bool,
    ) -> Manifest:
        """`recipe` is whatever else decides the weights' values, such as the config of a merged adapter."""
        layouts = hashlib.sha256(recipe)
        for name, layout in weights.items():
            layouts.update(_encoded(name))
            for _, data in layout.pieces:
                layouts.update(data)
        for name, data in sorted(files.items()):
            layouts.update(_encoded(name) + data)
        content = {
            "format_version": FORMAT_VERSION,
            "zero2hf_version": __version__,
            # Relative, so that moving a run together with its exports changes nothing.
            "source": source | {"path": relative_to_output(source["path"], real_path(folder))},
            "options": options,
            "layout": layouts.hexdigest(),
            "weights": {name: layout.size for name, layout in weights.items()},
            "files": sorted(files),
            "holds_adapter": holds_adapter,
        }
        return Manifest(content)

    @staticmethod
    def read(folder: Path) -> Manifest | None:
        """The one in `folder`. One that cannot be understood is as good as none."""
        try:
            return Manifest.of(read_json(folder / NAME))
        except CheckpointError:
            return None

    @staticmethod
    def of(content: object) -> Manifest | None:
        if not isinstance(content, dict):
            return None
        shaped = all(isinstance(content.get(key), dict) for key in ("source", "options", "weights"))
        known = content.get("format_version") == FORMAT_VERSION and isinstance(content.get("files"), list)
        return Manifest(content) if shaped and known else None

    def to_bytes(self, crcs: Mapping[str, int] | None) -> bytes:
        """The file's content. Without the CRCs of the other files, it says that they are not all in place yet."""
        return json_bytes(self.content | {"complete": crcs is not None, "crc32": dict(crcs or {})})

    @property
    def is_complete(self) -> bool:
        return bool(self.content.get("complete"))

    def crc(self, name: str) -> int | None:
        crcs = self.content.get("crc32")
        crc = crcs.get(name) if isinstance(crcs, dict) else None
        return crc if isinstance(crc, int) else None

    @property
    def names(self) -> list[str]:
        """The files that it lists, less any that would lie outside its folder."""
        listed = [name for name in (*self.content["weights"], *self.content["files"]) if isinstance(name, str)]
        return [name for name in listed if "\0" not in name and not {"", ".", ".."} & set(name.split("/"))]

    def is_weights(self, name: str) -> bool:
        return name in self.content["weights"]

    def is_from(self, tag: Path, folder: Path) -> bool:
        """Whether the export in `folder` names `tag` as its source."""
        return bool(self.content["source"].get("path") == relative_to_output(real_path(tag), real_path(folder)))

    def _same_source(self, other: Manifest, *keys: str) -> bool:
        return all(self.content["source"].get(key) == other.content["source"].get(key) for key in keys)

    def _same_options(self, earlier: Manifest) -> bool:
        return all(earlier.content["options"].get(name) == value for name, value in self.content["options"].items())

    def supersedes(self, earlier: Manifest, same_run: bool) -> bool:
        """Whether `earlier` is the same conversion of the same weights, or of what the run has since overwritten.

        A path alone identifies no run, so the settings must be equal too, and training must have gone on.
        """
        if not self._same_options(earlier):
            return False
        if same_run or self._same_source(earlier, "step", "fingerprint"):
            return True
        steps = [manifest.content["source"].get("step") for manifest in (earlier, self)]
        has_gone_on = all(isinstance(step, int) for step in steps) and steps[0] < steps[1]
        return has_gone_on and self._same_source(earlier, "path", "run")

    def has_the_weights_of(self, earlier: Manifest) -> bool:
        """Whether the CRCs in `earlier` are those of the files that this one describes.

        One without `run` is from a release that merged some adapters wrongly, and so vouches for nothing.
        """
        same = all(self.content[key] == earlier.content.get(key) for key in ("layout", "weights"))
        same = same and self._same_options(earlier)
        return same and "run" in earlier.content["source"] and self._same_source(earlier, "step", "fingerprint")
