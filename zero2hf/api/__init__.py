"""The functions that `zero2hf` exports, one file each."""
