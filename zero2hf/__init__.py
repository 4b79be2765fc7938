"""Turn DeepSpeed ZeRO checkpoints into Hugging Face models and PEFT adapters.

The names here, in `zero2hf.compat` and in `zero2hf.hooks` are the public interface. Every other module may change.
"""

from typing import TYPE_CHECKING

from zero2hf._version import __version__
from zero2hf.errors import BusyError, CheckpointError, Error, ModelError, OutputError, UsageError
from zero2hf.lazy_exports import lazy_exports

if TYPE_CHECKING:
    from zero2hf.api.convert import Conversion, convert
    from zero2hf.api.inspect import Inspection, TensorInfo, inspect
    from zero2hf.api.live import LiveResharding
    from zero2hf.api.load_model import load_model
    from zero2hf.api.reshard import Resharding, reshard
    from zero2hf.api.strip import Stripping, strip
    from zero2hf.api.verify import Difference, Verification, verify
    from zero2hf.api.weights import iter_weights, open_checkpoint
    from zero2hf.hooks.results import Sweep, SweptStep
    from zero2hf.hooks.sweeping import sweep
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "api.convert": ("Conversion", "convert"),
            "api.inspect": ("Inspection", "TensorInfo", "inspect"),
            "api.live": ("LiveResharding",),
            "api.load_model": ("load_model",),
            "api.reshard": ("Resharding", "reshard"),
            "api.strip": ("Stripping", "strip"),
            "api.verify": ("Difference", "Verification", "verify"),
            "api.weights": ("iter_weights", "open_checkpoint"),
            "hooks.sweeping": ("Sweep", "SweptStep", "sweep"),
            "hooks": (),
        },
    )

__all__ = [
    "BusyError",
    "CheckpointError",
    "Conversion",
    "Difference",
    "Error",
    "Inspection",
    "LiveResharding",
    "ModelError",
    "OutputError",
    "Resharding",
    "Stripping",
    "Sweep",
    "SweptStep",
    "TensorInfo",
    "UsageError",
    "Verification",
    "__version__",
    "convert",
    "inspect",
    "iter_weights",
    "load_model",
    "open_checkpoint",
    "reshard",
    "strip",
    "sweep",
    "verify",
]
