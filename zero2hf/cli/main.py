"""Dispatch, output and exit status."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from zero2hf import BusyError, Error, UsageError, __version__
from zero2hf.cli import convert, inspect, reshard, slurm, strip, sweep, verify
from zero2hf.notes import log
from zero2hf.text import printable

COMMANDS: dict[str, ModuleType] = {
    "convert": convert,
    "inspect": inspect,
    "verify": verify,
    "strip": strip,
    "sweep": sweep,
    "slurm": slurm,
    "reshard": reshard,
}
_ALLOCATIONS_BETWEEN_COLLECTIONS = 2_000_000  # more than importing torch and transformers makes
_EXIT_STATUS = {UsageError: 2, BusyError: os.EX_TEMPFAIL}


class _Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that partial files are cleared away as on Ctrl-C."""


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{'warning' if record.levelno >= logging.WARNING else 'note'}: {record.getMessage()}"


def _parser(name: str | None) -> argparse.ArgumentParser:
    """Without a command's name, that of `convert` with a list of the commands."""
    command = COMMANDS[name or "convert"]
    listing = "\n".join(f"  {other:9}{module.SUMMARY}" for other, module in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog=f"zero2hf {name}" if name else "zero2hf",
        description=command.SUMMARY if name else f"commands (each has its own --help):\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation would stop working when an option is added
    )
    parser.add_argument("--version", action="version", version=f"zero2hf {__version__}")
    command.add_arguments(parser)
    return parser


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
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    infinite = isinstance(value, float) and value in (float("inf"), float("-inf"))  # JSON has no word for it
    return str(value) if isinstance(value, Path) or infinite else value


def _failure(error: BaseException) -> tuple[str, int]:
    if isinstance(error, Error):
        return str(error), _EXIT_STATUS.get(type(error), 1)
    if isinstance(error, KeyboardInterrupt):
        number = signal.SIGTERM if isinstance(error, _Terminated) else signal.SIGINT
        return "Interrupted. Run the same command again to start over.", 128 + number
    return printable(
        f"Unexpected {error!r:.500}. This is a bug in zero2hf: please report it with the output of --debug."
    ), 1


def _print(lines: Iterator[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in lines:
            print(printable(line).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    name = words.pop(0) if words and words[0] in COMMANDS else None
    command = COMMANDS[name or "convert"]
    parse = getattr(command, "parse", argparse.ArgumentParser.parse_intermixed_args)
    options = vars(parse(_parser(name), words))
    as_json, debug, quiet = (options.pop(key) for key in ("json", "debug", "quiet"))
    try:
        with _session(quiet):
            result = command.run(options | {"progress": not quiet})
    except (Exception, KeyboardInterrupt) as error:
        if debug:
            raise
        message, status = _failure(error)
        print(f"error: {message}", file=sys.stderr)
        if as_json:
            _print(iter([json.dumps({"status": "failed", "error": message})]))
        return status
    if options.get("distributed") and os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) != "0":
        return 0  # every process has the result; one prints it
    ok = getattr(result, "ok", True)
    if as_json:
        _print(iter([json.dumps(_plain(result))]))
    elif not quiet or not ok or getattr(command, "ALWAYS_PRINTS", False):
        _print(command.describe(result))
    return 0 if ok else 1


def run_program() -> int:
    """`main` for a process of its own. Collecting garbage costs a third of the time that imports and exit take."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    try:
        return main()
    finally:
        gc.freeze()
