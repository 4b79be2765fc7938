"""Write ZeRO files with DeepSpeed's keys, without training. DeepSpeed's own reader accepts them."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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

    @property
    def total(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def share(self) -> int:
        """The length of each rank's flat tensor, padding included."""
        if self.stage == 3:
            return sum(math.ceil(shape.numel() / self.ranks) for shape in self.shapes.values())
        return 2 * math.ceil(self.total / (2 * self.ranks))

    def create(self) -> None:
        self.tag.mkdir(parents=True)
        (self.tag.parent / "latest").write_text(self.tag.name)

    def fragment(self, tensor: Tensor, rank: int) -> Tensor:
        """The part of one parameter that a rank holds at stage 3."""
        return _piece(tensor.flatten(), math.ceil(tensor.numel() / self.ranks), rank)

    def partition(self, masters: Iterable[Tensor], rank: int) -> Tensor:
        if self.stage == 3:
            return torch.cat([self.fragment(master, rank) for master in masters])
        return _piece(torch.cat([master.flatten() for master in masters]), self.share, rank)

    def save_optimizer(self, rank: int, flat: Tensor) -> None:
        adam = {
            "state": {0: {"step": torch.tensor(float(STEP)), "exp_avg": flat * 0.1, "exp_avg_sq": flat**2}},
            "param_groups": [{"lr": 1e-4, "params": [0]}],
        }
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
                partition_count=[self.ranks],
                ds_version=RELEASE,
            )
        name = f"{'bf16_' if self.bf16 else ''}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": state, **self._common_keys()}, self.tag / name)

    def save_model(self, rank: int, module: Mapping[str, Tensor], **keys: Any) -> None:
        """Every rank has such a file at stage 3; below it, only rank 0."""
        state = {
            "module": OrderedDict(module),
            "buffer_names": [],
            "optimizer": None,
            "param_shapes": [OrderedDict(self.shapes)],
            "frozen_param_shapes": None,
            "shared_params": {},
            "frozen_param_fragments": None,
            "lr_scheduler": None,
            "skipped_steps": 0,
            "global_steps": STEP,
            "global_samples": STEP * self.ranks,
            "dp_world_size": self.ranks,
            "mp_world_size": 1,
        }
        prefix = f"zero_pp_rank_{rank}_" if self.stage == 3 else ""
        torch.save(state | keys | self._common_keys(), self.tag / f"{prefix}mp_rank_00_model_states.pt")

    def _common_keys(self) -> dict[str, Any]:
        config = {"zero_optimization": {"stage": self.stage}, "bf16": {"enabled": self.bf16}}
        return {"ds_config": config, "ds_version": RELEASE}


def _piece(flat: Tensor, length: int, index: int) -> Tensor:
    part = flat[index * length : (index + 1) * length]
    return torch.cat([part, part.new_zeros(length - len(part))])
