from . import hooks as hooks
from .api.inspect import inspect as inspect
from .api.live import LiveResharding as LiveResharding
from .api.load import iter_weights as iter_weights
from .api.load import load_model as load_model
from .api.load import open_checkpoint as open_checkpoint
from .api.verify import Verification as Verification
from .api.verify import verify as verify
from .api.write import convert as convert
from .api.write import reshard as reshard
from .api.write import strip as strip
from .core.results import Conversion as Conversion
from .core.results import Inspection as Inspection
from .core.results import Resharding as Resharding
from .core.results import Stripping as Stripping
from .core.results import TensorInfo as TensorInfo
from .errors import BusyError as BusyError
from .errors import CheckpointError as CheckpointError
from .errors import Error as Error
from .errors import ModelError as ModelError
from .errors import OutputError as OutputError
from .errors import UsageError as UsageError
from .pipeline.compare import Difference as Difference
from .sweeps.step import SweptStep as SweptStep
from .sweeps.sweep import Sweep as Sweep
from .sweeps.sweep import sweep as sweep

__version__: str
