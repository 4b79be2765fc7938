"""What a save is to become: the world size, stage and config that it will resume with, or why it cannot."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from zero2hf.containers.pickles.records import as_mapping, scalar
from zero2hf.errors import CheckpointError, UsageError
from zero2hf.filesystems.files import absolute, is_file, read_json
from zero2hf.formats.deepspeed.read.config import Config
from zero2hf.formats.deepspeed.read.moments import files_below
from zero2hf.formats.deepspeed.read.optimizer import AS_SAVED, SavedOptimizer, inner_of
from zero2hf.formats.deepspeed.read.reader import DeepSpeedReader
from zero2hf.formats.deepspeed.read.states import version_of
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest
from zero2hf.tensors import DType

_NEWEST_RELEASE = (0, 20)  # whose partitioning the tests hold against the real library
_FIRST_WITH_FRAGMENTS = (0, 9, 1)
_ZERO = "zero_optimization"
_MICRO, _ACCUMULATION, _TOTAL = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
_LAYOUT_SECTIONS = (_ZERO, "data_types", "use_data_before_expert_parallelism")
_PRECISIONS = ("bf16", "bfloat16", "fp16")


class Batch(NamedTuple):
    """The run's global batch, and what keeps it at the new world size."""

    total: int | None = None
    micro: int | None = None
    accumulation: int | None = None


@dataclass(frozen=True)
class Request:
    stage: int
    ranks: int  # data-parallel
    config: Config  # that the new files hold, and that training will resume with
    precision: DType
    batch: Batch


class Configs(NamedTuple):
    saved: Config
    resumed: Config
    is_embedded: bool  # otherwise the files hold only a path, and `saved` may have been edited since


def require_known_layout(reader: DeepSpeedReader) -> None:
    save, tag, model = reader.save, reader.location.tag, reader.first
    if reader.universal:
        raise CheckpointError(f"{tag} is a universal checkpoint. DeepSpeed loads it at any world size as it is.")
    if not save.has_optimizers:
        if reader.first.has_optimizer_files:
            raise save.listing.missing("all *_optim_states.pt files, and with them the optimizer")
        raise CheckpointError(f"{tag} was saved without ZeRO's optimizer, so there are no partitions to reshard.")
    first = save.optimizers(0)[0]
    release = first.release or reader.first.release
    if not (0, 6) <= version_of(release)[:2] <= _NEWEST_RELEASE:
        raise CheckpointError(
            f"{first.file.path} is from DeepSpeed {release or 'of no recorded release'}, and zero2hf knows how 0.6 to "
            f"{'.'.join(map(str, _NEWEST_RELEASE))} partition. Upgrade zero2hf, or resume at the saved world size."
        )
    features = {
        "stage 0": not first.stage and not (model.groups and (model.setting(_ZERO, "stage") or not model.config)),
        "MiCS": reader.first.replicas != save.count_ranks(0),
        "NVMe offload": any(map(files_below, save.listing.folders)),
        "Ulysses before DeepSpeed 0.20": save.listing.ulysses,
    }
    if feature := next(filter(features.get, features), None):
        raise CheckpointError(f"{tag} was saved with {feature}, which reshard cannot write. {AS_SAVED}.")


def _read_config(path: Path) -> dict[str, Any]:
    if not is_file(path):
        raise UsageError(f"{path} is no file. Give --deepspeed-config the JSON file that training will resume with.")
    try:
        entries = read_json(path)
    except CheckpointError as error:
        raise UsageError(
            f"{path} is not plain JSON ({error.__cause__}). Give --deepspeed-config a file that is."
        ) from error
    if not isinstance(entries.get(_ZERO), dict):
        raise UsageError(f"{path} has no '{_ZERO}'. Give --deepspeed-config the one that training will resume with.")
    return entries


def find_configs(reader: DeepSpeedReader, given: str | None, notes: Notes) -> Configs:
    first = reader.save.optimizers(0)[0]
    release = version_of(first.release or reader.first.release)
    embedded = first.config or reader.first.config
    resumed = _read_config(absolute(given)) if given else embedded
    if not resumed:
        # DeepSpeed saves the config as it was given, and its own launcher gives a path.
        named = scalar(as_mapping(first.file.root).get("ds_config"))
        if not (isinstance(named, str) and is_file(Path(named))):
            held = f"only the path of DeepSpeed's config, {named:.200}" if isinstance(named, str) else "no config"
            raise CheckpointError(
                f"{first.file.path} holds {held}, and the config decides how ranks share the parameters. "
                "Pass --deepspeed-config with that file."
            )
        resumed = _read_config(absolute(named))
        notes.remark(f"Using {absolute(named)}, which the checkpoint names as DeepSpeed's config.")
    return Configs(Config(embedded or resumed, release), Config(resumed, release), bool(embedded))


