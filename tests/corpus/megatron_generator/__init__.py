"""Writes the Megatron corpus with real megatron-core, on a CPU over gloo. Each case takes three steps.

1. transformers builds and saves a random model: `expected/model`.
2. An unsharded Megatron model takes those weights and saves them. Megatron loads that at the case's layout and saves
   `checkpoint/`, so all slicing over TP, PP and EP is Megatron's own.
3. A fresh float32 Megatron model loads `checkpoint/`, and its logits must match those of `expected/model`.

A case is written only by the megatron-core release that it names. It needs Python 3.11, psutil and einops.
"""

import os
import warnings

# Before torch and megatron-core are imported.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
warnings.filterwarnings("ignore")
