"""Reads every layout as one rank that holds the whole model."""
