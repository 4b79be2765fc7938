"""The one boundary to the file system: nothing else lists, opens, writes or renames a file."""
