"""Dispatch, output and exit status."""

from __future__ import annotations

import dataclasses
import gc
import json
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

import zero2hf
from zero2hf.cli import reports
from zero2hf.cli.parser import COMMANDS, LISTING, parse
from zero2hf.errors import BusyError, Error, UsageError
from zero2hf.imports import declare_converter
from zero2hf.notes import log
from zero2hf.text import printable

_ALLOCATIONS_BETWEEN_COLLECTIONS = 2_000_000  # more than importing torch and transformers makes
_EXIT_STATUS = {UsageError: 2, BusyError: os.EX_TEMPFAIL}


class _Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that partial files are cleared away as on Ctrl-C."""


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{'warning' if record.levelno >= logging.WARNING else 'note'}: {record.getMessage()}"


@contextmanager
def _session(quiet: bool) -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise _Terminated

    handler, level, propagate = logging.StreamHandler(sys.stderr), log.level, log.propagate
    handler.setFormatter(_Format())
    log.addHandler(handler)
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    log.propagate = False
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, terminate) if in_main_thread else None
    try:
        with redirect_stdout(sys.stderr):  # whatever libraries print, stdout holds only the result
            yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value) if field.repr}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    is_nonfinite = isinstance(value, float) and not math.isfinite(value)  # JSON has no word for it
    return str(value) if isinstance(value, Path) or is_nonfinite else value


def _failure(error: BaseException) -> tuple[str, int]:
    if isinstance(error, Error):
        return str(error), _EXIT_STATUS.get(type(error), 1)
    if isinstance(error, KeyboardInterrupt):
        number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
        return "Interrupted. Run the same command again to start over.", 128 + number
    return printable(
        f"Unexpected {error!r:.500}. This is a bug in zero2hf: please report it with the output of --debug."
    ), 1


def _print(lines: Iterable[str], stream: TextIO | None = None, escape: Callable[[str], str] = printable) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    try:
        for line in lines:
            print(escape(line).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # noqa: TID251


def _call(name: str, arguments: dict[str, Any], on_step: Callable[[zero2hf.SweptStep], None]) -> Any:
    """Each command is the function of the same name."""
    if name == "slurm":
        from zero2hf.sweeps.slurm import submit_sweep

        del arguments["progress"]
        return submit_sweep(only_prints=any([arguments.pop("print"), arguments.pop("dry_run")]), **arguments)
    if name == "inspect":
        lists_tensors = arguments.pop("tensors")
        report = zero2hf.inspect(**arguments)
        return report if lists_tensors else dataclasses.replace(report, tensors=())
    return getattr(zero2hf, name)(**arguments, **({"on_step": on_step} if name == "sweep" else {}))


def _report(name: str, result: Any, quiet: bool) -> None:
    if name != "slurm":
        if not quiet or not getattr(result, "ok", True) or name == "inspect":
            _print(reports.DESCRIBERS[name](result))
    elif result.job_id is None:
        _print([result.script.removesuffix("\n")], escape=str)  # it is the user's own text, and is to be run
    else:
        _print(
            [f"Submitted job {result.job_id}" + (f", to run when job {result.after} has ended" if result.after else "")]
        )


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if not words:
        _print(
            ["usage: zero2hf [COMMAND] PATH ...", "", *LISTING.splitlines(), "", "For a start: zero2hf inspect RUN_DIR"]
        )
        return _EXIT_STATUS[UsageError]
    name = words.pop(0) if words[0] in COMMANDS else None
    options, stdout = parse(name, words), sys.stdout
    as_json, debug, quiet = (options.pop(key) for key in ("json", "debug", "quiet"))

    def print_step(step: zero2hf.SweptStep) -> None:
        if step.is_bad or not quiet:
            _print([str(step)], sys.stderr if as_json else stdout)

    try:
        with _session(quiet):
            result = _call(name or "convert", options | {"progress": not quiet}, print_step)
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            raise
        message, status = _failure(error)
        print(f"error: {message}", file=sys.stderr)
        if as_json:
            _print([json.dumps({"status": "failed", "error": message})])
        return status
    if options.get("distributed") and os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
        return 0  # every process has the result; one prints it
    if as_json:
        _print([json.dumps(_plain(result))])
    else:
        _report(name or "convert", result, quiet)
    if getattr(result, "try_later", False):
        return _EXIT_STATUS[BusyError]
    return 0 if getattr(result, "ok", True) else 1


def run_program() -> int:
    """`main` for a process of its own. Collecting garbage costs a third of the time that imports and exit take."""
    declare_converter()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        return main()
    finally:
        gc.freeze()
