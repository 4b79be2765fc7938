"""Races between zero2hf and the tools it replaces. Run `python -m benchmarks --help`."""
