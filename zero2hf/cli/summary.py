"""The first line of what a command that writes prints."""

from __future__ import annotations


def headline(status: str, doing: str, what: object, seconds: float, amount: str, would: str = "write") -> str:
    """`status` is a result's: "converted", "already converted" or "dry run", and `doing` is then "converting"."""
    if status == "dry run":
        return f"Dry run: {doing} {what} would {would} {amount}"
    if status.startswith("already"):
        return f"{status.capitalize()}, so nothing was done: {what}"
    return f"{status.capitalize()} {what} in {seconds:.1f} s: {amount}"
