"""The stages that every command is made of: load, compare, publish."""
