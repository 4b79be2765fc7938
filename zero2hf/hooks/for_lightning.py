"""The hook for Lightning, under either of its names."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from zero2hf.errors import Error
from zero2hf.filesystems.files import absolute, exists, is_link, modified_ns
from zero2hf.hooks.background import Callback

_PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
# Each package takes only its own Callback, and installing the first brings the second along.
_BASES = [importlib.import_module(name).Callback for top, name in _PACKAGES.items() if importlib.util.find_spec(top)]
if not _BASES:
    raise ImportError("LightningConvertCallback needs Lightning. Install lightning or pytorch-lightning.")


def _kept_checkpoints(trainer: Any) -> dict[str, int]:
    """Those of its ModelCheckpoints, and when each was saved."""
    kept = {}
    for saver in trainer.checkpoint_callbacks:
        named = (getattr(saver, name, "") for name in ("best_model_path", "last_model_path"))
        for path in filter(None, (*getattr(saver, "best_k_models", ()), *named)):
            try:
                if exists(saved := absolute(path)) and not is_link(saved):
                    kept[path] = modified_ns(saved / "latest") or modified_ns(saved)
            except Error:  # nothing may raise into training, and submitting it reports why
                kept[path] = 0
    return kept


class LightningConvertCallback(Callback, *_BASES):  # type: ignore[misc]
    """Converts each checkpoint of a ModelCheckpoint, or `only_last`, in the background. `fit()` waits at its end."""

    _has_saved = False
    _submitted: frozenset[tuple[str, int]] = frozenset()

    def on_save_checkpoint(self, trainer: Any, *_: Any) -> None:
        """Lightning calls this before it saves, and nothing after. So the hooks that come next look for the result."""
        self._has_saved = trainer.is_global_zero

    def _submit_new(self, trainer: Any) -> None:
        if self._has_saved:
            kept = _kept_checkpoints(trainer)
            for path in sorted(kept, key=kept.__getitem__):
                if (path, kept[path]) not in self._submitted:
                    self._background.submit(path)
            self._has_saved, self._submitted = False, frozenset(kept.items())

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._submit_new(trainer)

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        self._submit_new(trainer)

    def on_fit_end(self, trainer: Any, *_: Any) -> None:
        self._submit_new(trainer)
        self.result = self._background.finish()
