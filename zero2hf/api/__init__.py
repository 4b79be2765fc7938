"""The functions that `zero2hf` exports."""
