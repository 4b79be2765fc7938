"""`zero2hf.LiveResharding`."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from zero2hf.errors import UsageError
from zero2hf.options import Options

if TYPE_CHECKING:
    import torch

    from zero2hf.pipeline.live import Session


class LiveResharding:
    """Moves the weights of a running job into an inference layout, on their device and over `torch.distributed`.

    Every process of the job makes one, once, and then calls `into`, `shard` or `weights` after each optimizer step.
    An error in one process is raised in all.

    `model` is a ZeRO-3 engine, a model that FSDP2 has sharded, or megatron-core's `GPTModel` or the list of its
    virtual stages. `config` is the Hugging Face config, which only Megatron needs: an object, a folder or a Hub id.
    `tp`, `pp`, `ep` and `num_layers_per_pp_rank` are vLLM's layout. `rank` is this process's place in it,
    `stage * tp + tp_rank`, and by default its global rank modulo `tp * pp`. `options` are `dtype`, `bucket_size`,
    `adapter`, `weights`, `prefix`, `vocab_size`, `family`, `accept_difference`, `extra`, `imports`,
    `allow_nonfinite` and `quiet`.
    """

    def __init__(
        self,
        model: Any,
        config: Any = None,
        *,
        tp: int | None = None,
        pp: int | None = None,
        ep: int | None = None,
        num_layers_per_pp_rank: Sequence[int] | None = None,
        rank: int | None = None,
        check_replicas: bool = True,
        **options: Any,
    ) -> None:
        from zero2hf.pipeline.live import Session

        layout = {"tp": tp, "pp": pp, "ep": ep, "num_layers_per_pp_rank": num_layers_per_pp_rank}
        read_request = partial(Options.parse, "live", options | layout)  # later, so that all processes hear of an error
        self._session: Session | None = Session(model, config, read_request, rank, check_replicas)
        self._unfinished: weakref.ref[Generator[Any, None, None]] | None = None

    @property
    def _open(self) -> Session:
        if self._session is None:
            raise UsageError("This LiveResharding is closed. Make another.")
        return self._session

    @property
    def bytes_received(self) -> int:
        """Of weights, from other processes, in all passes so far."""
        return self._open.bytes_received

    def _start(self, whole: bool, device: torch.device | str | None) -> Iterator[tuple[str, torch.Tensor]]:
        self._finish()
        tensors = self._open.deliver(whole, device)
        self._unfinished = weakref.ref(tensors)
        return tensors

    def _finish(self) -> None:
        if self._unfinished and (tensors := self._unfinished()):
            tensors.close()

    def into(self, named_parameters: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor]) -> None:
        """Write into an engine's own tensors: what `shard` gives or, without a layout, what `weights` gives.

        None of them is touched unless all checks have passed in every process.
        """
        self._finish()
        self._open.into(named_parameters)

    def shard(self, device: torch.device | str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """This process's tensors for vLLM, as `reshard --format vllm` writes them, one at a time.

        They are new tensors, by default on the parameters' device.
        """
        return self._start(False, device)

    def weights(self, device: torch.device | str | None = None) -> Iterator[tuple[str, torch.Tensor]]:
        """Every whole tensor under its Hugging Face name, one at a time, for an engine's `load_weights`."""
        return self._start(True, device)

    def close(self) -> None:
        """Give up the process groups."""
        if self._session:
            self._finish()
            self._session.close()
            self._session = None

    def __enter__(self) -> LiveResharding:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
