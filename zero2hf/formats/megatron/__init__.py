"""Megatron-core's checkpoints and ModelScope's GPT-3. docs/megatron.md describes them."""
