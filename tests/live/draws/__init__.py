"""Seeded draws of a training run, each trained with DeepSpeed, converted, and compared with its live model.

usage: python -m tests.live.draws [--keep FOLDER] SEEDS...    such as 7, or 0-299

Like `tests.live.training`, these modules patch DeepSpeed and accelerate, so pytest never imports them.
"""

import importlib

importlib.import_module("tests.corpus.generator.cpu")  # before torch and transformers
