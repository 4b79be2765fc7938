"""Lays out the `torch_dist` format, with one chunk for each layer and expert."""

from __future__ import annotations

import json

from zero2hf.containers import dcp
from zero2hf.containers.dcp import Chunk, Item, Metadata, TensorMetadata, distcp_layout
from zero2hf.containers.layout import FileLayout
from zero2hf.containers.pickles.records import as_mapping
from zero2hf.errors import ModelError
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.checkpoint import BACKENDS, COMMON
from zero2hf.formats.megatron.write.passthrough import ZipBuilder
from zero2hf.formats.megatron.write.spec import WriteSpec
from zero2hf.tensors import Shape

# 0.16's form, which later releases read too.
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_CONTENT = {"singleton_local_shards": False, "chained_optim_avoid_prefix": True}
# What makes Megatron number its layers instead of stacking them.
_NUMBERING_CONTENT = ("singleton_local_shards", "non_homogeneous_layers")
_NUMBERING_PATTERNS = ("moe_layer_freq", "linear_attention_freq")
_NUMBERING_SWITCHES = ("hetereogenous_dist_checkpoint", "heterogeneous_layers_config_path")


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


def _stack_sizes(spec: WriteSpec) -> dict[str, int]:
    """For the language model and the vision tower, the number of layers if Megatron stacks them."""
    layers: dict[str, dict[str, set[str]]] = {}
    for layer in filter(None, map(names.ANY_LAYER.fullmatch, spec.tensors)):
        layers.setdefault(layer[1], {}).setdefault(layer[2], set()).add(layer[3])
    sizes = {block: len(each) for block, each in layers.items() if len(set(map(frozenset, each.values()))) == 1}
    saved_content = as_mapping(as_mapping(spec.source.common.value).get("content_metadata"))
    by_config = spec.source.numbered_layers and not any(map(saved_content.get, _NUMBERING_CONTENT))
    has_pattern = any(spec.args.get(name) not in (None, 1) for name in _NUMBERING_PATTERNS)
    if by_config or has_pattern or any(map(spec.args.get, _NUMBERING_SWITCHES)):
        sizes.pop("decoder.layers", None)
    return sizes


def _stacked_key(name: str, stack_sizes: dict[str, int], spec: WriteSpec) -> tuple[str, Shape, Shape]:
    """The key that a tensor or module is stacked under, its index there, and the size of the stack."""
    axes = []
    if (layer := names.ANY_LAYER.fullmatch(name)) and layer[1] in stack_sizes:
        name = f"{layer[1]}.{layer[3]}"
        axes.append((int(layer[2]), stack_sizes[layer[1]]))
    if expert := names.EXPERT.fullmatch(name):
        name = f"{expert[1]}.experts.{expert[3]}"
        axes.append((int(expert[2]), spec.args["num_experts"]))
    key = names.with_prefix(name, spec.source.multimodal)
    return key, tuple(index for index, _ in axes), tuple(size for _, size in axes)


def _dotted(numbers: Shape) -> str:
    return ".".join(map(str, numbers))


def torch_dist_files(spec: WriteSpec, most_bytes: int) -> dict[str, FileLayout]:
    packer, contents, stack_sizes = _Packer(most_bytes), Metadata({}, {}), _stack_sizes(spec)
    for name, tensor in spec.tensors.items():
        key, index, stack = _stacked_key(spec.stored_names[name], stack_sizes, spec)
        sizes, whole = (*[1] * len(index), *tensor.shape), (*stack, *tensor.shape)
        entry = contents.tensors.setdefault(key, TensorMetadata(tensor.dtype.name, whole, []))
        if entry.dtype != tensor.dtype.name:
            raise ModelError(f"{name} is {tensor.dtype}, but {entry.dtype} in other layers. Choose one with --dtype.")
        if entry.shape != whole:
            raise ModelError(f"{name} has another shape in other layers, so it cannot be stacked. Use --format torch.")
        file = ZipBuilder()
        item = packer.add(file.layout(file.tensor(name, tensor, sizes)))
        entry.chunks.append(Chunk((*index, *[0] * len(tensor.shape)), sizes, item))
    for name in spec.extra_states.keys:
        key, index, stack = _stacked_key(name, stack_sizes, spec)
        file = ZipBuilder()
        item = packer.add(file.layout([file.carry(name, spec.extra_states.of(name))]))
        contents.objects[f"{key}/shard_{_dotted(index or (0,))}_{_dotted(stack or (1,))}"] = item
    common = ZipBuilder()
    return {
        **{name: distcp_layout(items) for name, items in packer.files.items()},
        COMMON: common.layout(common.carry("args", spec.common) | {"content_metadata": _CONTENT}),
        dcp.NAME: FileLayout.of_bytes(dcp.dump_metadata(contents)),
        BACKENDS: FileLayout.of_bytes(json.dumps(_BACKENDS).encode()),
    }
