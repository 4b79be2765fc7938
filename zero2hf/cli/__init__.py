"""The command line, which parses, calls the public API and prints."""

from zero2hf.cli.main import main, run_program

__all__ = ["main", "run_program"]
