"""Writes the corpus of tiny checkpoints with real DeepSpeed on a CPU. See ../README.md."""