def _batch(configs: Configs, saved: SavedOptimizer, ranks: int) -> Batch:
    """The largest micro-batch that keeps the global one and is no larger than before, so that it fits in memory."""
    config, before = configs.saved, len(saved.ranks)
    micro, accumulation, total = (config.number(key) for key in (_MICRO, _ACCUMULATION, _TOTAL))
    sharing = config.number("sequence_parallel_size") or 1  # ranks that work on the same samples
    if micro and accumulation and total and configs.is_embedded:
        sharing = before * micro * accumulation // total or 1
    total = total or (micro or 0) * (accumulation or 1) * before // sharing
    samples = scalar(saved.model.root.get("global_samples"))
    if not (configs.is_embedded and total) and isinstance(samples, int) and saved.model.step:
        total = samples // saved.model.step
    each, rest = divmod(total * sharing, ranks)
    if total < 1 or rest or ranks % sharing:
        return Batch(total or None)
    micro = micro or total * sharing // before // (accumulation or 1) or 1
    fitting = next(size for size in range(min(micro, each), 0, -1) if each % size == 0)
    return Batch(total, fitting, each // fitting)


def _config_to_save(configs: Configs, stage: int, batch: Batch) -> Config:
    """The saved config with what the next `reshard` must know: the new layout, and the batch."""
    saved, resumed = configs.saved.entries, configs.resumed.entries
    # Of a file, which may hold anything, only these are taken.
    kept = saved.keys() - _LAYOUT_SECTIONS if configs.is_embedded else _PRECISIONS
    entries = {key: value for key, value in saved.items() if key in kept}
    entries |= {key: resumed[key] for key in _LAYOUT_SECTIONS if key in resumed}
    entries[_ZERO] = configs.resumed.section(_ZERO) | {"stage": stage}
    if batch.micro:
        entries |= {_TOTAL: batch.total, _MICRO: batch.micro, _ACCUMULATION: batch.accumulation}
    elif batch.total:
        entries = {key: value for key, value in entries.items() if key != _ACCUMULATION} | {_TOTAL: batch.total}
    return replace(configs.resumed, entries=entries)


def _require_reachable(reader: DeepSpeedReader, saved: SavedOptimizer, stage: int, config: Config) -> None:
    """Refuse where the optimizer's state does not carry over to `stage` under `config`."""
    crosses, enters = (saved.stage == 3) != (stage == 3), saved.stage < stage == 3
    has_muon = any(group.get("use_muon") is True for group in saved.settings)
    has_empty_group = len({group.index for group in saved.groups}) < len(saved.settings)
    keeps_fp32 = bool(config.get("data_types", "keep_in_fp32_modules"))
    stay, turn_off = f"Resume it at stage {saved.stage}", "Give --deepspeed-config a config without it"
    obstacles = (
        (reader.first.is_pipeline and stage != 1, "DeepSpeed runs pipelines at stage 1 only", stay),
        (crosses and reader.has_experts, "experts are grouped differently at stage 3 and below it", stay),
        (crosses and config.release < _FIRST_WITH_FRAGMENTS, "its release has no frozen weights at stage 3", stay),
        (enters and isinstance(inner_of(saved.first), list), "elastic_checkpoint lost its groups' settings", stay),
        (stage < 3 and has_empty_group, "only stage 3 takes a group without trained parameters", stay),
        (has_muon and min(stage, saved.stage) < 3, "below stage 3, Muon's momentum is not cut by element", AS_SAVED),
        (enters and keeps_fp32, "keep_in_fp32_modules would split its groups anew", turn_off),
        (stage == 3 and config.offload_device == "nvme", "the config has NVMe offload", turn_off),
        (stage == 3 and (config.number(_ZERO, "mics_shard_size") or 0) > 0, "the config has MiCS", turn_off),
        (config.get(_ZERO, "zenflow") is not None, "the config has ZenFlow", AS_SAVED),
    )
    for _, cause, remedy in (each for each in obstacles if each[0]):
        raise CheckpointError(f"{reader.location.tag} cannot be resharded to stage {stage}: {cause}. {remedy}.")


def make_request(
    reader: DeepSpeedReader, saved: SavedOptimizer, configs: Configs, layout: LayoutRequest, precision: DType
) -> Request:
    tag = reader.location.tag
    configured = configs.resumed.number(_ZERO, "stage") if layout.deepspeed_config else None
    stage = layout.stage or (saved.stage if configured is None else configured)
    if stage not in (1, 2, 3):
        raise UsageError(f"{layout.deepspeed_config} is for stage {stage}. Give one for stage 1, 2 or 3.")
    _require_reachable(reader, saved, stage, configs.resumed)

    world_size = layout.world_size or len(saved.ranks) * reader.mp_size
    for expert_ranks in sorted({len(group.shares) for group in saved.groups}, reverse=True):
        if world_size % (size := expert_ranks * reader.mp_size):
            kind = "expert" if expert_ranks > 1 else "model"
            raise UsageError(f"{tag} keeps its {kind}-parallel size of {size}. Give a --world-size that it divides.")
    ranks = world_size // reader.mp_size
    batch = _batch(configs, saved, ranks)
    return Request(stage, ranks, _config_to_save(configs, stage, batch), precision, batch)
