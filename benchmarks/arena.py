"""What every race is given: its settings, a folder, and checkpoints that are written once."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from . import inputs

PEERS = Path(__file__).with_name("peers")
TOOL = ("-m", "zero2hf")


@dataclass(frozen=True)
class Checkpoint:
    step: Path
    parameters: int

    @property
    def size(self) -> str:
        return f"{self.parameters / 1e9:.2g}B"

    @property
    def tag(self) -> Path:
        return self.step / "accelerator_state" / "pytorch_model"

    @property
    def masters(self) -> list[Path]:
        return sorted(self.tag.glob("*_optim_states.pt"))


@dataclass(frozen=True)
class Setup:
    folder: Path  # empty when a race starts
    store: Path  # of the checkpoints that races share
    parameters: float
    vocabulary: int
    stage: int
    ranks: int
    repeat: int

    @property
    def llama(self) -> inputs.Llama:
        return inputs.Llama.of_size(self.parameters, self.vocabulary)

    @property
    def output(self) -> Path:
        return self.folder / "output"

    def checkpoint(self, scale: float = 1, ranks: int | None = None) -> Checkpoint:
        llama, ranks = inputs.Llama.of_size(scale * self.parameters, self.vocabulary), ranks or self.ranks
        run = self.store / f"stage{self.stage}-{ranks}ranks-{llama.hidden}x{llama.layers}-{llama.vocabulary}"
        if not run.exists():
            partial = run.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            inputs.write_full(partial / "opt_step-10", llama, self.stage, ranks)
            partial.rename(run)
        return Checkpoint(run / "opt_step-10", llama.parameters)

    def title(self, race: str) -> str:
        return f"{race}: stage {self.stage}, {self.ranks} ranks"
