"""Checks zero2hf against Megatron-LM's own trainer code, in both directions."""
