"""Write ZeRO files with DeepSpeed's keys, without training. DeepSpeed's own reader accepts them."""

import json
import math
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import torch
from torch import Tensor

RELEASE = "0.20.3"
STEP = 10


@dataclass(frozen=True)
class ZeroFiles:
    """One tag folder with one parameter group."""

    tag: Path
    stage: int
    ranks: int
    shapes: Mapping[str, torch.Size]  # of the trainable parameters
    bf16: bool = True
    gpus: int = 0  # of each node: a pickle names the device of every tensor, so ranks differ by it

    @cached_property
    def total(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @cached_property
    def share(self) -> int:
        """The length of each rank's flat tensor, padding included."""
        if self.stage == 3:
            return sum(math.ceil(shape.numel() / self.ranks) for shape in self.shapes.values())
        return 2 * math.ceil(self.total / (2 * self.ranks))

    def create(self) -> None:
        self.tag.mkdir(parents=True)
        (self.tag.parent / "latest").write_text(self.tag.name)

    @staticmethod
    def in_trainer_step(
        step: Path, config: Any, stage: int, ranks: int, shapes: Mapping[str, torch.Size], gpus: int = 0
    ) -> "ZeroFiles":
        """Begin the Trainer's folder of a step: the model's or adapter's config, its state and an empty tag."""
        config.save_pretrained(str(step))
        (step / "trainer_state.json").write_text(json.dumps({"global_step": STEP}))
        files = ZeroFiles(step / f"global_step{STEP}", stage, ranks, shapes, gpus=gpus)
        files.create()
        return files

    def fragment(self, tensor: Tensor, rank: int) -> Tensor:
        """The part of one parameter that a rank holds at stage 3."""
        return _piece(tensor.flatten(), math.ceil(tensor.numel() / self.ranks), rank)

    def partition(self, masters: Iterable[Tensor], rank: int) -> Tensor:
        if self.stage == 3:
            return torch.cat([self.fragment(master, rank) for master in masters])
        return _piece(torch.cat([master.flatten() for master in masters]), self.share, rank)

    def save_optimizer(self, rank: int, flat: Tensor, moments: tuple[Tensor, ...] | None = None) -> None:
        """An empty `moments` gives a stripped file."""
        moments = (flat * 0.1, flat**2) if moments is None else moments
        settings = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01, "params": [0]}
        kept = {"step": torch.tensor(float(STEP)), **dict(zip(("exp_avg", "exp_avg_sq"), moments, strict=False))}
        adam = {"state": {0: kept}, "param_groups": [settings]} if moments else {}
        state: dict[str, Any] = {"zero_stage": self.stage, "dynamic_loss_scale": False, "overflow": False}
        if self.stage == 3:
            state.update(partition_count=self.ranks, optimizer_state_dict=adam, fp32_flat_groups=[flat])
        else:
            used = min(max(self.total - rank * self.share, 0), self.share)
            state.update(
                base_optimizer_state=adam,
                single_partition_of_fp32_groups=[flat[:used]],
                group_paddings=[self.share - used],
                param_alignment_paddings=[[0] * len(self.shapes)],
                param_slice_mappings=[self._slices(rank)],
                partition_count=[self.ranks],
                ds_version=RELEASE,
            )
        name = f"{'bf16_' if self.bf16 else ''}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        with self._on_device(rank, lambda storage: storage.nbytes() > 4):
            torch.save({"optimizer_state_dict": state, **self._common_keys()}, self.tag / name)

    def _slices(self, rank: int) -> Mapping[str, Namespace]:
        slices, start = OrderedDict(), -rank * self.share
        for name, shape in self.shapes.items():
            low, high = max(start, 0), min(start + shape.numel(), self.share)
            if low < high:
                slices[name] = Namespace(numel=high - low, start=low)
            start += shape.numel()
        return slices

    def model_path(self, rank: int) -> Path:
        """Every rank has such a file at stage 3; below it, only rank 0."""
        prefix = f"zero_pp_rank_{rank}_" if self.stage == 3 else ""
        return self.tag / f"{prefix}mp_rank_00_model_states.pt"

    def save_model(self, rank: int, module: Mapping[str, Tensor], into: BinaryIO | None = None, **keys: Any) -> None:
        """A file that is saved `into` a stream does not record its name."""
        state = {
            "module": _state_dict(module),
            "buffer_names": [],
            "optimizer": None,
            "param_shapes": [OrderedDict(self.shapes)],
            "frozen_param_shapes": OrderedDict() if self.stage > 1 else None,
            "shared_params": {},
            "frozen_param_fragments": OrderedDict() if self.stage > 1 else None,
            "lr_scheduler": None,
            "data_sampler": None,
            "random_ltd": None,
            "skipped_steps": 0,
            "global_steps": STEP,
            "global_samples": STEP * self.ranks,
            "dp_world_size": self.ranks,
            "mp_world_size": 1,
            "checkpoint_parallel_dimensions": {"pp_degree": 1, "tp_degree": 1},
        }
        with self._on_device(rank, lambda storage: self.stage < 3 or not storage.nbytes()):
            torch.save(state | self._common_keys() | keys, into or self.model_path(rank))

    def save_models(self, rounded: Tensor | None = None, **keys: Any) -> None:
        """Every model file. Below stage 3 the module is views of the flat `rounded`; at stage 3, placeholders."""
        if self.stage == 3:
            for rank in range(self.ranks):
                self.save_model(rank, placeholders(self.shapes), **keys)
            return
        views = rounded[: self.total].split([shape.numel() for shape in self.shapes.values()])
        module = {name: view.view(self.shapes[name]) for name, view in zip(self.shapes, views, strict=True)}
        self.save_model(0, module, **keys)

    def _on_device(self, rank: int, chosen: Callable[[Any], bool]) -> AbstractContextManager[object]:
        def tag(storage: Any) -> str:
            return f"cuda:{rank % self.gpus}" if self.gpus and chosen(storage) else "cpu"

        return mock.patch.object(torch.serialization, "location_tag", tag)

    def _common_keys(self) -> dict[str, Any]:
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 1.0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": self.stage, "overlap_comm": True, "reduce_bucket_size": 5 * 10**8},
            "bf16": {"enabled": self.bf16},
        }
        return {"ds_config": config, "ds_version": RELEASE}


def placeholders(names: Iterable[str]) -> dict[str, Tensor]:
    """What stage 3 leaves of the parameters in a state dict."""
    return {name: torch.empty(0, dtype=torch.bfloat16) for name in names}


def _state_dict(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """As a module makes it: with strings of its own, which a pickle cannot share, and each submodule's version."""
    state: Any = OrderedDict((name.encode().decode(), tensor) for name, tensor in tensors.items())
    paths = (name.split(".") for name in tensors)
    owners = dict.fromkeys(".".join(path[:depth]) for path in paths for depth in range(len(path)))
    state._metadata = OrderedDict((owner, {"version": 1}) for owner in owners)
    return state


def _piece(flat: Tensor, length: int, index: int) -> Tensor:
    part = flat[index * length : (index + 1) * length]
    return torch.cat([part, part.new_zeros(length - len(part))])
