"""Compares two checkpoints or exports, and tells whether the one may be deleted for the other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zero2hf.core.location import Location
from zero2hf.engine.compare import compare, same_values
from zero2hf.engine.progress import progress
from zero2hf.engine.reader import Reader
from zero2hf.errors import Faults
from zero2hf.filesystems.files import is_file, whole_file
from zero2hf.formats.base import Named, Source
from zero2hf.notes import Notes
from zero2hf.options import GeneralOptions, Options
from zero2hf.pipeline.check import Tally, storages_to_check
from zero2hf.pipeline.deletion import final_models, losses
from zero2hf.pipeline.layers import LayerChange, by_layer
from zero2hf.pipeline.load import open_source
from zero2hf.pipeline.pairing import Pairing
from zero2hf.runs.locate import export_at
from zero2hf.tensors import Storage, Stored, cast


@dataclass(frozen=True)
class Difference:
    name: str
    problem: str
    largest: float | None = None
    """The largest absolute difference; `None` where the two cannot be subtracted."""


class Comparison:
    """One comparison. What is wrong besides differing tensors goes to `faults`, which must collect."""

    def __init__(self, faults: Faults, notes: Notes, options: GeneralOptions) -> None:
        self.faults, self.notes, self.general = faults, notes, options
        self.tally = Tally()
        self.layers: tuple[LayerChange, ...] = ()

    def open(self, location: Location, opposite: Location, options: Options) -> Source[Any]:
        source = open_source(location, options, self.notes)
        if not source.from_training:
            with_adapter = replace(source.options, exported_adapter=options.output.adapter_dir)
            return replace(source, options=with_adapter, faults=self.faults)
        if not options.model.base and is_file(opposite.tag / "config.json") and export_at(opposite.tag):
            # Where the files do not say how tensors were cut, the export's config can.
            source.model_options = replace(options.model, base=str(opposite.tag))
            _ = source.checkpoint
            source.model_options = options.model
        return source

    def _training_states(self, first: Source[Any], second: Source[Any]) -> tuple[Named, Named]:
        """The optimizers' tensors, if both saves have them. What else differs for resuming goes to `faults`."""
        ours, theirs = (each.training_state() if type(first) is type(second) else None for each in (first, second))
        if not (ours and theirs):
            if ours or theirs:
                lacking = second if ours else first
                if lacking.holds_optimizer():
                    self.faults.add([f"The optimizer's state in {lacking.location.tag} is of another kind."])
                else:
                    self.notes.remark(f"Only the weights are compared: {lacking.location.tag} has no optimizer state.")
            elif type(first) is type(second) and first.holds_optimizer() and second.holds_optimizer():
                self.notes.remark("Only the weights are compared: the optimizers' state is of a kind that is not read.")
            return {}, {}
        if (steps := (first.checkpoint.step, second.checkpoint.step))[0] != steps[1]:  # all else would differ too
            self.faults.add([f"The two are of the steps {steps[0]} and {steps[1]}."])
            return {}, {}
        self.notes.remark("The optimizer's state and the trainer's files are compared too.")
        for what in dict.fromkeys([*ours.settings, *theirs.settings]):
            if ours.settings.get(what) != theirs.settings.get(what):
                self.faults.add([f"The two differ in {what}."])
        for name, path in ours.files.items():
            if name not in theirs.files:
                self.faults.add([f"{second.location.step_folder} lacks {name}, which goes with the checkpoint."])
            elif not same_values(*(Stored.of_bytes(whole_file(each)) for each in (path, theirs.files[name]))):
                self.faults.add([f"The two differ in {name}."])
        return ours.tensors, theirs.tensors

    def differences(
        self, first: Source[Any], second: Source[Any], storages: list[Storage], is_for_deletion: bool
    ) -> list[Difference]:
        """The tensors that differ. The same pass checks `storages` against their CRCs."""
        pairing = Pairing(self.faults, self.notes, is_for_deletion)
        ours, theirs = pairing.pair(first, second)
        moments = self._training_states(first, second) if is_for_deletion else ({}, {})
        ours, theirs = ours | moments[0], theirs | moments[1]
        found = [Difference(name, "is only in the first") for name in ours if name not in theirs]
        found += [Difference(name, "is only in the second") for name in theirs if name not in ours]
        pairs = {}
        for name in filter(theirs.__contains__, ours):
            left, right = ours[name], theirs[name]
            if left.shape != right.shape:
                found.append(Difference(name, f"has the shapes {left.shape} and {right.shape}"))
                continue
            # An export was rounded from a checkpoint; otherwise the narrower of the two was, or else the second.
            dtype = min(right.dtype, left.dtype, key=lambda dtype: dtype.itemsize)
            if first.is_derived != second.is_derived:
                dtype = left.dtype if first.is_derived else right.dtype
            pairs[name] = cast(left, dtype), cast(right, dtype)
        if not pairs:
            self.faults.add(["The two have no tensor in common. Check the paths, --prefix and --config."])

        weights = {name: pair for name, pair in pairs.items() if name not in moments[0]}  # they come first
        self.tally = Tally(len(pairs), sum(tensor.nbytes for tensor, _ in pairs.values()))
        with (
            Reader(self.general.num_proc) as reader,
            progress("Comparing", self.tally.nbytes, self.general.shows_progress) as advance,
        ):
            gaps = compare(list(pairs.values()), reader, advance, pairing.has_merged)
            self.faults.add(reader.faults())
            self.faults.add(reader.faults(storage for storage in storages if storage.crc is not None))
            self.layers = by_layer(weights, gaps[: len(weights)], reader)
        for (name, (tensor, _)), gap in zip(pairs.items(), gaps, strict=True):
            if gap.elements:
                found.append(Difference(name, f"differs in {gap.elements:,} of {tensor.numel:,} values", gap.largest))
        return found


def _other_final_models(path: Path, step: Location, options: Options) -> Iterator[str]:
    """The final models in the run at `path` whose weights are not those of `step`."""
    for final in final_models(path, step):
        aside = Comparison(Faults(collects=True), Notes(silent=True), options.general)
        with aside.faults.noting():
            if not aside.differences(aside.open(step, final, options), aside.open(final, step, options), [], False):
                continue
        yield (
            f"{final.tag} holds a final model that is not {step.tag}, and would be deleted with {path}. "
            f"Move its files out, or name and delete only {step.step_folder}."
        )


def compare_saves(
    places: tuple[Location, Location], paths: tuple[Path, Path] | None, options: Options, comparison: Comparison
) -> list[Difference]:
    """How two saves differ, and whether the one to be kept is whole: the export, or else the second.

    Given the `paths` that the user named, it is a fault too if deleting the other would lose anything.
    """
    with comparison.faults.noting():
        first = comparison.open(places[0], places[1], options)
        second = comparison.open(places[1], places[0], options.changed(also=()))
        is_reversed = second.from_training and not first.from_training
        doomed, kept = (second, first) if is_reversed else (first, second)
        storages = []
        for source in (first, second):
            source.compare_copies()
            if source is kept or not source.from_training:
                source.check_structure()
                storages += storages_to_check(source)
        if paths:
            comparison.faults.add(losses(paths[is_reversed], doomed, kept))
            if doomed.from_training:
                comparison.faults.add(_other_final_models(paths[is_reversed], doomed.location, options))
        return comparison.differences(first, second, storages, is_for_deletion=paths is not None)
    return []
