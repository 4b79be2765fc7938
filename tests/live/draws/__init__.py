"""Seeded draws of a training run, each trained with DeepSpeed, converted, and compared with its live model.

usage: python -m tests.live.draws [--keep FOLDER] SEEDS...    such as 7, or 0-299

Only `architectures` and `drawing` may be imported by pytest: the other modules patch DeepSpeed and accelerate.
"""
