"""Converts the steps of a run while their trainer may be writing or deleting them."""
