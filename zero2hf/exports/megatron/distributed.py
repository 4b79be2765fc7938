"""Lays out the `torch_dist` format, with one chunk for each layer and expert."""

from __future__ import annotations

import json

from zero2hf.checkpoints.megatron import names
from zero2hf.checkpoints.megatron.folders import BACKENDS, COMMON
from zero2hf.containers import dist_metadata
from zero2hf.containers.dist_metadata import Chunk, Chunked, Contents, Item
from zero2hf.containers.distcp_file import end_to_end
from zero2hf.containers.layout import FileLayout
from zero2hf.containers.torch_records import describe_tensor
from zero2hf.containers.torch_writer import zip_layout
from zero2hf.errors import ModelError
from zero2hf.exports.megatron.target import Target, stateful_modules
from zero2hf.tensors import Shape

# 0.16's form, which later releases read too.
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_CONTENT = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}


class _Packer:
    """Fills `.distcp` files one after another."""

    def __init__(self, most_bytes: int) -> None:
        self.files: dict[str, list[FileLayout]] = {}
        self._most_bytes, self._name, self._filled = most_bytes, "", 0

    def add(self, item: FileLayout) -> Item:
        if not self.files or self._filled + item.size > self._most_bytes:
            self._name, self._filled = f"__0_{len(self.files)}.distcp", 0
        self.files.setdefault(self._name, []).append(item)
        self._filled += item.size
        return Item(self._name, self._filled - item.size, item.size)


def _place(name: str, target: Target) -> tuple[str, Shape, Shape]:
    """The key that a tensor or module is stacked under, its index there, and the size of the stack."""
    axes = []
    # Megatron stacks layers unless its arguments list which have experts.
    if (layer := names.LAYER.fullmatch(name)) and not isinstance(target.args.get("moe_layer_freq"), list):
        name = f"decoder.layers.{layer[2]}"
        axes.append((int(layer[1]), target.args["num_layers"]))
    if expert := names.EXPERT.fullmatch(name):
        name = f"{expert[1]}.experts.{expert[3]}"
        axes.append((int(expert[2]), target.args["num_experts"]))
    return name, tuple(index for index, _ in axes), tuple(size for _, size in axes)


def _dotted(numbers: Shape) -> str:
    return ".".join(map(str, numbers))


def distributed_files(target: Target, most_bytes: int) -> dict[str, FileLayout]:
    packer, contents = _Packer(most_bytes), Contents({}, {})
    stored = {names.folded(name, target.tensors, target.layer_spec == "local"): name for name in target.tensors}
    for stored_name, name in stored.items():
        tensor = target.tensors[name]
        key, index, stack = _place(stored_name, target)
        sizes = (*[1] * len(index), *tensor.shape)
        entry = contents.tensors.setdefault(key, Chunked(tensor.dtype.name, (*stack, *tensor.shape), []))
        if entry.dtype != tensor.dtype.name:
            raise ModelError(f"{name} is {tensor.dtype}, but {entry.dtype} in other layers. Choose one with --dtype.")
        item = packer.add(zip_layout("archive", describe_tensor("0", tensor.dtype, sizes), {"0": (name, tensor)}))
        entry.chunks.append(Chunk((*index, *[0] * len(tensor.shape)), sizes, item))
    no_state = zip_layout("archive", [None], {})
    for module in stateful_modules(list(stored), target.layer_spec):
        key, index, stack = _place(module + names.EXTRA_STATE, target)
        contents.objects[f"{key}/shard_{_dotted(index or (0,))}_{_dotted(stack or (1,))}"] = packer.add(no_state)
    return {
        **{name: end_to_end(items) for name, items in packer.files.items()},
        COMMON: zip_layout("archive", target.common | {"content_metadata": _CONTENT}, {}),
        dist_metadata.NAME: FileLayout.of_bytes(dist_metadata.contents_to_bytes(contents)),
        BACKENDS: FileLayout.of_bytes(json.dumps(_BACKENDS).encode()),
    }
