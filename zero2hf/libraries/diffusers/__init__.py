"""diffusers: one model of a pipeline, such as its transformer or UNet, and LoRA on it."""
