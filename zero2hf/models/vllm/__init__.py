"""A Hugging Face model as the ranks of vLLM hold it."""
