"""Checks that the files of a tag are from one save, by what their pickles say."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import exists, stat_of
from zero2hf.formats.deepspeed.read.states import ModelState, OptimizerState, plain, version_of
from zero2hf.text import some

MIXED = "They are not from the same save: restore the right file, or use another step."
# Keys of DeepSpeed's config that all ranks share. Others, such as paths, may differ.
_SHARED_SETTINGS = ("optimizer", "scheduler", "gradient_clipping", "gradient_accumulation_steps", "bf16", "fp16")
_FIRST_WITHOUT_DUMMY_STEP = (0, 14, 4)  # earlier releases may step the optimizer once to allocate its state
_CLOCK_TICK_NS = 10**7

SHARED_FACTS: dict[str, Callable[[OptimizerState], Hashable]] = {
    "the ZeRO stage": lambda state: state.stage or 0,
    "the number of ranks": lambda state: max(state.partition_counts),
    "the optimizer's step": lambda state: state.calls if state.updates is None else state.updates,
    "the loss scaler's step": lambda state: state.scaled_steps,
    "the loss scale": lambda state: state.loss_scale,
    "the DeepSpeed release": lambda state: state.release,
}


def require_agreement(what: str, values: Iterable[tuple[Path, Hashable]], show: bool = True) -> None:
    """Name the files that differ from the majority. `None` abstains."""
    known = [(path, value) for path, value in values if value is not None and value == value]  # NaN too
    if len(tally := Counter(value for _, value in known)) > 1:
        usual = tally.most_common(1)[0][0]
        witness = next(path for path, value in known if value == usual)
        odd = [(path, value) for path, value in known if value != usual]
        detail = f" ({odd[0][1]} against {usual})" if show else ""
        raise CheckpointError(f"{some(path for path, _ in odd)} and {witness.name} disagree on {what}{detail}. {MIXED}")


def require_same_run(model: ModelState, optimizers: Sequence[OptimizerState]) -> None:
    """Compare the settings of the ranks that share the parameters of `model`."""
    paths = [state.file.path for state in optimizers]
    require_agreement("the parameter groups", zip(paths, (s.partition_counts for s in optimizers), strict=True))
    require_agreement("the learning rate", zip(paths, (s.learning_rate for s in optimizers), strict=True))
    require_agreement("the optimizer's settings", zip(paths, (s.hyperparameters for s in optimizers), strict=True))
    configs = {id(state.config): state.config for state in optimizers}  # equal pickles are parsed once
    for key in _SHARED_SETTINGS:
        values = {number: repr(plain(config.get(key))) for number, config in configs.items()}
        said = ((state.file.path, values[id(state.config)]) for state in optimizers)
        require_agreement(f"'{key}' in DeepSpeed's config", said, show=False)
    if not model.may_be_inherited:
        require_agreement("the DeepSpeed release", ((s.file.path, s.release) for s in (model, optimizers[0])))


def require_same_step(models: Sequence[ModelState], optimizers: Sequence[OptimizerState]) -> None:
    """Compare stage 3's model files with its optimizer files. No 16-bit copy can vouch for its masters."""
    pairs = {
        (id(model.config), id(state.config)): (model, state) for model, state in zip(models, optimizers, strict=True)
    }
    for model, optimizer in pairs.values():
        comparable = model.config and optimizer.config and not model.may_be_inherited
        if comparable and plain(model.config) != plain(optimizer.config):
            raise _mixed_halves(model, optimizer, "they hold different DeepSpeed configs")
    model, optimizer = models[0], optimizers[0]
    if model.updates is None or not optimizer.updates:
        return
    release = version_of(optimizer.release)
    is_ahead = optimizer.updates > model.updates + (release < _FIRST_WITHOUT_DUMMY_STEP)
    # Fewer updates alone prove nothing: a run that was resumed without its moments counts from 0 again.
    is_behind = optimizer.updates < model.updates and (
        _learning_rates_differ(model, optimizer)
        or _only_models_were_rewritten(models, optimizers)
        or _belongs_to_earlier_tag(model, optimizer)
    )
    if is_ahead or is_behind:
        raise _mixed_halves(model, optimizer, f"they count {model.updates} and {optimizer.updates:.0f} updates")


def _mixed_halves(model: ModelState, optimizer: OptimizerState, evidence: str) -> CheckpointError:
    return CheckpointError(
        f"{model.file.path} and {optimizer.file.path.name} are not from the same save: {evidence}. Restore the "
        "overwritten files, or use another step. If you know that they belong together, pass --weights masters."
    )


def _learning_rates_differ(model: ModelState, optimizer: OptimizerState) -> bool:
    rates = model.learning_rates
    return bool(rates) and None not in (*rates, optimizer.learning_rate) and optimizer.learning_rate not in rates


def _only_models_were_rewritten(models: Sequence[ModelState], optimizers: Sequence[OptimizerState]) -> bool:
    """DeepSpeed writes the model files first. A copy may write them last, but then their folder is as new."""
    folder = stat_of(models[0].file.path.parent)
    if folder is None:
        return False
    newest_other = max(folder.st_mtime_ns, *(state.file.file.modified_ns for state in optimizers))
    return all(model.file.file.modified_ns > newest_other + _CLOCK_TICK_NS for model in models)


def _belongs_to_earlier_tag(model: ModelState, optimizer: OptimizerState) -> bool:
    """Whether the tag of the optimizer's own step is still there, and holds this very file."""
    step = (model.step or 0) - (model.updates or 0) + int(optimizer.updates or 0)
    path = optimizer.file.path
    renumbered = [re.sub(rf"(?<!\d){model.step}$", str(step), name) for name in path.parts[-3:-1]]
    above = path.parent.parent.parent
    for twin in {above.joinpath(*renumbered, path.name), path.parent.parent / renumbered[-1] / path.name}:
        if twin != path and exists(twin):
            with suppress(CheckpointError):
                return any(crcs := _crcs(optimizer.file)) and crcs == _crcs(read_torch_file(twin))
    return False


def _crcs(file: TorchFile) -> list[int | None]:
    return [storage.crc for storage in file.storages.values()]
