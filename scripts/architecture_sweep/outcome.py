"""What the sweep can find out about one model type."""

from dataclasses import dataclass
from enum import Enum


class Verdict(Enum):
    MATCH = "match"
    REFUSED = "refused"  # with a zero2hf.Error
    CRASHED = "crashed"
    WRONG = "WRONG"  # success was reported, but the tensors differ
    BUILT = "built"  # and not converted, under --build-only
    NOT_BUILT = "not built"


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    architecture: str = ""
    detail: str = ""


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]
