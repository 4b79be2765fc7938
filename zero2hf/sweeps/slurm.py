"""Queues a command as a small SLURM job that follows another."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from zero2hf.errors import Error, UsageError
from zero2hf.filesystems.files import absolute
from zero2hf.notes import log
from zero2hf.sweeps.options import SweepOptions
from zero2hf.text import flag_of

_DEFAULTS = ("--job-name=zero2hf", "--output=zero2hf-%j.out", "--nodes=1", "--ntasks=1", "--cpus-per-task=4")
_MEMORY = "--mem=8G"
_RAW_BYTE = re.compile("[\udc80-\udcff]")
_OF_A_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE|CROSS|NODE)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|MASTER_(ADDR|PORT)"
    r"|(TORCHELASTIC|ACCELERATE)_.*"
)
# What describes the job that we may be in, or asks for its GPUs. The new job would inherit it.
_OF_TRAINING = re.compile(
    r"SLURM_(?!CONF|JWT|CLUSTERS).*|SRUN_.*|SBATCH_(.*GPU.*|GRES.*|TRES.*|ARRAY_INX|EXCLUSIVE)|.*_VISIBLE_DEVICES"
)


def without_rank() -> dict[str, str]:
    """The environment for work that training starts: libraries that find a rank try to join its process group."""
    return {name: value for name, value in os.environ.items() if not _OF_A_RANK.fullmatch(name)}


def _split_dependencies(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The values of sbatch's --dependency, however it is spelled, and the other words."""
    dependencies, others, rest = [], [], iter(words)
    for word in rest:
        if match := re.fullmatch(r"-d(.*)|--dep[a-z]*(?:=(.*))?", word):
            dependencies.append(match[1] or match[2] or next(rest, ""))
        else:
            others.append(word)
    return list(filter(None, dependencies)), others


def _has_one_cluster() -> bool:
    """Without a database for accounting, SLURM knows no other cluster, and refuses even its own by name."""
    with suppress(OSError, subprocess.SubprocessError):
        config = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True, timeout=30).stdout
        return "AccountingStorageType" in config and "slurmdbd" not in config
    return False


def with_dependency(words: Sequence[str], after: str | None) -> list[str]:
    """sbatch's options for a job that waits for the job `after`, and for whatever the user has it wait for."""
    if odd := next((word for word in words if not word.isprintable()), None):
        raise UsageError(f"The sbatch option '{odd}' has a control character. Take it out.")
    if words and not words[0].startswith("-"):
        raise UsageError(f"'{words[0]}' is no option of sbatch. Give one RUN_DIR, before sbatch's options.")
    if after is None:
        return list(words)
    if not (job := re.fullmatch(r"(\d+(?:_\d+)?)(?:;([\w.-]+))?", after.strip(), re.ASCII)):
        raise UsageError(f"--after cannot be '{after}'. Give a job's number, as `sbatch --parsable` prints it.")
    dependencies, others = _split_dependencies(words)
    if any("?" in each for each in dependencies):
        raise UsageError("SLURM cannot combine a --dependency that has '?' with waiting for training. Use ',' in it.")
    number, cluster = job.groups()
    names_cluster = any(re.match(r"-M|--clusters?(=|$)", word) for word in others)
    if cluster and not names_cluster and not _has_one_cluster():
        others.append(f"--clusters={cluster}")  # a job's number means nothing on another cluster
    dependencies.insert(0, f"afterany:{number}")  # afterok would wait for ever behind a failure
    return [f"--dependency={','.join(dependencies)}", *others]


def _for_shell(*words: str) -> str:
    """Quoted words. A name's bytes that are not UTF-8 are spelled out, so that the script can be printed."""
    return _RAW_BYTE.sub(lambda byte: f"""'"$(printf '\\{os.fsencode(byte[0])[0]:o}')"'""", shlex.join(words))


def job_script(command: Sequence[str], sbatch_options: Sequence[str]) -> str:
    directives = list(_DEFAULTS)
    if not any(re.match(r"--mem(=|$|-per)", word) for word in sbatch_options):  # sbatch takes only one kind
        directives.append(_MEMORY)
    if sbatch_options:
        directives.append(shlex.join(sbatch_options))
    lines = ["#!/bin/sh", *(f"#SBATCH {directive}" for directive in directives)]
    return "\n".join([*lines, f"cd {_for_shell(os.getcwd())} || exit", f"exec {_for_shell(*command)}", ""])


def _sbatch(script: str, sbatch_options: Sequence[str]) -> str:
    """The new job's id. The options are given again because SBATCH_* variables outrank those in a script."""
    environment = {name: value for name, value in without_rank().items() if not _OF_TRAINING.fullmatch(name)}
    command = ["sbatch", "--parsable", *sbatch_options]
    try:
        done = subprocess.run(command, input=os.fsencode(script), env=environment, capture_output=True)
    except OSError as error:
        raise Error(f"sbatch cannot be run: {error.strerror}. Run this where SLURM is, or use --print.") from error
    complaint = " ".join(os.fsdecode(done.stderr).split())
    job = re.search(rb"^(\d+)(;.*)?$", done.stdout, re.MULTILINE)
    if done.returncode or not job:
        raise Error(f"sbatch queued no job: {complaint} Add or correct its options; --print shows the script.")
    if complaint:
        log.warning("%s", complaint)
    return job[1].decode()


@dataclass(frozen=True)
class Submission:
    """What `slurm submit` did."""

    job_id: str | None
    """`None` if the script was only printed."""
    after: str | None
    script: str


def _as_words(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        for each in value if isinstance(value, list) else [value]:
            if each is not None and each is not False:
                yield flag_of(name) if each is True else f"{flag_of(name)}={each}"


def submit_sweep(
    run_dir: str, after: str | None, sbatch_options: Sequence[str], only_prints: bool, **options: Any
) -> Submission:
    """Queue `zero2hf sweep` with `options`, which are checked now and not when training is over."""
    command = [sys.executable, "-m", "zero2hf", "sweep", str(absolute(run_dir)), *_as_words(options)]
    output, then, strip, last = map(options.pop, ("output", "then", "strip", "last"))
    best, keep, delete_checkpoints = map(options.pop, ("best", "keep", "delete_checkpoints"))
    SweepOptions.parse(output, then, strip, last, options, best, keep, delete_checkpoints)
    after = os.environ.get("SLURM_JOB_ID") if after is None else after
    words = with_dependency(sbatch_options, after)
    script = job_script(command, words)
    return Submission(None if only_prints else _sbatch(script, words), after, script)
