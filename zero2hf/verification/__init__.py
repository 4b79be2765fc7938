"""Looks for every fault in a checkpoint or export, and for every difference between two."""
