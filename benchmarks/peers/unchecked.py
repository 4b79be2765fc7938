"""`zero2hf --raw` without its checks, to show what they cost. The product itself cannot turn them off.

usage: unchecked.py CHECKPOINT OUTPUT
"""

import sys

import zero2hf
from zero2hf.engine.checksums import RunningCrc
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.formats.deepspeed.read import reader


def turn_checks_off() -> None:
    for owner, name in (
        (Reader, "_record"),
        (Reader, "check"),
        (FiniteCheck, "examine"),
        (RunningCrc, "add"),
        (RunningCrc, "value"),
    ):
        getattr(owner, name)  # fails if the product has moved on
        setattr(owner, name, lambda *arguments: 0)
    assert reader.check_copies
    reader.check_copies = lambda *arguments: set()


if __name__ == "__main__":
    turn_checks_off()
    zero2hf.convert(sys.argv[1], sys.argv[2], raw=True)
