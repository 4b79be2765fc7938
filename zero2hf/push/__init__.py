"""From an export to a repository on the Hugging Face Hub."""
