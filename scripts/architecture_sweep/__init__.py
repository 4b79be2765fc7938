"""Compare zero2hf with `save_pretrained` on a tiny model of every type that transformers has.

Run `python -m scripts.architecture_sweep --help` from the repository root.
"""

import os

# Set before the libraries are imported: a few default configs ask the Hub for a backbone,
# and a process that has started OpenMP threads cannot fork safely.
os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
