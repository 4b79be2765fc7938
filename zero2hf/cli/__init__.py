"""The command line: one file for each command, which parses, calls the public API and prints."""

from zero2hf.cli.main import main

__all__ = ["main"]
