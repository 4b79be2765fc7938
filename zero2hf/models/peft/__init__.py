"""PEFT's adapters: their configs, keys, checks and merging."""
