"""Finds the steps of a training run, and puts them in order."""
