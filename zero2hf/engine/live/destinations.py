"""Matches an engine's tensors to the planned ones, and refuses any that a pass could not fill rightly."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch

from zero2hf.engine.live.holdings import unusable
from zero2hf.errors import ModelError, UsageError
from zero2hf.tensors import Constant, LazyTensor
from zero2hf.text import some

_LAYOUT = "Check that the engine has the model, the layout and the rank= that were planned for."


def named_tensors(given: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    usage = "into() takes pairs of a name and a tensor. Pass the engine's named_parameters() or state_dict()."
    try:
        pairs = list(given.items() if isinstance(given, Mapping) else given)
        tensors = dict(pairs)
    except (TypeError, ValueError) as error:
        raise UsageError(usage) from error
    if not all(isinstance(name, str) and isinstance(each, torch.Tensor) for name, each in tensors.items()):
        raise UsageError(usage)
    if twice := [name for name, each in pairs if each is not tensors[name]]:
        raise UsageError(f"into() was given several tensors as {some(twice)}. Call it once for each engine.")
    return tensors


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    extent = 1
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and stride < extent:
            return True
        extent += stride * (length - 1)
    return False


def _lies_in(part: torch.Tensor, whole: torch.Tensor) -> bool:
    return whole.data_ptr() <= part.data_ptr() <= whole.data_ptr() + whole.nbytes - part.nbytes


def _require_fit(name: str, tensor: torch.Tensor, planned: LazyTensor, device: torch.device) -> None:
    if tuple(tensor.shape) != planned.shape:
        advice = _LAYOUT if tensor.numel() else "It seems partitioned or freed: gather it first."
        raise ModelError(f"The engine's {name} has the shape {list(tensor.shape)}, not {list(planned.shape)}. {advice}")
    if tensor.dtype != planned.dtype.as_torch:
        raise ModelError(f"The engine's {name} is {tensor.dtype}, not {planned.dtype}. Plan with the engine's dtype=.")
    if fault := unusable(tensor, device):
        raise ModelError(f"The engine's {name} {fault}")
    if tensor.numel() and _overlaps_itself(tensor):
        raise ModelError(f"The engine's {name} has elements that share memory, as after expand(). Give it its own.")


class Destinations:
    """`targets` are numbered as in `planned`. Of each of `ties`, one name is enough."""

    def __init__(
        self,
        given: Mapping[str, torch.Tensor],
        planned: Mapping[str, LazyTensor],
        ties: Sequence[Sequence[str]],
        device: torch.device,
        sources: Iterable[torch.Tensor],
    ) -> None:
        tied = {name: tie for tie in ties for name in tie}
        self.targets: dict[int, torch.Tensor] = {}
        self._twins: list[tuple[torch.Tensor, torch.Tensor]] = []
        filled: dict[str, torch.Tensor] = {}
        for number, (name, tensor) in enumerate(planned.items()):
            names = [each for each in dict.fromkeys([name, *tied.get(name, ())]) if each in given]
            if not names and not (isinstance(tensor, Constant) and not tensor.shape):  # vLLM's scales are buffers
                raise ModelError(f"The engine has no {name}. {_LAYOUT}")
            names = [each for each in names if each == name or each not in planned]
            for each in names:
                _require_fit(each, given[each], tensor, device)
                filled[each] = given[each].detach()
            if names:
                self.targets[number] = filled[names[0]]
            self._twins += [(filled[names[0]], filled[each]) for each in names[1:]]

        others = (name for name, tensor in given.items() if name not in filled and tensor.numel())
        if stale := [name for name in others if not any(_lies_in(given[name], each) for each in filled.values())]:
            raise ModelError(
                f"The trained model has nothing for the engine's {some(stale)}. Leave out what is to stay."
            )
        trainers = {tensor.untyped_storage().data_ptr() for tensor in sources}
        first_names: dict[int, str] = {}
        for name, target in ((name, target) for name, target in filled.items() if target.numel()):
            if target.untyped_storage().data_ptr() in trainers:
                raise ModelError(f"The engine's {name} shares its memory with the trained model. Give it its own.")
            if (first := first_names.setdefault(target.data_ptr(), name)) not in tied.get(name, [name]):
                raise ModelError(f"The engine ties {first} and {name}, and the trained model does not. Untie them.")

    def fill_twins(self) -> None:
        """For an engine that keeps apart what the model ties."""
        with torch.inference_mode():
            for source, twin in self._twins:
                if twin.data_ptr() != source.data_ptr():
                    twin.copy_(source)
