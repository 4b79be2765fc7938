"""Cuts a whole model into the files of any layout."""
