"""Writes a ZeRO checkpoint for another world size or stage."""
