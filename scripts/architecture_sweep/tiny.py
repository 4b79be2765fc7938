"""Build a tiny model with random weights for a model type."""

import copy
import importlib
import pkgutil
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel
from transformers.models.auto import modeling_auto

from . import defaults, shrink

SMALL = 10_000_000  # elements; the search for a smaller config stops here
LARGEST = 120_000_000

# Classes with a head come first: they have the ties and most of the renames.
AUTO_TABLES = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES",
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES",
    "MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES",
    "MODEL_FOR_CTC_MAPPING_NAMES",
    "MODEL_MAPPING_NAMES",
)


def build(model_type: str) -> PreTrainedModel:
    config_class = transformers.CONFIG_MAPPING[model_type]
    model_class = _model_class(model_type, config_class)
    default = defaults.default(config_class)
    try:
        config = _smallest_config(model_class, config_class, default)
    except (TypeError, ValueError, AttributeError):
        if (complete := defaults.completed(default)) == default:
            raise
        config = _smallest_config(model_class, config_class, complete)
    torch.manual_seed(0)
    model = model_class(config_class.from_dict(config)).float()
    with torch.no_grad():  # no constant tensors, so that a misplaced value always shows
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor.copy_(torch.rand(tensor.shape) - 0.5)
    return model


def _model_class(model_type: str, config_class: Any) -> Any:
    tables = (getattr(modeling_auto, table, {}) for table in AUTO_TABLES)
    entries = [table[model_type] for table in tables if model_type in table]
    listed = [getattr(transformers, entry if isinstance(entry, str) else entry[0]) for entry in entries]
    for found in listed:
        if getattr(found, "config_class", None) is config_class:
            return found
    # Parts of composite models are in no table.
    package = importlib.import_module(config_class.__module__.rpartition(".")[0])
    for module in pkgutil.iter_modules(package.__path__):
        if module.name.startswith("modeling_"):
            for name in importlib.import_module(f"{package.__name__}.{module.name}").__all__:
                found = getattr(package, name)
                if getattr(found, "config_class", None) is config_class and "PreTrained" not in name:
                    return found
    if listed:  # a type that borrows the classes of another
        return listed[0]
    raise LookupError("only a part of other models: no public class takes this config")


def _smallest_config(model_class: Any, config_class: Any, default: shrink.Config) -> shrink.Config:
    built: list[tuple[int, shrink.Config]] = []
    errors: list[Exception] = []

    def builds(edits: list[shrink.Edit]) -> bool:
        config = shrink.apply(default, edits)
        try:
            # The tool gets the config through its file, so the model has to survive that trip.
            config = defaults.parse(config_class.from_dict(config).to_json_string())
            with torch.device("meta"):
                model = model_class(config_class.from_dict(copy.deepcopy(config)))
        except ImportError:
            raise
        except Exception as error:
            errors.append(error)
            return False
        size = sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))
        built.append((size, config))
        return True

    def smallest() -> float:
        return min((size for size, _ in built), default=float("inf"))

    proposals = list(shrink.proposals(default))
    for edits in proposals:
        if builds(edits):
            break
    if smallest() > SMALL and (built or builds([])):
        kept: list[shrink.Edit] = []
        for edit in proposals[0]:
            if smallest() > SMALL and builds([*kept, edit]):
                kept.append(edit)
    if not built:
        raise errors[-1]
    size, config = min(built, key=lambda pair: pair[0])
    if size > LARGEST:
        raise ValueError(f"the smallest model found has {size / 1e6:.0f}M elements")
    return config
