"""Reads the weights of a running job from its processes' memory."""
