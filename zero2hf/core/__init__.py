"""The records and protocols that formats, libraries and commands have in common."""
