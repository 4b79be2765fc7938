"""The training process's side of a hook: hands checkpoints to a worker, and never raises into training."""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

from zero2hf.errors import Error
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.hooks.environment import without_rank
from zero2hf.hooks.results import Sweep, SweptStep, in_words, summed_up
from zero2hf.hooks.sweep_options import SweepOptions
from zero2hf.notes import Notes
from zero2hf.runs.locate import locate

_LOWEST_PRIORITY = 19
# With the trainer's sys.path, so that it finds the same zero2hf and the model's own modules.
_START = "import sys; sys.path[:] = sys.argv[2:]; from zero2hf.hooks.worker import main; main(sys.argv[1])"


class _Worker:
    def __init__(self, settings: str) -> None:
        self.requests: list[list[Path]] = []
        self._answers = tempfile.TemporaryFile()  # noqa: SIM115 - a pipe would fill up until the end of training
        # In the trainer's session: Linux weighs priorities only within one.
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, settings, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=self._answers,
            env=without_rank(),
            bufsize=0,
        )
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.process.pid, _LOWEST_PRIORITY)

    def send(self, trainer: str, tags: list[Path]) -> None:
        assert self.process.stdin
        self.requests.append(tags)
        with suppress(BrokenPipeError):  # it shows as a request without an answer
            self.process.stdin.write(json.dumps([trainer, tags], default=str).encode() + b"\n")

    def finish(self, only_last: bool) -> list[SweptStep]:
        self.process.communicate(b"\n")
        answers: dict[int, list[SweptStep]] = {}
        with self._answers as file, suppress(EOFError, pickle.UnpicklingError):
            file.seek(0)
            while True:
                answers.update([pickle.load(file)])
        error = f"The background process ended early, with status {self.process.returncode}. Run `zero2hf sweep`."
        return [
            result
            for number, tags in list(enumerate(self.requests))[-1 if only_last else 0 :]
            for result in answers.get(number) or [SweptStep("failed", tag, error=error) for tag in tags]
        ]


class Background:
    """Checks its options at once, and starts a process only when it is given a checkpoint."""

    def __init__(
        self, output: PathLike | None, only_last: bool, then: str | Sequence[str] | None, options: dict[str, Any]
    ) -> None:
        orders = SweepOptions.parse(output, not only_last, then, False, options)
        self.settings, self._only_last = json.dumps([vars(orders), only_last], default=str), only_last
        self._worker: _Worker | None = None
        self._at_exit: Finalize[Sweep] | None = None
        self._results: list[SweptStep] = []

    def submit(self, checkpoint_dir: PathLike, tag: str | None = None) -> None:
        try:
            location = locate(checkpoint_dir, tag, Notes(silent=True), whole_step=True)  # before `latest` moves on
            if self._worker and self._worker.process.poll() is not None:
                self._collect()
            self._worker = self._worker or _Worker(self.settings)
        except (Error, OSError) as error:
            self._results.append(refused(checkpoint_dir, error))
            return
        if self._at_exit is None:  # unlike atexit, it also runs in a rank that multiprocessing started
            self._at_exit = Finalize(None, self.finish, exitpriority=0)
        names = (location.tag.name, *location.siblings)
        self._worker.send(location.trainer.name, [location.tag.with_name(name) for name in names])

    def _collect(self) -> None:
        worker, self._worker = self._worker, None
        self._results += worker.finish(self._only_last) if worker else []

    def finish(self) -> Sweep:
        """Wait, and repeat the failures: by now they may lie far up in the log."""
        if self._at_exit:
            self._at_exit.cancel()
        self._collect()
        latest: dict[Path, SweptStep] = {}
        for result in reversed(self._results):  # a checkpoint may be saved many times under one name
            latest.setdefault(result.checkpoint, result)
        self._at_exit, self._results = None, []
        steps = [_as_final(result) for result in latest.values()]
        for step in steps:
            if step.status == "failed":
                Notes().warn(f"zero2hf: {in_words(step)}")
        return summed_up(steps)


def _as_final(result: SweptStep) -> SweptStep:
    """No later save will mend what looked unfinished."""
    return (
        SweptStep("failed", result.checkpoint, result.step, error=result.error) if result.status == "saving" else result
    )


def refused(checkpoint_dir: PathLike, error: Exception) -> SweptStep:
    result = SweptStep("failed", absolute(checkpoint_dir), error=str(error))
    Notes().warn(f"zero2hf: {in_words(result)}")
    return result
