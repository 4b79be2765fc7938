"""PyTorch FSDP: `torch.distributed.checkpoint`, rank files, sharded safetensors and full state dicts."""
