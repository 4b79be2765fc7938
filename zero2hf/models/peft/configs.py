"""An adapter's `adapter_config.json`: what it says, and where each is found."""

from __future__ import annotations

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zero2hf.containers.hf_weights import ADAPTER_ENTRIES, find_entry, read_weights
from zero2hf.core.location import Location
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import absolute, exists, is_dir, is_file, list_folder, read_json
from zero2hf.models.adapter_names import DEFAULT
from zero2hf.tensors import LazyTensor

CONFIG_NAME = "adapter_config.json"
REFERENCE = "ref"  # TRL's frozen copy of the adapter as it began, which is never part of the trained model
# Every other initialisation (PiSSA, OLoRA, LoftQ, CorDA and more) also rewrites the base weights.
_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_REPEATABLE = ("pissa", "olora")
# The prefixes of the methods that are exported by their names alone, since importing PEFT takes seconds.
LORA_FAMILY = {"LORA": "lora_", "ADALORA": "lora_", "TRAINABLE_TOKENS": "trainable_tokens_"}


@dataclass(frozen=True)
class AdapterConfig:
    document: dict[str, Any]
    origin: Path
    in_checkpoint: bool  # the trainer saved it, maybe with weights beside it

    @property
    def method(self) -> str:
        return str(self.document.get("peft_type"))

    @property
    def is_prompt_learning(self) -> bool:
        return "num_virtual_tokens" in self.document

    @property
    def initialisation(self) -> Any:
        value = self.document.get("init_lora_weights")
        return value.lower() if isinstance(value, str) else value

    @property
    def changes_base(self) -> bool:
        return self.initialisation not in _LEAVE_THE_BASE

    @property
    def repeats_change_on_load(self) -> bool:
        return self.initialisation in _REPEATABLE

    def is_computed_on_load(self, key: str) -> bool:
        """MiCA's frozen factor comes from the base's weights, and the Trainer leaves it out at stage 3."""
        return self.initialisation == "mica" and key.endswith((".lora_B.weight", ".lora_embedding_B"))

    def weights_beside(self) -> dict[str, LazyTensor]:
        """The content of the adapter's file in the same folder, if there is one."""
        entry = find_entry(self.origin.parent, ADAPTER_ENTRIES)
        return read_weights(entry) if entry else {}

    def for_peft(self, **changes: Any) -> Any:
        """PEFT's own config object."""
        import peft

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return peft.PeftConfig.from_peft_type(**(self.document | changes))
        except (KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"PEFT {peft.__version__} cannot read {self.origin}: {error!r:.200}. Check it, or upgrade PEFT."
            ) from error

    def misfit(self, problem: str) -> ModelError:
        return ModelError(
            f"{self.origin} does not fit the checkpoint's adapter: {problem}. "
            "Pass --adapter-config with the config that training used."
        )


def _in_folder(folder: Path, in_checkpoint: bool, skip: Collection[str] = ()) -> dict[str, AdapterConfig]:
    """PEFT keeps `default` at the top and each other adapter in a subfolder of its name."""
    names = [name for name in list_folder(folder) if name not in skip] if is_dir(folder) else []
    paths = {name: folder / name / CONFIG_NAME for name in names} | {DEFAULT: folder / CONFIG_NAME}
    return {
        name: AdapterConfig(read_json(path), path, in_checkpoint)
        for name, path in paths.items()
        if is_file(path) and not _is_step_or_export(path.parent, folder)
    }


def _is_step_or_export(subfolder: Path, folder: Path) -> bool:
    signs = ("zero2hf.json", "latest", "trainer_state.json", "training_args.bin")
    return subfolder != folder and any(exists(subfolder / sign) for sign in signs)


def find_adapter_configs(location: Location, given: str | None) -> dict[str, AdapterConfig]:
    if given is not None:
        path = absolute(given)
        found = _in_folder(path if is_dir(path) else path.parent, in_checkpoint=False)
        if not is_dir(path):
            found[DEFAULT] = AdapterConfig(read_json(path), path, in_checkpoint=False)
        if not found:
            raise ModelError(f"{path} has no {CONFIG_NAME}. Give --adapter-config that file or its folder.")
        return found
    for folder in location.folders(location.trainer.adapter):
        if found := _in_folder(folder, in_checkpoint=True, skip=[f"{location.tag.name}_hf"]):
            return found
    return {}
