"""Shares one plan among the processes of `torchrun` or `srun`, over gloo. Importing a module here imports torch."""
