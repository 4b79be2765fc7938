"""Per-rank files for vLLM, against those that vLLM wrote."""
