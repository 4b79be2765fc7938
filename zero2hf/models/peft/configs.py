"""Finds each adapter's `adapter_config.json`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zero2hf.core.location import Location
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import absolute, exists, is_dir, is_file, is_plain_name, list_folder, read_json

CONFIG_NAME = "adapter_config.json"
DEFAULT = "default"
# Every other initialisation (PiSSA, OLoRA, LoftQ, CorDA and more) also rewrites the base weights.
_LEAVE_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_REPEATABLE = ("pissa", "olora")


@dataclass(frozen=True)
class AdapterConfig:
    document: dict[str, Any]
    origin: Path
    in_checkpoint: bool  # the trainer saved it, maybe with weights beside it

    @property
    def method(self) -> str:
        return str(self.document.get("peft_type"))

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


def config_for(
    name: str, names: Collection[str], configs: dict[str, AdapterConfig], location: Location
) -> AdapterConfig:
    if not is_plain_name(name) or not name.isprintable():
        raise ModelError(f"The adapter name '{name}' in {location.tag} cannot be a folder's name. Use --raw.")
    if config := configs.get(name) or (configs.get(DEFAULT) if len(names) == 1 else None):
        return config
    places = ", ".join(map(str, location.folders(location.trainer.adapter)))
    raise ModelError(
        f"The checkpoint holds the adapter '{name}', but there is no {CONFIG_NAME} for it in {places}. "
        "Its scaling cannot be guessed: pass --adapter-config, or --raw for the bare state dict."
    )
