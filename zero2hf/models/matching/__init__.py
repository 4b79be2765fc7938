"""Matches a checkpoint's tensors with a model's, and fills the gaps from the base."""
