"""What would be lost if a checkpoint were deleted and its export kept. People verify in order to do that."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zero2hf.containers import hf_weights
from zero2hf.core import side_files
from zero2hf.filesystems.files import children_of, is_dir, is_file, link_chain, matching, read_small, real_path
from zero2hf.formats.base import Source
from zero2hf.models.peft.configs import CONFIG_NAME, DEFAULT
from zero2hf.models.training_names import TrainingNames, clean_names
from zero2hf.options import ModelOptions
from zero2hf.text import some

_REFERENCE = "ref"  # TRL's frozen copy of the adapter as it began, which is never part of the trained model


def _files_of(source: Source[Any]) -> list[Path]:
    """All that loading `source` may open."""
    files = [file.path for file in source.checkpoint.files]
    folders = {source.location.step_folder, *(file.parent for file in files)}
    files += [path for folder in sorted(folders) for path in children_of(folder) if is_file(path)]
    for config in [path for path in files if path.name == CONFIG_NAME]:
        base = (side_files.parsed(read_small(config)) or {}).get("base_model_name_or_path")
        files += [Path(base)] if isinstance(base, str) and os.path.isabs(base) else []
    return files


def entanglements(doomed: Path, first: Source[Any], kept: Source[Any]) -> Iterator[str]:
    """How deleting `doomed`, which the user named for `first`, would take `kept` with it."""
    real, place = real_path(doomed), kept.location.tag
    if real_path(first.location.tag) == real_path(place):
        yield f"Both paths lead to {real_path(place)}, so nothing would be left. Give the export's own folder."
        return
    for path in _files_of(kept):
        if not any(entry.is_relative_to(real) for entry in link_chain(path)):
            continue
        outside = first.location.default_output
        if not real_path(path.parent).is_relative_to(real):
            advice = "Convert again into a folder of its own."
        elif place == first.location.output_in_step and is_dir(outside) and not real_path(outside).is_relative_to(real):
            advice = f"Verify and keep {outside} instead."
        elif not real_path(path).is_relative_to(real_path(first.location.tag)):
            advice = f"Move it out, or name and delete only {first.location.tag}."
        else:
            advice = "Move it out first."
        yield f"{path} lies in {doomed} or links into it, and would be deleted with it. {advice}"
        return


def _adapters_in(folder: Path) -> dict[str, Path]:
    """The adapters that a trainer saved in `folder`, by name."""
    configs = [folder / name for name in matching(folder, (CONFIG_NAME, f"*/{CONFIG_NAME}"))]
    own = [
        path.parent
        for path in configs
        if not matching(path.parent, ("zero2hf.json", "latest")) or path.parent == folder
    ]
    return {DEFAULT if path == folder else path.name: path for path in own if path.name != _REFERENCE}


def _code_in(folder: Path) -> set[str]:
    """The files in `folder` that its configs name as the code of the model, tokenizer or processor."""
    configs = (side_files.parsed(read_small(folder / name)) for name in matching(folder, ["*config.json"]))
    references = json.dumps([config.get("auto_map") for config in configs if isinstance(config, dict)])
    return {f"{module}.py" for module in re.findall(r'(\w+)\.\w+"', references) if is_file(folder / f"{module}.py")}


def left_behind(source: Source[Any], export: Source[Any]) -> Iterator[str]:
    """The adapters and the model code that lie in the step and not in its export."""
    location, place = source.location, export.location.tag
    root = location.step_folder if location.trainer.levels_up else location.tag.parent
    inside = [each for each in location.folders(location.trainer.config) if each.is_relative_to(root)]
    for folder in inside:
        if lacking := sorted(name for name in _code_in(folder) if not is_file(place / name)):
            yield f"The model's code {some(lacking)} is in {folder} and not in {place}. Convert it without --raw."

    exported = export.to_model(ModelOptions()).adapters
    trained = {parsed.adapter for parsed in TrainingNames(clean_names(source.checkpoint.weights)).parsed.values()}
    saved = {
        name: path
        for folder in location.folders(location.trainer.adapter)
        if folder.is_relative_to(root)
        for name, path in _adapters_in(folder).items()
        if hf_weights.find_entry(path, hf_weights.ADAPTER_ENTRIES)
    }
    if len(trained) == 1 and not trained & saved.keys():  # the top folder serves a single adapter of any name
        saved.pop(DEFAULT, None)
    everything = trained | saved.keys()
    is_state_dict = (
        not exported
        and export.checkpoint.weights.keys() & source.checkpoint.weights.keys()
        and not is_file(place / "config.json")
    )
    if len(everything) > 1 and everything - (trained if is_state_dict else {each.name for each in exported}):
        yield (
            f"{location.step_folder} holds the adapters {some(sorted(everything), 9)}, and {place} does not hold "
            "them all. Convert it without --adapter, --merge-lora and --raw, and keep that export too."
        )
