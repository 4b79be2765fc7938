"""Megatron checkpoints, judged by real megatron-core."""
