"""The hook for transformers' Trainer and its descendants."""

from __future__ import annotations

import os
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from zero2hf.hooks.callback import Callback


class ConvertCallback(Callback, TrainerCallback):  # type: ignore[misc]
    """Converts each checkpoint that a Trainer saves, or `only_last`, in the background. `train()` waits at its end."""

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self._background.submit(os.path.join(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.result = self._background.finish()
