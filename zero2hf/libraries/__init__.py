"""The libraries that load an export, and so say what it must hold."""
