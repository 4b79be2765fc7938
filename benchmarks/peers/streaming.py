"""zero2hf's streaming alone, for the cost of its checks. The product itself cannot turn them off.

usage: streaming.py checked|unchecked|imports CHECKPOINT OUTPUT
"""

import os
import sys

import torch  # noqa: F401

import zero2hf
from zero2hf.api import opening
from zero2hf.engine.checksums import RunningCrc
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck


def turn_checks_off() -> None:
    for owner, name in (
        (Reader, "_record"),
        (Reader, "check"),
        (FiniteCheck, "examine"),
        (RunningCrc, "add"),
        (RunningCrc, "value"),
        (opening, "check_copies"),
    ):
        getattr(owner, name)  # fails if the product has moved on
        setattr(owner, name, lambda *arguments: 0)


if __name__ == "__main__":
    mode, checkpoint, output = sys.argv[1:]
    if mode == "unchecked":
        turn_checks_off()
    if mode == "imports":
        os.mkdir(output)
    else:
        zero2hf.convert(checkpoint, output, raw=True)
