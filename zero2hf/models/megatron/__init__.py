"""Megatron's tensors and arguments as a transformers model, and back."""
