"""Queues a command as a small SLURM job that follows another."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from collections.abc import Sequence

from zero2hf.errors import Error, UsageError
from zero2hf.hooks.environment import without_rank
from zero2hf.notes import log

_DEFAULTS = ("--job-name=zero2hf", "--output=zero2hf-%j.out", "--nodes=1", "--ntasks=1", "--cpus-per-task=4")
_MEMORY = "--mem=8G"
# What describes the job that we may be in, or asks for its GPUs. The new job would inherit it.
_OF_TRAINING = re.compile(
    r"SLURM_(?!CONF|JWT|CLUSTERS).*|SRUN_.*|SBATCH_(.*GPU.*|GRES.*|TRES.*|ARRAY_INX|EXCLUSIVE)|.*_VISIBLE_DEVICES"
)


def job_script(command: Sequence[str], after: str | None, sbatch_options: Sequence[str]) -> str:
    if after is not None and not re.fullmatch(r"\d+(_\d+)?", after, re.ASCII):
        raise UsageError(f"--after cannot be '{after}'. Give a job's number, as `sbatch --parsable` prints it.")
    if odd := next((word for word in sbatch_options if not word.isprintable()), None):
        raise UsageError(f"The sbatch option '{odd}' has a control character. Take it out.")
    if sbatch_options and not sbatch_options[0].startswith("-"):
        raise UsageError(f"'{sbatch_options[0]}' is no option of sbatch. Give one RUN_DIR, before sbatch's options.")
    directives = list(_DEFAULTS)
    if not any(re.match(r"--mem(=|$|-per)", word) for word in sbatch_options):  # sbatch takes only one kind
        directives.append(_MEMORY)
    if after:
        directives.append(f"--dependency=afterany:{after}")  # afterok would wait for ever behind a failure
    if sbatch_options:
        directives.append(shlex.join(sbatch_options))
    lines = ["#!/bin/sh", *(f"#SBATCH {directive}" for directive in directives)]
    return "\n".join([*lines, f"cd {shlex.quote(os.getcwd())} || exit", f"exec {shlex.join(command)}", ""])


def submit(script: str, sbatch_options: Sequence[str]) -> str:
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
