"""DeepSpeed's checkpoints. docs/formats.md describes what is read here."""
