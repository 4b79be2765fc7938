"""Which steps of a run a sweep takes, and in what role."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.location import DEFAULT_OUTPUT
from zero2hf.core.manifest import Manifest, run_digest
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.filesystems.files import is_plain_name, matching
from zero2hf.notes import Notes
from zero2hf.pipeline.load import open_source
from zero2hf.runs.history import Criterion, History, Logged, require_logs, without_repeats
from zero2hf.runs.steps import is_finished, series_folder
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.removal import references, why_referred_to
from zero2hf.sweeps.step import Role, Step
from zero2hf.tensors import DType


def newest_of(steps: Sequence[Step], number: int | None) -> list[Step]:
    """The first `number` of a series' steps, which are newest first. The several models of one step count as one."""
    folders = dict.fromkeys(step.location.step_folder for step in steps)
    wanted = set(islice(folders, number))
    return [step for step in steps if step.location.step_folder in wanted]


class Selection:
    """Of one series, as it is listed now. All its lists are newest first."""

    def __init__(self, series: Sequence[Step], options: SweepOptions) -> None:
        self.series, self._options = series, options
        self.finished = [step for step in series if is_finished(step.location)]
        self.history = History(series_folder(series[0].location))
        self._logged: dict[Step, Logged] = {}

    def logged(self, step: Step) -> Logged:
        return self._logged.get(step) or self._logged.setdefault(step, self.history.of(step.location))

    def is_sound(self, step: Step) -> bool:
        return self._options.conversion.model.allow_nonfinite or not self.logged(step).diverged

    @cached_property
    def criterion(self) -> Criterion | None:
        given = self._options.best
        return self.history.criterion(given) if given else self.history.usual_criterion()

    def best_of(self, steps: Sequence[Step]) -> list[Step]:
        """The models of the best step, if there is one."""
        logged = {step: self.logged(step) for step in reversed(steps) if self.is_sound(step)}
        best = self.criterion and self.criterion.best(logged, allow_diverged=True)
        return [step for step in steps if best and step.location.step_folder == best.location.step_folder]

    @cached_property
    def _reference(self) -> Step | None:
        """The newest numbered step, after which the others are named."""
        numbered = (step for step in self.finished if step.number is not None and not step.location.trainer.is_final)
        return next((step for step in numbered if step.location.format), None)

    @cached_property
    def _checkpoint(self) -> Checkpoint | None:
        with suppress(CheckpointError, ModelError):
            if step := self._reference:
                found: Checkpoint = open_source(step.location, self._options.conversion, Notes(silent=True)).checkpoint
                return found
        return None

    @cached_property
    def _outputs_root(self) -> Path:
        """The folder under which all outputs lie."""
        options = self._options
        if options.output:
            return options.path_of(options.output.partition("{")[0] + "_").parent
        return self.series[0].location.home / DEFAULT_OUTPUT

    def _steps_named_in(self, record: Manifest, folder: Path, like: Step) -> Iterator[Step]:
        """Those that an export may be of. In a bucket it does not spell out a local path, so its name must tell."""
        source, location = record.content["source"], like.location
        levels, run = location.trainer.levels_up, location.step_folder.parent
        guesses = [PurePosixPath(str(source.get("path"))).parts[-1 - levels :]]
        for number in re.findall(r"\d+", str(folder.relative_to(self._outputs_root))):
            above = (re.sub(r"\d+", number, part) for part in location.tag.relative_to(run).parts[:-1])
            guesses.append((*above, str(source.get("tag"))))
        for parts in guesses:
            if len(parts) == levels + 1 and all(map(is_plain_name, parts)):
                yield Step(like.run, replace(location, tag=run.joinpath(*parts), format=None))

    def _is_of_this_sweep(self, record: Manifest, step: Step) -> bool:
        """Whether it was made with these options, and of this training: another may have had the same folder."""
        if not (checkpoint := self._checkpoint):
            return False
        options, source = self._options.conversion, record.content["source"]
        given = vars(options.source) | vars(options.model) | vars(options.output)
        given["dtype"] = options.model.dtype or step.location.trainer.dtype or checkpoint.precision
        given["accept_difference"] = sorted(options.model.accept_difference)
        wanted = {name: str(value) if isinstance(value, DType) else value for name, value in given.items()}
        if any(
            wanted.get(name) != value for name, value in record.content["options"].items() if name != "allow_nonfinite"
        ):
            return False
        if isinstance(metrics := source.get("metrics"), dict):
            return step.number is not None and self.history.log.continues(step.number, metrics)
        return bool(source.get("run") == run_digest(checkpoint))

    @cached_property
    def gone(self) -> list[Step]:
        """The earlier steps of which only this sweep's export is left."""
        like, root = self._reference, self._outputs_root
        if like is None or not (output := like.output(self._options)).is_relative_to(root):
            return []
        present, found = {step.location.tag for step in self.series}, set()
        for folder in map(root.joinpath, matching(root, [re.sub(r"[\d*?\[\]]+", "*", str(output.relative_to(root)))])):
            record = Manifest.read(folder)
            for step in self._steps_named_in(record, folder, like) if record else ():
                is_earlier = step.number is not None and step.number < (like.number or 0)
                is_its = record and record.is_from(step.location.tag, folder) and step.output(self._options) == folder
                if record and is_its and is_earlier and step.location.tag not in present:
                    found |= {step} if self._is_of_this_sweep(record, step) else set()
        return sorted(found, key=lambda step: (step.number, step.name), reverse=True)

    @cached_property
    def everything(self) -> list[Step]:
        """The finished steps and those that are gone."""
        steps = list(self.finished)
        for gone in self.gone:
            older = (at for at, step in enumerate(steps) if (step.number or 0) < (gone.number or 0))
            steps.insert(next((at for at in older if not steps[at].location.trainer.is_final), len(steps)), gone)
        return steps

    @cached_property
    def best(self) -> list[Step]:
        """What `--best` picks. A step that its trainer has deleted stays the best while its export is there."""
        last = self._options.last
        require_logs(map(self.logged, self.finished))
        best = self.best_of(newest_of(self.finished, last) if last else self.everything)
        if not best and self.criterion:
            raise self.history.none_is_best(self.criterion)
        return best

    def worth_keeping(self, steps: Sequence[Step]) -> set[Step]:
        """By `--keep`. Neither steps that have diverged nor a final model that repeats a step push out others."""
        keep, trainers = self._options.keep, self.history.log.best_checkpoint
        locations = set(without_repeats([step.location for step in steps]))
        sound = [step for step in steps if self.is_sound(step)]
        distinct = [step for step in sound if step.location in locations]
        kept = {*newest_of(steps, keep), *newest_of(sound, keep), *newest_of(distinct, keep), *self.best_of(steps)}
        return kept | {step for step in steps if step.location.step_folder.name == trainers}

    @cached_property
    def _references(self) -> dict[Path, str]:
        newest = self.series[0]
        folders = list({newest.run, self.history.folder, self._outputs_root, self._outputs_root.parent})
        return references(newest.location, self._options.conversion.model, folders)

    def why_referred_to(self, folder: Path) -> str | None:
        return why_referred_to(folder, self._references)

    def roles(self) -> dict[Step, Role]:
        """The steps to visit."""
        options, window = self._options, newest_of(self.finished, self._options.last)
        if not window:
            return {}
        offered = leading = self.best if options.best else window
        if options.passes_on and not options.best:
            leading = list(filter(self.is_sound, window)) or window
        # Of the steps that share a branch only the newest goes there, and past one that has diverged the next.
        pushed, taken = set(), set()
        for step in offered if options.conversion.hub.push_to_hub else ():
            if (branch := (step.branch(options), step.location.siblings)) not in taken:
                pushed.add(step)
                taken |= {branch} if self.is_sound(step) else set()
        kept = self.worth_keeping(self.everything) | set(leading[:1]) if options.keep else None

        wanted, finished = set(offered), set(self.finished)

        def role_of(step: Step) -> Role:
            spared = f"it has {self.criterion}" if options.best and step in self.best else None
            if options.delete_checkpoints:
                spared = spared or self.why_referred_to(step.location.step_folder)
            return Role(
                runs_command=step in wanted,
                pushes=step in pushed,
                is_leading=step == leading[0],
                is_surplus=kept is not None and step not in kept and not (options.best and step in self.best),
                is_gone=step not in finished,
                spared=spared,
            )

        steps = offered if options.takes_only_best else dict.fromkeys((*window, *offered))
        return {step: role_of(step) for step in steps}
