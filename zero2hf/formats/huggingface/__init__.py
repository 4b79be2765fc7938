"""Model and adapter folders as `from_pretrained` loads them."""
