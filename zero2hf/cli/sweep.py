"""`zero2hf sweep`."""

from __future__ import annotations

import argparse
from collections import Counter
from collections.abc import Iterator
from typing import Any, cast

import zero2hf
from zero2hf.cli import convert
from zero2hf.cli.arguments import flag, option
from zero2hf.hooks.results import in_words
from zero2hf.hooks.sweep_options import FOR_ONE_CHECKPOINT
from zero2hf.text import count

SUMMARY = "convert every finished checkpoint of a run"


class _ForEachStep:
    """Stands in for a parser, and passes on those of `convert`'s options that suit every step of a run."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def add_argument_group(self, title: str) -> _ForEachStep:
        return _ForEachStep(self._target.add_argument_group(title))

    def add_argument(self, *names: str, **settings: Any) -> argparse.Action:
        action = argparse.ArgumentParser().add_argument(*names, **settings)
        if action.option_strings and action.dest not in FOR_ONE_CHECKPOINT:
            self._target.add_argument(*names, **settings)
        return action


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the folder with the run's steps")
    option(parser, "--output", metavar="PATTERN", help="where each step goes, with {step} or {name} in it")
    option(parser, "--last", type=int, metavar="N", help="only the newest N finished steps")
    flag(parser, "--strip", "drop the optimizer's moments from old steps, once their exports are verified")
    option(
        parser,
        "--then",
        metavar="COMMAND",
        help="run for each export, without a shell; may name {output}, {checkpoint}, {step} and {name}",
    )
    convert.add_arguments(cast(argparse.ArgumentParser, _ForEachStep(parser)))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_options(parser)
    flag(parser, "--watch", "keep sweeping until interrupted")
    option(parser, "--interval", type=float, default=60.0, metavar="SECONDS", help="between looks (default: 60)")


def run(options: dict[str, Any]) -> zero2hf.Sweep:
    return zero2hf.sweep(**options)


def describe(result: zero2hf.Sweep) -> Iterator[str]:
    yield from map(in_words, result.steps)
    tally = Counter(step.status for step in result.steps)
    yield ", ".join([count(len(result.steps), "step"), *(f"{number} {status}" for status, number in tally.items())])
