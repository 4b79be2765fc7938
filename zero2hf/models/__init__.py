"""From training names to a model and its adapters, as transformers and PEFT would save them."""
