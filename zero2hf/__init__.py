"""Turn DeepSpeed ZeRO and Megatron checkpoints into Hugging Face models and PEFT adapters.

The names here, in `zero2hf.compat` and in `zero2hf.hooks` are the public interface. Every other module may change.
"""

import lazy_loader

__version__ = "0.1.0"

# The names are those in __init__.pyi. Each is imported on first use, so that a command loads only what it runs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
