"""Moves bytes: reading, checking, writing and publishing. Nothing here knows of formats."""
