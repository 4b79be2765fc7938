"""transformers, asked on the meta device."""
