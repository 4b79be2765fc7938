"""`zero2hf.LiveResharding`."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from zero2hf.errors import UsageError
from zero2hf.formats import live_session_class, target_class
from zero2hf.options import Options

if TYPE_CHECKING:
    import torch


class LiveResharding:
    """Moves the weights of a running megatron-core job into an inference layout, over `torch.distributed`.

    Every process of the job makes one, once, and then calls `shard` or `weights` after each optimizer step.
    An error in one process is raised in all.

    `model` is the process's `GPTModel`, wrapped or not, or the list of its virtual stages. `config` is the Hugging
    Face config: an object, a folder or a Hub id. `tp`, `pp`, `ep` and `num_layers_per_pp_rank` are vLLM's layout;
    only `shard` needs one. `rank` is this process's place in it, `stage * tp + tp_rank`, and by default its global
    rank modulo `tp * pp`. `options` are `dtype`, `vocab_size`, `family`, `extra`, `imports`, `allow_nonfinite`
    and `quiet`.
    """

    def __init__(
        self,
        model: Any,
        config: Any,
        *,
        tp: int | None = None,
        pp: int | None = None,
        ep: int | None = None,
        num_layers_per_pp_rank: Sequence[int] | None = None,
        rank: int | None = None,
        check_replicas: bool = True,
        **options: Any,
    ) -> None:
        layout = {"tp": tp, "pp": pp, "ep": ep, "num_layers_per_pp_rank": num_layers_per_pp_rank}
        read_request = partial(Options.parse, "live", options | layout)  # later, so that all processes hear of an error
        self._session = live_session_class()(model, config, target_class("vllm"), read_request, rank, check_replicas)
        self._unfinished: weakref.ref[Generator[Any, None, None]] | None = None

    def _start(self, whole: bool, device: torch.device | str | None) -> Iterator[tuple[str, torch.Tensor]]:
        if self._session is None:
            raise UsageError("This LiveResharding is closed. Make another.")
        self._finish()
        tensors: Generator[Any, None, None] = self._session.deliver(whole, device)
        self._unfinished = weakref.ref(tensors)
        return tensors

    def _finish(self) -> None:
        if self._unfinished and (tensors := self._unfinished()):
            tensors.close()

    def shard(self, device: torch.device | str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """This process's tensors for vLLM, as `reshard --format vllm` writes them, one at a time.

        They are new tensors, by default on the parameters' device.
        """
        return self._start(False, device)

    def weights(self, device: torch.device | str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Every whole tensor under its Hugging Face name, one at a time, for an engine's `load_weights`."""
        return self._start(True, device)

    def close(self) -> None:
        """Give up the process group."""
        if self._session:
            self._finish()
            self._session.close()
            self._session = None

    def __enter__(self) -> LiveResharding:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
