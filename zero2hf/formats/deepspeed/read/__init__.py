"""From DeepSpeed's rank files to whole tensors under their training names."""
