"""The training process's side of a hook: hands checkpoints to a worker, and never raises into training."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from zero2hf.core.location import Location
from zero2hf.errors import Error, UsageError
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.hooks.holding import Holder, Request
from zero2hf.notes import Notes
from zero2hf.runs.locate import locate
from zero2hf.runs.steps import model_step_at, tags_in
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.slurm import without_rank
from zero2hf.sweeps.step import Step, SweptStep
from zero2hf.sweeps.sweep import Sweep

_LOWEST_PRIORITY = 19
# With the trainer's sys.path, so that it finds the same zero2hf and the model's own modules.
_START = "import sys; sys.path[:] = sys.argv[1:]; from zero2hf.hooks.worker import main; main()"


class _Worker:
    """A background process, and what it has been asked."""

    def __init__(self, options: SweepOptions, written: set[Path]) -> None:
        self.requests: list[Request] = []
        self._answers = tempfile.TemporaryFile()  # noqa: SIM115 - a pipe would fill up until the end of training
        # In the trainer's session: Linux weighs priorities only within one.
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=self._answers,
            env=without_rank() | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            bufsize=0,
        )
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.process.pid, _LOWEST_PRIORITY)
        self._send((options, written))

    def _send(self, message: object) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # it shows as a request without an answer
            self.process.stdin.write(pickle.dumps(message))

    def submit(self, models: list[Location], stand_in: Path | None) -> None:
        self.requests.append(Request(len(self.requests), models, stand_in))
        self._send(self.requests[-1])

    def finish(self, only_last: bool) -> list[SweptStep]:
        self.process.communicate(pickle.dumps(None))
        answers: dict[tuple[int, Path], SweptStep] = {}
        with self._answers as file, suppress(EOFError, pickle.UnpicklingError):
            file.seek(0)
            while True:
                number, result = pickle.load(file)
                answers[number, result.checkpoint] = result
        error = f"The background process ended early, with status {self.process.returncode}. Run `zero2hf sweep`."
        served = self.requests[-1:] if only_last else self.requests
        return [
            answers.get((request.number, model.tag)) or SweptStep("failed", model.tag, error=error)
            for request in served
            for model in request.models
        ]


def _failed(checkpoint_dir: PathLike, error: Exception) -> SweptStep:
    path = Path("a URL")  # one that is refused may hold a secret
    with suppress(UsageError):
        path = absolute(checkpoint_dir)
    result = SweptStep("failed", path, error=str(error))
    Notes().warn(f"zero2hf: {result}")
    return result


def _summed_up(steps: Iterable[SweptStep]) -> Sweep:
    listed = tuple(steps)
    return Sweep(not any(step.error for step in listed), listed)


class Background:
    """Converts what it is given in a worker process, which it starts only then."""

    def __init__(self, options: SweepOptions) -> None:
        self._options = options
        self._worker: _Worker | None = None
        self._holder: Holder | None = None
        self._at_exit: Finalize[Sweep] | None = None
        self._results: list[SweptStep] = []
        self._written: set[Path] = set()

    def _hold(self, location: Location) -> Path | None:
        options = self._options
        if not options.output or options.conversion.general.dry_run or location.trainer.is_final:
            return None
        with suppress(Error):  # the step may well be converted in time
            step = Step(location.step_folder.parent, location)
            self._holder = self._holder or Holder(Ledger.of(step, options))
            return self._holder.hold(location, only_last=bool(options.last))
        return None

    def submit(self, checkpoint_dir: PathLike, tag: str | None = None) -> None:
        try:
            # Now, before `latest` moves on.
            location = model_step_at(absolute(checkpoint_dir)) or locate(
                checkpoint_dir, tag, Notes(silent=True), whole_step=True
            )
            if self._worker and self._worker.process.poll() is not None:
                self._collect()
            self._worker = self._worker or _Worker(self._options, self._written)
            models = tags_in(location.tag.parent) if location.siblings else [location]
            self._worker.submit(models, self._hold(location))
        except (Error, OSError) as error:
            self._results.append(_failed(checkpoint_dir, error))
        if self._at_exit is None:  # unlike atexit, it also runs in a rank that multiprocessing started
            self._at_exit = Finalize(None, self.finish, exitpriority=0)

    def _collect(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            self._results += worker.finish(only_last=bool(self._options.last))
        self._written.update(result.output_dir for result in self._results if result.output_dir)
        if self._holder:
            self._holder.close()
            self._holder = None

    def _as_final(self, result: SweptStep) -> SweptStep:
        """No later save will mend what looked unfinished, and a step that was wanted is missed."""
        if result.status == "deleted" and self._options.output:
            return replace(result, error="Conversion fell behind. Keep more steps, or save less often.")
        return replace(result, status="failed") if result.status == "saving" else result

    def finish(self) -> Sweep:
        """Wait, and repeat the failures: by now they may lie far up in the log."""
        if self._at_exit:
            self._at_exit.cancel()
        self._collect()
        latest: dict[Path, SweptStep] = {}
        for result in reversed(self._results):  # a checkpoint may be saved many times under one name
            latest.setdefault(result.checkpoint, result)
        self._at_exit, self._results = None, []
        steps = list(map(self._as_final, latest.values()))
        for step in steps:
            if step.error:
                Notes().warn(f"zero2hf: {step}")
        return _summed_up(steps)


class Callback:
    """What the callbacks of all trainers share."""

    def __init__(
        self,
        output: PathLike | None = None,
        *,
        only_last: bool = False,
        then: str | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        """`output` and `then` are as for `zero2hf.sweep`, and `options` are those of `zero2hf.convert`."""
        self._background = Background(SweepOptions.parse(output, then, False, 1 if only_last else None, options))
        self.result: Sweep | None = None
        """How it went, once training has ended. Ranks other than the first get no steps."""


_backgrounds: dict[SweepOptions, Background] = {}
_refusals: list[SweptStep] = []
after_training: list[Callable[[], Sweep]] = []  # each converts what a trainer has saved since its last callback


def _is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def convert_in_background(
    checkpoint_dir: PathLike,
    output: PathLike | None = None,
    *,
    tag: str | None = None,
    only_last: bool = False,
    then: str | Sequence[str] | None = None,
    **options: Any,
) -> None:
    """Call it after each save, on all ranks or only the first. It returns at once; the process waits as it exits.

    `output` and `then` are as for `zero2hf.sweep`, and `options` are those of `zero2hf.convert`. It logs what goes
    wrong, even a wrong option, and raises nothing: hours of training are at stake by the first call.
    """
    if not _is_first_rank():
        return
    try:
        settings = SweepOptions.parse(output, then, False, 1 if only_last else None, options)
    except UsageError as error:
        _refusals.append(_failed(checkpoint_dir, error))
        return
    _backgrounds.setdefault(settings, Background(settings)).submit(checkpoint_dir, tag)


def wait_for_conversions() -> Sweep:
    """Wait for what `convert_in_background` was given, and tell how it went. Ranks other than the first get no steps.

    It also converts the model of a `Trainer.save_model()` that a `ConvertCallback` has yet to see.
    """
    sweeps = [finish() for finish in after_training] + [background.finish() for background in _backgrounds.values()]
    steps = [*_refusals, *(step for sweep in sweeps for step in sweep.steps)]
    _refusals.clear()
    return _summed_up(steps)
