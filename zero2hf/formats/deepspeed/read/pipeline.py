"""Pipeline modules: each stage has its own masters, and each layer has a file of 16-bit values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from zero2hf.containers.pickles.records import as_attributes, as_int, as_list, as_named
from zero2hf.containers.torch_records import is_tensor
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read.module import Module
from zero2hf.formats.deepspeed.read.rank_files import FileKind
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.read.stage0 import rounds_to
from zero2hf.formats.deepspeed.read.states import OptimizerState
from zero2hf.tensors import LazyTensor, Shape

_TIED = "tied_modules."


def read_layers(save: RankSet) -> Module:
    """All layers' tensors, named `INDEX.name` as the pipeline's parameters are."""
    module = Module()
    slots = save.listing.slots(FileKind.LAYER)
    if any(slot.mp_rank for slot in slots):
        raise CheckpointError(
            f"{save.listing.folders[0]} is a pipeline with tensor parallelism (Megatron-DeepSpeed), which is not "
            "supported: nothing records how its layers were cut. Use that project's own converter."
        )
    if not slots:
        raise save.listing.missing("the pipeline's layer_NN-model_states.pt files")
    for slot in slots:
        file = save.files[slot]
        with blaming(file.path):
            for name, value in as_named(file.root).items():
                if is_tensor(value) and not name.endswith("_extra_state"):
                    module.tensors[f"{slot.layer}.{name}"] = file.tensor(value)
    return module


def _uses_of(name: str, layers: Module) -> list[str]:
    """The layers' tensors that a tied parameter could be: the files do not say which layer a key is."""
    inner = name.split(".", 2)[-1]
    return [other for other in layers.tensors if other.partition(".")[2] == inner]


def groups_from_slices(optimizers: Sequence[OptimizerState], layers: Module) -> list[dict[str, Shape]]:
    """`param_shapes` for stage 0, which has only each rank's list of slices."""
    sizes: dict[int, dict[str, int]] = {}
    for state in optimizers:
        with blaming(state.file.path):
            for group, slices in enumerate(as_list(state.state["param_slice_mappings"])):
                known = sizes.setdefault(group, {})
                addresses = {name: as_attributes(address) for name, address in as_named(slices).items()}
                for name in sorted(addresses, key=lambda name: as_int(addresses[name]["start"])):
                    known[name] = known.get(name, 0) + as_int(addresses[name]["numel"])

    def shape(name: str, numel: int) -> Shape:
        names = _uses_of(name, layers) if name.startswith(_TIED) else [name]
        names = [n for n in names if n == name or not any(n in group for group in sizes.values())]
        shapes = {layers.tensors[n].shape for n in names if n in layers.tensors and layers.tensors[n].numel == numel}
        if len(shapes) != 1:
            raise CheckpointError(
                f"The layer files in {optimizers[0].file.path.parent} do not settle the shape of {name}. "
                "Restore any that is missing, or pass --weights module."
            )
        return shapes.pop()

    return [{name: shape(name, numel) for name, numel in group.items()} for group in sizes.values()]


def name_tied_layers(save: RankSet, layers: Module, masters: Mapping[str, LazyTensor], by_value: bool) -> None:
    """Rename the copies of tied parameters, which would otherwise pass for frozen layers."""
    for name, master in masters.items():
        uses = [name] if name in layers.tensors else []
        if name.startswith(_TIED):
            uses = [n for n in _uses_of(name, layers) if n not in masters and layers.tensors[n].shape == master.shape]
            if len(uses) > 1 and by_value:
                uses = [use for use in uses if rounds_to(master, layers.tensors[use])]
        if not uses:
            raise save.listing.missing(f"the layer file that holds {name}")
        copies = [layers.tensors.pop(use) for use in uses]
        layers.tensors[name] = copies[0]
