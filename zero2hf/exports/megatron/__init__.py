"""Lays a model out as a checkpoint that Megatron loads."""
