"""vLLM's `sharded_state` files, which are written and never read."""
