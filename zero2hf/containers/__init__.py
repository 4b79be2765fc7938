"""Byte formats, read and written. Nothing here knows of ranks or models."""
