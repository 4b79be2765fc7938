"""Translates between Megatron's names and arguments and a transformers model's, by a table for each family."""
