"""One model's rank files at the new world size and stage."""

from __future__ import annotations

from zero2hf.core.checkpoint import Weights
from zero2hf.filesystems.files import matching
from zero2hf.formats.deepspeed.read.optimizer import SavedOptimizer, inner_of
from zero2hf.formats.deepspeed.read.rank_files import FileKind
from zero2hf.formats.deepspeed.source import DeepSpeedSource
from zero2hf.formats.deepspeed.step_files import checked_copy
from zero2hf.formats.deepspeed.write.model_files import ModelFiles, StateDict
from zero2hf.formats.deepspeed.write.optimizer_files import OptimizerFiles, cut_groups, require_foreseeable
from zero2hf.formats.deepspeed.write.rank_file import NewStorages, RankFileWriter
from zero2hf.formats.deepspeed.write.request import find_configs, make_request, require_known_layout
from zero2hf.options import LayoutRequest
from zero2hf.text import count, some

_REWRITTEN = (FileKind.MODEL, FileKind.RANK_MODEL, FileKind.OPTIMIZER)  # not those of experts and pipeline layers


class ReshardedSave:
    """`files` are the new tag's, by name."""

    def __init__(self, source: DeepSpeedSource, layout: LayoutRequest) -> None:
        self._source, self._layout, self._writer = source, layout, RankFileWriter()
        require_known_layout(reader := source.reader)
        # Tensor-parallel shards stay apart, so their replicas need not be equal.
        is_whole = reader.mp_size == 1 or reader.first.is_pipeline
        checkpoint = reader.read(by_value=is_whole, cross_check=source.options.weights is None)
        configs = find_configs(reader, layout.deepspeed_config, source.notes)
        saved = [SavedOptimizer(source.ranks, mp_rank, configs.saved) for mp_rank in range(reader.mp_size)]
        self.request = make_request(reader, saved[0], configs, layout, checkpoint.precision)
        self.expert_ranks = max(len(group.shares) for group in saved[0].groups)
        others = (file for slot, file in source.ranks.files.items() if slot.kind not in _REWRITTEN)
        self.files = {file.path.name: checked_copy(file) for file in others}
        for mp_rank, optimizer in enumerate(saved):
            weights = checkpoint.weights if is_whole else reader.read_mp_rank(mp_rank, {}, True, False)
            self._add_ranks(f"mp_rank_{mp_rank:02}", optimizer, weights)
        self._advise(saved[0])

    def _add_ranks(self, mp_name: str, saved: SavedOptimizer, weights: Weights) -> None:
        request, state_dict = self.request, StateDict.read(saved)
        dtypes = state_dict.dtypes(saved, request.precision)
        if not self._layout.deepspeed_config:
            require_foreseeable(saved, dtypes, request.precision)
        flats = list(cut_groups(saved, request, dtypes))

        optimizers = OptimizerFiles(saved, flats, request)
        prefix = "bf16_" if saved.first.file.path.name.startswith("bf16_") else ""
        for rank in range(request.ranks):
            name, new = f"{prefix}zero_pp_rank_{rank}_{mp_name}_optim_states.pt", NewStorages()
            self.files[name] = self._writer.layout(name, optimizers.root(rank, new), saved.first.file, new)

        models = ModelFiles(saved, state_dict, weights, flats, request)
        prefixes = [f"zero_pp_rank_{rank}_" for rank in range(request.ranks)] if request.stage == 3 else [""]
        for rank, prefix in enumerate(prefixes):
            name, new = f"{prefix}{mp_name}_model_states.pt", NewStorages()
            self.files[name] = self._writer.layout(name, models.root(rank, new), models.origin(rank).file, new)
        if len(prefixes) != len(saved.ranks) and (differing := models.own_state()):
            self._source.notes.warn(
                f"Each of {count(len(saved.ranks), 'rank')} has its own {some(differing)}. The output has "
                f"{count(len(prefixes), 'model file')}, which get them in turn, from rank 0 on."
            )

    def _advise(self, saved: SavedOptimizer) -> None:
        notes, tag, request = self._source.notes, self._source.location.tag, self.request
        if request.stage < 3 and request.stage != saved.stage and not self._layout.deepspeed_config:
            state = "on" if request.config.is_round_robin(request.stage) else "off"
            notes.remark(
                f"Written for the saved config, with round_robin_gradients {state}. DeepSpeed does not notice if "
                "that differs, so to resume with another config, reshard with --deepspeed-config."
            )
        if not (saved.settings or (isinstance(inner := inner_of(saved.first), list) and inner)):
            notes.warn(f"{tag} is stripped, and so is the output. Load it with load_optimizer_states=False.")
        if request.ranks != len(saved.ranks) and matching(tag.parent, ["scheduler*.bin"]):
            notes.warn(
                "scheduler.bin is copied as it is, and accelerate advances a scheduler by the number of processes at "
                "each step. Check that the learning rate goes on as you expect."
            )
