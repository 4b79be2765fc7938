"""The commands' arguments and help. The options that Python shares come from `zero2hf.options`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from zero2hf import __version__
from zero2hf.options import RECORDS, declared
from zero2hf.tensors import casts
from zero2hf.text import flag_of

_ADAPTER_OPTIONS = ("merge_lora", "adapter")


def _add(group: Any, *names: str, **settings: Any) -> None:
    """Every long option also answers to its spelling with underscores, which the help does not repeat."""
    action = group.add_argument(*names, **settings)
    if underscored := ["--" + name[2:].replace("-", "_") for name in names if "-" in name[2:]]:
        group.add_argument(*underscored, **settings | {"dest": action.dest, "help": argparse.SUPPRESS})


def _convert(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint_dir", metavar="CHECKPOINT_DIR", help="a step, a tag, a file in one, or a run")
    parser.add_argument(
        "output_dir",
        metavar="OUTPUT_DIR",
        nargs="?",
        help="default: hf/STEP_NAME/ beside the step; for m4, unwrapped_model/",
    )


def _inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint, an export or a run")
    _add(parser, "--tensors", action="store_true", help="list every tensor")


def _verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint, an export or a run")
    parser.add_argument("other", metavar="OTHER", nargs="?", help="what is to be kept when PATH is deleted")


def _strip(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint_dir", metavar="CHECKPOINT_DIR", help="a step, a tag, or a run for its newest step")
    parser.add_argument("output_dir", metavar="OUTPUT_DIR", nargs="?", help="where the stripped copy of the step goes")
    _add(
        parser, "--in-place", action="store_true", help="replace the step's own files; its optimizer cannot resume then"
    )


def _reshard(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a Hugging Face folder, or anything that convert reads")
    parser.add_argument("output_dir", metavar="DST", help="the folder to load from")


def _average(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help="anything that convert reads; with --last, a run")
    _add(parser, "--output", dest="output_dir", metavar="DIR", required=True, help="where the mean goes")
    _add(parser, "--last", type=int, metavar="N", help="the newest N finished steps of the run")


def _run_options(parser: argparse.ArgumentParser) -> Any:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the folder with the run's steps")
    group = parser.add_argument_group("sweep")
    _add(
        group,
        "--output",
        metavar="PATTERN",
        help="where each step goes, with {step} or {name} (default: hf/{name} in the run)",
    )
    _add(group, "--last", type=int, metavar="N", help="only the newest N finished steps (default: all)")
    _add(
        group,
        "--best",
        metavar="METRIC",
        help="only the step with the best METRIC; min: or max: before it says which way",
    )
    _add(group, "--keep", type=int, metavar="N", help="delete this sweep's exports but the newest N and the best")
    _add(group, "--delete-checkpoints", action="store_true", help="delete old steps, once their exports are verified")
    _add(group, "--strip", action="store_true", help="drop the moments from old steps, once their exports are verified")
    _add(
        group,
        "--then",
        metavar="COMMAND",
        help="run for each export, without a shell; may name {output}, {checkpoint}, {step} and {name}",
    )
    return group


def _sweep(parser: argparse.ArgumentParser) -> None:
    group = _run_options(parser)
    _add(group, "--watch", action="store_true", help="keep sweeping until interrupted")
    _add(group, "--interval", type=float, default=60.0, metavar="SECONDS", help="between looks (default: 60)")


def _slurm(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("submit",), help=argparse.SUPPRESS)
    group = parser.add_argument_group("job (any unknown option goes to sbatch; name the job's log with -o)")
    _add(group, "--after", metavar="JOBID", help="the job to wait for (default: the one that this runs in)")
    _add(group, "--print", action="store_true", help="show the job's script instead of submitting it")
    _run_options(parser)


@dataclass(frozen=True)
class Command:
    summary: str
    usage: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    examples: tuple[str, ...]


COMMANDS = {
    "convert": Command(
        "turn a checkpoint into a Hugging Face model and PEFT adapter (the default command)",
        "CHECKPOINT_DIR [OUTPUT_DIR] [options]",
        _convert,
        (
            "zero2hf run model                          # the run's newest step, or its final model",
            "zero2hf run/checkpoint-500                 # to run/hf/checkpoint-500",
            "zero2hf save_dir model --config org/base   # where the trainer saved no config.json",
            "zero2hf run model --merge-lora",
            "zero2hf run --best eval_loss --push-to-hub org/model",
        ),
    ),
    "inspect": Command(
        "say what a checkpoint, export or run holds and what to do next, from metadata alone",
        "PATH [options]",
        _inspect,
        ("zero2hf inspect run", "zero2hf inspect run/checkpoint-500 --tensors"),
    ),
    "verify": Command(
        "check every byte of a checkpoint, export or run, or that a checkpoint may be deleted",
        "PATH [OTHER] [options]",
        _verify,
        ("zero2hf verify run/checkpoint-500 model && rm -r run/checkpoint-500", "zero2hf verify run   # every step"),
    ),
    "strip": Command(
        "drop the optimizer's moments, which leaves about a third of the checkpoint",
        "CHECKPOINT_DIR (OUTPUT_DIR | --in-place) [options]",
        _strip,
        ("zero2hf strip run/checkpoint-500 --in-place", "zero2hf strip run/checkpoint-500 archive/checkpoint-500"),
    ),
    "sweep": Command(
        "convert every finished checkpoint of a run",
        "RUN_DIR [options]",
        _sweep,
        (
            "zero2hf sweep run",
            "zero2hf sweep run --watch --output 'models/{step}'",
            "zero2hf sweep run --last 1 --output final --force",
            "zero2hf sweep s3://runs/llama --best eval_loss --push-to-hub org/model",
        ),
    ),
    "average": Command(
        "write the mean of several checkpoints or models as one model",
        "(SOURCE... | RUN_DIR --last N) --output DIR [options]",
        _average,
        (
            "zero2hf average run --last 5 --output model",
            "zero2hf average run/checkpoint-500 org/base --output model --coefficients 0.7 0.3",
        ),
    ),
    "slurm": Command(
        "queue a SLURM job that sweeps a run when training has ended, however it ends",
        "submit RUN_DIR [--after JOBID] [--print] [options of sweep] [options of sbatch]",
        _slurm,
        (
            "zero2hf slurm submit run --last 1 --partition=cpu   # in the training script",
            'zero2hf slurm submit run --after "$(sbatch --parsable train.sh)"',
        ),
    ),
    "reshard": Command(
        "write a checkpoint or a model at any parallel layout, for DeepSpeed, Megatron, ModelScope or vLLM",
        "SRC DST [options]",
        _reshard,
        (
            "zero2hf reshard run/checkpoint-500 new/checkpoint-500 --world-size 24",
            "zero2hf reshard megatron-run out --tp 4 --pp 2",
            "zero2hf reshard model out --format vllm --tp 4",
        ),
    ),
}
LISTING = "commands (each has its own --help):\n" + "\n".join(f"  {n:9}{each.summary}" for n, each in COMMANDS.items())


def _add_shared_options(parser: argparse.ArgumentParser, command: str) -> None:
    groups: dict[str, Any] = {}

    def group(title: str) -> Any:
        return groups.get(title) or groups.setdefault(title, parser.add_argument_group(title))

    for record in RECORDS:
        for name, option in declared(record, command):
            if option.help:
                settings = dict(option.argparse)
                flags = sorted([flag_of(name), *settings.pop("aliases", ())], key=lambda flag: flag.startswith("--"))
                text = option.help + (f" (default: {option.shown})" if option.shown else "")
                title = "adapter" if name.startswith(_ADAPTER_OPTIONS) else record.TITLE
                _add(group(title), *flags, dest=name, help=text, **settings)
    if command in ("convert", "sweep", "average"):  # zero_to_fp32.py's name
        _add(
            parser,
            "--safe-serialization",
            dest="format",
            action="store_const",
            const="safetensors",
            help=argparse.SUPPRESS,
        )
    _add(group("general"), "--json", action="store_true", help="print one JSON object instead of text")
    _add(group("general"), "--debug", action="store_true", help="show a traceback on failure")


def parse(name: str | None, words: Sequence[str]) -> dict[str, Any]:
    """The arguments of the command `name`. Without one, those of `convert`, whose help then lists the commands."""
    command = COMMANDS[name or "convert"]
    parser = argparse.ArgumentParser(
        prog=f"zero2hf {name}" if name else "zero2hf",
        usage=f"%(prog)s {command.usage}",
        description=command.summary if name else LISTING,
        epilog="examples:\n" + "\n".join(f"  {example}" for example in command.examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # an abbreviation would stop working when an option is added
    )
    parser.add_argument("--version", action="version", version=f"zero2hf {__version__} ({casts.implementation()})")
    command.add_arguments(parser)
    _add_shared_options(parser, "sweep" if name == "slurm" else name or "convert")
    if name != "slurm":
        return vars(parser.parse_intermixed_args(words))
    known, others = parser.parse_known_args(words)
    if others and list(words).index(others[0]) < list(words).index(known.run_dir):
        parser.error(f"give sbatch's options, such as {others[0]}, after RUN_DIR")
    del known.action
    return vars(known) | {"sbatch_options": [word for word in others if word != "--"]}
