"""Finding checkpoints and reading them as named lazy tensors. Nothing here knows of outputs."""
