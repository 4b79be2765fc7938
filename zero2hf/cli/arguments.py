"""Options that several commands share."""

from __future__ import annotations

import argparse
from typing import Any, Protocol


class Group(Protocol):
    def add_argument(self, *names: str, **settings: Any) -> argparse.Action: ...


def option(group: Group, *names: str, **settings: Any) -> None:
    """Every long option also answers to its spelling with underscores, which the help does not repeat."""
    action = group.add_argument(*names, **settings)
    if underscored := ["--" + name[2:].replace("-", "_") for name in names if "-" in name[2:]]:
        group.add_argument(*underscored, **settings | {"dest": action.dest, "help": argparse.SUPPRESS})


def flag(group: Group, name: str, text: str) -> None:
    option(group, name, action="store_true", help=text)


def add_source_options(group: Group) -> None:
    option(group, "-t", "--tag", help="the tag to read, instead of the one in `latest`")
    option(
        group,
        "--also",
        action="append",
        metavar="DIR",
        help="another folder with ranks of the same checkpoint",
    )


def add_megatron_options(group: Group) -> None:
    option(group, "--family", metavar="NAME_OR_FILE", help="Megatron: the model's family, or a JSON table for it")
    option(group, "--vocab-size", type=int, metavar="N", help="Megatron: the number of tokens, without padding")


def add_model_options(group: Group) -> None:
    option(group, "--config", metavar="PATH_OR_ID", help="where config.json and the tokenizer are")
    option(group, "--base", "--hf-dir", metavar="PATH_OR_ID", help="the same, and the source of frozen weights")
    option(group, "--prefix", metavar="P", help="which sub-module is the model, when that cannot be told")
    add_megatron_options(group)
    flag(
        group,
        "--no-model-check",
        "keep the training names, for a class that transformers lacks or knows differently",
    )
    flag(group, "--trust-remote-code", "run the model's own code files, and copy them to the output")
    option(
        group,
        "--import",
        dest="imports",
        action="append",
        metavar="MODULE",
        help="a module that defines the model",
    )


def add_common_options(parser: argparse.ArgumentParser, writes: bool) -> None:
    group = parser.add_argument_group("general")
    if writes:
        flag(group, "--dry-run", "check and plan everything, but write nothing")
        flag(group, "--force", "go ahead where something would be lost")
    option(group, "--num-proc", type=int, metavar="N", help="the most threads that stream (default: 16)")
    flag(group, "--json", "print one JSON object instead of text")
    flag(group, "--quiet", "print only warnings and errors")
    flag(group, "--debug", "show a traceback on failure")
