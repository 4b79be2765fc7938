"""Megatron-core checkpoints, read as the state dict of one rank that holds the whole model."""
