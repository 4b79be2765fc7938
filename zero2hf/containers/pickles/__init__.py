"""Python's pickle format, read and written without running any of it."""
