"""The hook for transformers' Trainer and its descendants."""

from __future__ import annotations

from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from zero2hf.errors import CheckpointError
from zero2hf.hooks.background import Callback, after_training
from zero2hf.runs.steps import is_finished, saved_at, steps_of_run
from zero2hf.sweeps.sweep import Sweep


def _final_models(run: Path) -> set[tuple[int, Path]]:
    """The time and tag of each save that `save_model()` has left in or just below `run`."""
    with suppress(CheckpointError):
        finals = [step for step in steps_of_run(run, depth=1) if step.trainer.is_final and step.format]
        return {(saved_at(step), step.tag) for step in finals if is_finished(step)}
    return set()


class ConvertCallback(Callback, TrainerCallback):  # type: ignore[misc]
    """Converts each checkpoint that a Trainer saves, or `only_last`, in the background. `train()` waits at its end.

    No callback hears of `save_model()`. What that leaves at stage 3 is converted as the process exits, or in
    `wait_for_conversions()`.
    """

    _run: Path | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            if self._run is None:
                after_training.append(self._convert_final_models)
                Finalize(None, self._convert_final_models, exitpriority=1)
            self._run = Path(args.output_dir).absolute()
            self._seen = _final_models(self._run)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self._background.submit(Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}").absolute())

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.result = self._background.finish()

    def _convert_final_models(self) -> Sweep:
        assert self._run
        found = _final_models(self._run)
        for _, tag in sorted(found - self._seen):
            self._background.submit(tag)
        self._seen |= found
        late, before = self._background.finish(), self.result or Sweep(True, ())
        self.result = Sweep(late.ok and before.ok, late.steps + before.steps)
        return late
