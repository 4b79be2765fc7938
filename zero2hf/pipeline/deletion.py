"""What would be lost if a checkpoint were deleted and its export kept. People verify in order to do that."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zero2hf.containers import hf_weights
from zero2hf.core import manifest, side_files
from zero2hf.core.location import Location, is_trainers_step
from zero2hf.filesystems.buckets.paths import in_bucket, normalized
from zero2hf.filesystems.files import children_of, is_dir, is_file, link_chain, matching, read_small, real_path
from zero2hf.formats.base import Source, split_by_names
from zero2hf.models.adapter_names import DEFAULT
from zero2hf.models.peft.configs import CONFIG_NAME, REFERENCE
from zero2hf.options import ModelOptions
from zero2hf.runs.locate import export_at
from zero2hf.runs.steps import gathered_at, is_finished, series_folder, steps_of_run
from zero2hf.text import some


def _files_of(source: Source[Any]) -> list[Path]:
    """All that loading `source` may open."""
    files = [file.path for file in source.checkpoint.files]
    folders = {source.location.step_folder, *(file.parent for file in files)}
    files += [path for folder in sorted(folders) for path in children_of(folder) if is_file(path)]
    for config in [path for path in files if path.name == CONFIG_NAME]:
        base = (side_files.parsed(read_small(config)) or {}).get("base_model_name_or_path")
        if isinstance(base, str) and (os.path.isabs(base) or in_bucket(base)):
            files.append(normalized(base) if in_bucket(base) else Path(base))
    return files


def _entanglement(folder: Path, doomed: Source[Any], kept: Source[Any]) -> str | None:
    """How deleting `folder` would take `kept` with it."""
    location, place, real = doomed.location, kept.location.tag, real_path(folder)
    if real_path(location.tag) == real_path(place):
        return f"Both paths lead to {real_path(place)}, so nothing would be left. Give the export's own folder."
    for path in _files_of(kept):
        if not any(entry.is_relative_to(real) for entry in link_chain(path)):
            continue
        if not real_path(path.parent).is_relative_to(real):
            advice = "Convert again into a folder of its own."
        elif place == location.output_in_step and is_dir(location.default_output):
            advice = f"Verify and keep {location.default_output} instead."
        elif location.trainer.is_final:  # its tag alone would leave `latest` pointing at nothing
            advice = "Move it out first."
        elif not real_path(path).is_relative_to(real_path(location.step_folder)):
            advice = f"Move it out, or name and delete only {location.step_folder}."
        elif not real_path(path).is_relative_to(real_path(location.tag)):
            advice = f"Move it out, or name and delete only {location.tag}."
        else:
            advice = "Move it out first."
        return f"{path} lies in {folder} or links into it, and would be deleted with it. {advice}"
    return None


def _own_folders(location: Location, patterns: tuple[str, ...]) -> list[Path]:
    """Those of a trainer's folders that go with the step."""
    root = location.step_folder if location.trainer.levels_up or is_trainers_step(location.tag) else location.tag.parent
    return [folder for folder in location.folders(patterns) if folder.is_relative_to(root)]


def _code_in(folder: Path) -> set[str]:
    """The files in `folder` that its configs name as the code of the model, tokenizer or processor."""
    configs = (side_files.parsed(read_small(folder / name)) for name in matching(folder, ["*config.json"]))
    references = json.dumps([config.get("auto_map") for config in configs if isinstance(config, dict)])
    return {f"{module}.py" for module in re.findall(r'(\w+)\.\w+"', references) if is_file(folder / f"{module}.py")}


def _adapters_of(source: Source[Any], doomed: Path) -> tuple[set[str], set[str]]:
    """The names of the adapters in the rank files, and of those that the trainer saved beside them."""
    names = split_by_names(source.checkpoint)[0].parsed.values()
    trained = {name.adapter for name in names if name.names_its_adapter}
    saved = set()
    for folder in _own_folders(source.location, source.location.trainer.adapter):
        goes_too = folder.is_relative_to(doomed) or folder.is_relative_to(source.location.step_folder)
        if not (goes_too or is_file(folder / CONFIG_NAME)):
            continue  # what lies beside a bare save need not be its own
        subfolders = (path for path in children_of(folder) if not matching(path, (manifest.NAME, "latest")))
        for path in (folder, *subfolders):
            if is_file(path / CONFIG_NAME) and hf_weights.find_entry(path, hf_weights.ADAPTER_ENTRIES):
                saved.add(DEFAULT if path == folder else path.name)
    if len(trained) == 1 and not trained & saved:  # the top folder serves a single adapter of any name
        saved.discard(DEFAULT)
    return trained - {REFERENCE}, saved - {REFERENCE}


def _left_behind(source: Source[Any], export: Source[Any], doomed: Path) -> Iterator[str]:
    """The adapters and the model code that lie in the step and not in its export."""
    location, place = source.location, export.location.tag
    for folder in _own_folders(location, location.trainer.config):
        if lacking := sorted(name for name in _code_in(folder) if not is_file(place / name)):
            yield f"The model's code {some(lacking)} is in {folder} and not in {place}. Convert it without --raw."

    trained, saved = _adapters_of(source, doomed)
    model = export.to_model(ModelOptions())
    if model.is_state_dict and matching(place, ["generation_config.json", "tokenizer_config.json"]):
        yield f"{place} has a model's other files, and lacks its config.json. Convert it again."
    exported = trained if model.is_state_dict else {adapter.name for adapter in model.adapters}
    if len(trained | saved) > 1 and (trained | saved) - exported:
        yield (
            f"{location.step_folder} holds the adapters {some(sorted(trained | saved), 9)}, and {place} does not "
            "hold them all. Convert it without --adapter, --merge-lora and --raw, and keep that export too."
        )


def _other_steps(folder: Path, location: Location) -> Iterator[str]:
    """What the run `folder` holds besides `location` and the steps before it."""
    if folder in (location.tag, location.step_folder):
        return
    newest_of_each = {series_folder(step): step for step in steps_of_run(folder) if step.format}
    newest = newest_of_each.pop(series_folder(location), location)
    if others := sorted(newest_of_each):
        yield f"{folder} holds other runs too ({some(others)}). Verify and delete each by itself."
    if newest.tag != location.tag and not is_finished(newest):
        yield (
            f"{newest.step_folder} is newer, and is still being saved or was never finished. "
            f"Wait for it, delete it, or name and delete only {location.step_folder}."
        )


def final_models(folder: Path, location: Location) -> list[Location]:
    """What `Trainer.save_model` left gathered in the run `folder`. It may be another model than `location`."""
    if not is_dir(folder) or folder in (location.tag, location.step_folder):
        return []
    places = (place for place in (folder, *children_of(folder)) if is_dir(place) and gathered_at(place))
    return list(filter(None, map(export_at, places)))


def losses(path: Path, doomed: Source[Any], kept: Source[Any]) -> Iterator[str]:
    """What deleting `path`, which the user named for `doomed`, would lose although `kept` has the same tensors."""
    location = doomed.location
    folder = location.tag if doomed.from_training and is_file(path) else path
    yield from filter(None, [_entanglement(folder, doomed, kept)])
    if doomed.from_training and not kept.from_training:
        yield from _left_behind(doomed, kept, folder)
        if location.siblings and folder != location.tag:
            yield f"{folder} holds other models too ({some(location.siblings)}). Verify and delete each tag by itself."
        yield from _other_steps(folder, location)
