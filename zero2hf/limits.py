"""Bounds on what a file may ask of its reader. docs/integrity.md sets them against real runs."""

PICKLE_BYTES = 256 * 2**20
PICKLE_OPERATIONS = 10_000_000
NESTING = 100
ENTRIES = 1_000_000  # tensors or zip members in one file
HEADER_BYTES = 100_000_000  # a zip directory, a safetensors header, a JSON file
RANKS = 65_536
AXES = 32
ELEMENTS = 2**40  # of one tensor
