"""A run's adapters as a whole: which there are, whether they are sound, and what their configs must say."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zero2hf.core.location import Location
from zero2hf.core.model import Adapter
from zero2hf.errors import ModelError
from zero2hf.models.hints import Hints
from zero2hf.models.peft.adapters import AdapterParts, adapter_tensors, gather_adapter
from zero2hf.models.peft.checks import check_against_peft, check_by_names
from zero2hf.models.peft.configs import DEFAULT, AdapterConfig, config_for, find_adapter_configs
from zero2hf.models.peft.merging import require_mergeable
from zero2hf.models.peft.names import METHOD_ATTRIBUTES, PEFT_PREFIX
from zero2hf.models.training_names import SplitWeights, TrainingNames
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import DType, LazyTensor
from zero2hf.text import count, some

if TYPE_CHECKING:
    from zero2hf.models.matching.match import Fit


_REFERENCE = "ref"  # TRL's frozen copy, which is never active in the trained model


class AdapterSet:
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

    def method_prefixes(self) -> list[str]:
        """How the tensors of methods that are not listed here begin, according to PEFT."""
        others = {config.method for config in self._configs.values()} - METHOD_ATTRIBUTES.keys()
        if not others:
            return []
        import peft.mapping

        return [prefix for method in others if (prefix := peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING.get(method))]

    def require_none_expected(self, names: TrainingNames) -> None:
        options, tag = self._options, self._location.tag
        if wrapped := next((name for name in names.weights if ".base_layer." in name), None):
            raise ModelError(
                f"{wrapped} is wrapped by PEFT, but no adapter is recognised. Pass --adapter-config, or --raw."
            )
        if options.merge_lora or options.adapter_only or options.adapter or options.adapter_config:
            raise ModelError(f"{tag} holds no adapter. Leave out the options that concern one.")
        if self._configs and any(f".{PEFT_PREFIX}" in f".{name}" for name in names.weights):
            origin = next(iter(self._configs.values())).origin
            raise ModelError(f"{tag} holds no tensor of the adapter in {origin} that is recognised. Use --raw.")

    def _stand_in(self, names: list[str]) -> str | None:
        """The config at the top serves a single adapter of any name, unless that has its own."""
        return DEFAULT if len(names) == 1 and names[0] not in self._configs else None

    def gather(self, parts: SplitWeights, rescue: bool) -> list[AdapterParts]:
        options, names = self._options, list(parts.adapters)
        if options.adapter and options.adapter not in names:
            raise ModelError(f"The model has no adapter '{options.adapter}'. Give --adapter one of: {some(names, 9)}.")
        if options.merge_lora and len(names) != 1 and not options.adapter:
            raise ModelError(
                f"The model has {count(len(names), 'adapter')} ({some(names, 9)}). Say which to merge with --adapter."
            )
        if names and (idle := sorted(self._configs.keys() - {self._stand_in(names), _REFERENCE, *names})):
            lost = (
                f"The frozen adapter {some(idle)} is not in the checkpoint; see {self._configs[idle[0]].origin.parent}"
            )
            if options.merge_lora and not options.adapter:
                raise ModelError(
                    f"{lost}. If it was active, merge it into the base first and pass that as --base. "
                    f"Then, or if it was not, confirm with --adapter {names[0]}."
                )
            self._notes.warn(f"{lost}. If it was active in training, this export is not the trained model without it.")
        chosen = [options.adapter] if options.adapter else names
        configs = {name: config_for(name, names, self._configs, self._location) for name in chosen}
        return [gather_adapter(name, config, parts, rescue) for name, config in configs.items()]

    def check(self, adapter: AdapterParts, fit: Fit | None) -> None:
        config = adapter.config
        if config.origin == self._location.tag and not config.document.get("target_modules"):
            config.document["target_modules"] = adapter.targets  # xtuner works them out as it starts
        check_by_names(adapter)
        checked = fit and fit.has_own_names(adapter.targets) and check_against_peft(adapter, fit.skeleton)
        if not checked and config.method not in METHOD_ATTRIBUTES:
            raise ModelError(
                f"{config.origin} uses the method {config.method}, whose keys only PEFT can confirm, on a model "
                "that transformers knows. Pass --config, or use --raw."
            )
        if self._options.merge_lora:
            require_mergeable(adapter)

    def export(self, adapter: AdapterParts, base: Mapping[str, LazyTensor], fit: Fit | None, dtype: DType) -> Adapter:
        document = adapter.config.document | {"inference_mode": True}
        if fit and not document.get("task_type") and not document.get("auto_mapping"):
            cls = fit.skeleton.model_class
            document["auto_mapping"] = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        return Adapter(adapter.name, adapter_tensors(adapter, base, dtype, self._options.adapter_dtype), document)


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
    if merging or any(held):
        raise ModelError(
            f"{config.origin} was initialised with {config.initialisation}, which changed the base weights, and "
            "the checkpoint lacks that changed base. Export the adapter alone, or give --base the changed base "
            "with an --adapter-config whose init_lora_weights is true."
        )
    require_repeatable(config)
    return False
