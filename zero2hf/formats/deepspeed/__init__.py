"""DeepSpeed's checkpoints. docs/formats.md describes them."""
