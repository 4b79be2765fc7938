"""A run's adapters as a whole: which there are, whether they are sound, and what their configs must say."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from zero2hf.core.location import Location
from zero2hf.core.model import Adapter, Document
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import exists, is_plain_name
from zero2hf.models.adapter_names import DEFAULT, PEFT_PREFIX, parse_names
from zero2hf.models.hints import Hints
from zero2hf.models.peft.adapters import AdapterParts, adapter_tensors, gather_adapter, is_method_key, method_prefix
from zero2hf.models.peft.checks import check_against_peft, check_by_names
from zero2hf.models.peft.configs import CONFIG_NAME, LORA_FAMILY, REFERENCE, AdapterConfig, find_adapter_configs
from zero2hf.models.peft.merging import require_mergeable
from zero2hf.models.training_names import SplitWeights, TrainingNames
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import DType, LazyTensor
from zero2hf.text import count, some

if TYPE_CHECKING:
    from zero2hf.models.matching.match import Fit


class AdapterSet:
    """The adapters of one step, and their configs."""

    def __init__(self, location: Location, hints: Hints, options: ModelOptions, notes: Notes) -> None:
        self._location, self._options, self._notes = location, options, notes
        self._configs = find_adapter_configs(location, options.adapter_config)
        if not self._configs and hints.lora:
            document = hints.lora | {"base_model_name_or_path": hints.base}
            self._configs = {DEFAULT: AdapterConfig(document, location.tag, in_checkpoint=False)}

    @property
    def main_config(self) -> dict[str, Any]:
        config = self._configs.get(self._options.adapter or DEFAULT) or next(iter(self._configs.values()), None)
        return config.document if config else {}

    @property
    def needs_skeleton(self) -> bool:
        """Whether names alone cannot show that a config fits, so that a base at hand should be used to check it."""
        configs = self._configs.values()
        return any(config.method not in LORA_FAMILY and not config.is_prompt_learning for config in configs)

    def rewrite_configs(self, rewrite: Callable[[Document], Document]) -> None:
        """Make the configs describe another model, to which the keys of the trainer's own files do not apply."""
        self._configs = {
            name: replace(config, document=rewrite(config.document), in_checkpoint=False)
            for name, config in self._configs.items()
        }

    def method_prefixes(self) -> set[str]:
        """How the attributes of the configs' methods begin."""
        return {prefix for config in self._configs.values() if (prefix := method_prefix(config))}

    def require_none_expected(self, names: TrainingNames) -> None:
        """For a checkpoint in which no adapter's tensor is recognised."""
        options, tag = self._options, self._location.tag
        wrapped = next((name for name in names.weights if ".base_layer." in name), None)
        if self._configs and (wrapped or any(f".{PEFT_PREFIX}" in f".{name}" for name in names.weights)):
            config = next(iter(self._configs.values()))
            config.for_peft()  # a method that PEFT does not know has its own message
            raise config.misfit(f"it holds no tensor of the method {config.method}")
        if wrapped:
            raise ModelError(
                f"{wrapped} is wrapped by PEFT, but no adapter is recognised. Pass --adapter-config, or --raw."
            )
        if options.merge_lora or options.adapter_only or options.adapter or options.adapter_config:
            raise ModelError(f"{tag} holds no adapter. Leave out the options that concern one.")

    def _config_for(self, name: str, trained: Collection[str]) -> AdapterConfig:
        """The config at the top serves a single adapter of any name, unless that has its own."""
        location = self._location
        if not is_plain_name(name) or not name.isprintable():
            raise ModelError(f"The adapter name '{name}' in {location.tag} cannot be a folder's name. Use --raw.")
        if config := self._configs.get(name) or (self._configs.get(DEFAULT) if len(trained) == 1 else None):
            return config
        if given := self._options.adapter_config:
            raise ModelError(f"{given} has no config for the adapter '{name}'. Put it in {name}/{CONFIG_NAME} there.")
        places = ", ".join(map(str, location.folders(location.trainer.adapter)))
        raise ModelError(
            f"The checkpoint holds the adapter '{name}', but there is no {CONFIG_NAME} for it in {places}. "
            "Its scaling cannot be guessed: pass --adapter-config, or --raw for the bare state dict."
        )

    def _frozen(self, trained: Collection[str]) -> dict[str, AdapterConfig]:
        """The adapters that the trainer saved with the step, and DeepSpeed left out."""
        saved = self._configs
        if self._options.adapter_config:
            is_trainers = exists(self._location.step_folder / "trainer_state.json")
            saved = find_adapter_configs(self._location, None) if is_trainers else {}
        if not saved.keys() & {DEFAULT, *trained}:  # other folders of the run, which describe none of this model
            return {}
        stand_in = {DEFAULT} if len(trained) == 1 and not saved.keys() & trained else set()
        names = sorted(saved.keys() - {*trained, *stand_in})
        return {name: saved[name] if name == DEFAULT else self._configs.get(name, saved[name]) for name in names}

    def _copy(self, name: str, config: AdapterConfig, trained: Collection[str]) -> list[AdapterParts]:
        """A frozen adapter, from the file beside its config."""
        tensors = config.weights_beside()
        # Given a state dict without this adapter, PEFT saves the others' tensors in its place, under their names.
        parsed = parse_names(tensors, self.method_prefixes())
        others = {key for key, each in parsed.items() if each.adapter in trained}
        own = [key for key in tensors.keys() - others if is_method_key(key, config)]
        adapter = AdapterParts(name, config, tensors, is_copied=True)
        if own and not adapter.absent_factors and all(tensor.numel for tensor in tensors.values()):
            return [adapter]
        if (name == REFERENCE or self._using("XLORA")) and not self._options.adapter:
            return []
        raise ModelError(
            f"The adapter '{name}' was frozen, so it is not in the checkpoint, and its weights in "
            f"{config.origin.parent} are hollow or missing. Copy the {name} adapter that training loaded there; "
            f"or pass --adapter {min(trained)} to export the trained one without it."
        )

    def _using(self, *methods: str) -> str | None:
        """The first adapter with one of `methods`."""
        return next((name for name, config in self._configs.items() if config.method in methods), None)

    def _name_unnamed(self, parts: SplitWeights) -> None:
        """Only a config tells the name of an adaption prompt or an X-LoRA, whose tensors pass for `default`'s.

        X-LoRA loads its experts from the folders that its config names, so those without a config can be left out.
        """
        name = self._using("ADAPTION_PROMPT", "XLORA")
        if not name or DEFAULT not in parts.adapters:
            return
        config = self._configs[name]
        if config.document.get("use_trainable_adapters"):
            raise ModelError(f"{config.origin} trained X-LoRA's experts, which PEFT would not load. Use --raw.")
        own = parts.adapters.pop(DEFAULT)
        parts.adapters = {name: own} | {other: each for other, each in parts.adapters.items() if other in self._configs}

    def _require_clear_choice(self, trained: Collection[str], frozen: Mapping[str, AdapterConfig]) -> None:
        """Refuse a merge that may be another model than the one that was trained."""
        chosen, others = self._options.adapter, sorted(frozen.keys() - {REFERENCE})
        if chosen and chosen in frozen:
            raise ModelError(
                f"The adapter '{chosen}' was frozen, and is not in the checkpoint. "
                f"Merge {frozen[chosen].origin.parent} with PEFT's merge_and_unload."
            )
        if len(trained) != 1 and not chosen:
            raise ModelError(
                f"The model has {count(len(trained), 'adapter')} ({some(trained, 9)}). "
                "Say which to merge with --adapter."
            )
        if others and not chosen:
            raise ModelError(
                f"The frozen adapter {some(others)} is not in the checkpoint; see {frozen[others[0]].origin.parent}. "
                "If it was active, merge it into the base first and pass that as --base. "
                f"Then, or if it was not, confirm with --adapter {min(trained)}."
            )

    def gather(self, parts: SplitWeights, rescue: bool) -> list[AdapterParts]:
        """The adapters to export, those in the checkpoint first."""
        chosen = self._options.adapter
        self._name_unnamed(parts)
        trained = [name for name, weights in parts.adapters.items() if any(w.tensor for w in weights.values())]
        frozen = self._frozen(trained) if trained else {}
        names = [*trained, *frozen]
        if chosen and chosen not in names:
            raise ModelError(f"The model has no adapter '{chosen}'. Give --adapter one of: {some(names, 9)}.")
        if self._options.merge_lora:
            self._require_clear_choice(trained, frozen)
            frozen = {}
        if chosen:
            if left := [name for name in names if name not in (chosen, REFERENCE)]:
                self._notes.warn(f"--adapter {chosen} leaves out {some(left)}. Keep the checkpoint if you need more.")
            frozen = {name: config for name, config in frozen.items() if name == chosen}
        copies = [copy for name, config in frozen.items() for copy in self._copy(name, config, trained)]
        adapters = [
            gather_adapter(name, self._config_for(name, trained), parts, rescue, copies)
            for name in trained
            if chosen in (None, name)
        ]
        return adapters + copies

    def check(self, adapter: AdapterParts, fit: Fit | None) -> None:
        """Refuse an adapter whose config does not describe it, or that cannot be merged as was asked."""
        if adapter.is_copied:
            return
        config = adapter.config
        if config.origin == self._location.tag and not config.document.get("target_modules"):
            config.document["target_modules"] = adapter.targets  # xtuner works them out as it starts
        check_by_names(adapter)
        if fit and fit.has_own_names(adapter.targets):
            check_against_peft(adapter, fit.skeleton)
        if self._options.merge_lora:
            require_mergeable(adapter)
        if adapter.absent_factors:
            self._notes.warn(
                "MiCA's frozen lora_B is in no file, so PEFT computes it from the base as it loads the adapter. "
                "Load it on the kind of device that training set it up on."
            )

    def export(self, adapter: AdapterParts, base: Mapping[str, LazyTensor], fit: Fit | None, dtype: DType) -> Adapter:
        """The config keeps the order of its keys: in `alpha_pattern` and its like, the first match wins."""
        document = adapter.config.document | {"inference_mode": True}
        if fit and not document.get("task_type") and not document.get("auto_mapping"):
            cls = fit.skeleton.model_class
            document["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        return Adapter(adapter.name, adapter_tensors(adapter, base, dtype, self._options.adapter_dtype), document)


def beside_model(result: Adapter, adapter: AdapterParts, parts: SplitWeights) -> Adapter:
    """The adapter for an exported base, to which loading must not do again what PEFT did before training."""
    changes: dict[str, Any] = {}
    if holds_changed_base(adapter, parts, merging=False):
        changes["init_lora_weights"] = True
    if result.config.get("layer_replication"):
        changes["layer_replication"] = None
    return replace(result, config=result.config | changes, needs_exported_base=True) if changes else result


def require_repeatable(config: AdapterConfig) -> None:
    """For an adapter that will be loaded on the original base."""
    if config.changes_base and not config.repeats_change_on_load:
        raise ModelError(
            f"{config.origin} was initialised with {config.initialisation}, which changed the base weights in a way "
            "that loading cannot repeat, and the output would lack that base. Give --base the changed base, with "
            "an --adapter-config whose init_lora_weights is true; or use --raw."
        )


def holds_changed_base(adapter: AdapterParts, parts: SplitWeights, merging: bool) -> bool:
    """PiSSA and its kin move part of the base into the adapter before training starts."""
    config, tensors = adapter.config, parts.tensors
    if not config.changes_base:
        return False
    held = [f"{module}.weight" in tensors for module in adapter.targets]
    if all(held):
        return True
    require_repeatable(config)
    if merging or any(held):
        raise ModelError(
            f"{config.origin} was initialised with {config.initialisation}, which changed the base weights, and "
            "the checkpoint lacks that changed base. Export the adapter alone, or give --base the changed base "
            "with an --adapter-config whose init_lora_weights is true."
        )
    return False
