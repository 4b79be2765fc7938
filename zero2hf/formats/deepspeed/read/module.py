"""Joins the saved state dict with the masters: which name has which values, and which names are tied."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, field, replace

from zero2hf.containers.torch_records import as_tensor, is_tensor
from zero2hf.core.checkpoint import Role, Weight, Weights, without_wrappers
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read.states import ModelState
from zero2hf.notes import Notes
from zero2hf.tensors import LazyTensor
from zero2hf.text import some


@dataclass
class Module:
    """The state dict as training used it. At stage 3 its parameters are placeholders."""

    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    identities: dict[str, Hashable] = field(default_factory=dict)  # equal for the names of one tensor
    shared: dict[str, str] = field(default_factory=dict)  # alias to first name, as DeepSpeed recorded it
    buffers: set[str] = field(default_factory=set)

    @staticmethod
    def read(model: ModelState, notes: Notes) -> Module:
        module = Module(shared=dict(model.shared), buffers=set(model.buffers))
        for name, value in model.module.items():
            if is_tensor(value) and not name.endswith("_extra_state"):
                with blaming(model.file.path):
                    module.identities[name] = record = as_tensor(value)
                module.tensors[name] = model.file.tensor(record)
        if state := [name for name in model.module if name not in module.tensors]:
            notes.remark(f"Left out as state that is not a weight: {some(state)}.")
        return module

    def first_names(self) -> list[str]:
        """One name for each parameter."""
        firsts: dict[Hashable, str] = {}
        for name in self.tensors:
            if name not in self.buffers and self.shared.get(name) not in self.tensors:
                firsts.setdefault(self.identities.get(name, name), name)
        return list(firsts.values())

    def renamed_like(self, parameters: Collection[str]) -> Module:
        """Put back what a wrapper's `state_dict` drops from its parameters' names, as TRL's value head does."""
        known = {*parameters, *self.buffers, *self.shared, *self.shared.values()}
        strays = {without_wrappers(name): name for name in self.tensors if name not in known}
        names, prefixes = {}, set()
        for name in known.difference(self.tensors) if strays else ():
            plain = without_wrappers(name)
            prefix, _, rest = plain.partition(".")
            if plain in strays:
                names[strays[plain]] = name
            elif rest in strays:
                names[strays[rest]] = name
                prefixes.add(prefix)
        if len(prefixes) == 1:
            names = {name: f"{min(prefixes)}.{name}" for name in strays.values()} | names
        return replace(
            self,
            tensors={names.get(name, name): tensor for name, tensor in self.tensors.items()},
            identities={names.get(name, name): identity for name, identity in self.identities.items()},
        )

    def _aliases(self, owners: Collection[str], partitioned: bool) -> dict[str, str]:
        """The first name of each tied name. Equal records decide: `shared_params` misses ties and invents some."""
        groups: dict[Hashable, list[str]] = {}
        for name, identity in self.identities.items():
            groups.setdefault(identity, []).append(name)
        aliases: dict[str, str] = {}
        for names in groups.values():
            firsts = [name for name in names if name in owners] or names[:1]
            if len(firsts) == 1:
                aliases |= {name: firsts[0] for name in names if name != firsts[0]}
        for alias, first in self.shared.items():
            mine, theirs = self.tensors.get(alias), self.tensors.get(first)
            fits = mine and mine.numel and (not theirs or theirs.shape == mine.shape)
            plausible = partitioned or not mine or fits
            if alias not in owners and plausible and aliases.get(first, first) != alias:
                aliases[alias] = first
        for alias in aliases:
            for _ in range(8):
                aliases[alias] = aliases.get(aliases[alias], aliases[alias])
        return {alias: first for alias, first in aliases.items() if first not in aliases}

    def weights(
        self,
        masters: Mapping[str, LazyTensor],
        frozen: Mapping[str, LazyTensor],
        trained: Collection[str] | None,
        partitioned: bool,
    ) -> Weights:
        """Every name's values and role. `trained` is `None` where the files do not say which parameters were."""
        aliases = self._aliases({*masters, *frozen, *(trained or ()), *self.buffers}, partitioned)
        stand_ins = {first: self.tensors[alias] for alias, first in aliases.items() if alias in self.tensors}

        # What stage 3 leaves of a parameter: no element, or one in its first releases.
        placeholder = next((self.tensors[name].shape for name in masters if name in self.tensors), (0,))

        def own(name: str) -> Weight | None:
            saved = self.tensors.get(name) or stand_ins.get(name)
            if name in masters:
                return Weight(masters[name], Role.TRAINED, (saved or masters[name]).dtype)
            if name in frozen:
                return Weight(frozen[name], Role.FROZEN, frozen[name].dtype)
            if saved is None:
                return None
            if name in self.buffers:
                return Weight(saved, Role.BUFFER, saved.dtype)
            # A first name that is missing from the state dict was excluded for being frozen.
            was_trained = name in self.tensors if trained is None else name in trained
            hollow = partitioned and (saved.shape == (0,) or saved.shape == placeholder == (1,))
            return Weight(None if hollow else saved, Role.TRAINED if was_trained else Role.FROZEN, saved.dtype)

        weights: Weights = {}
        for name in dict.fromkeys((*self.tensors, *masters, *frozen, *aliases.values(), *aliases)):
            if weight := own(aliases.get(name, name)):
                weights[name] = replace(weight, tied_to=aliases.get(name))
        return weights
