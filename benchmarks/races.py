"""The races. Each takes a Setup and returns its contenders with their timings."""

import functools
import shutil
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from . import compare, inputs, measure, megatron
from .measure import Contender, Race

PEERS = Path(__file__).with_name("peers")
TOOL = ("-m", "zero2hf")


@dataclass
class Setup:
    folder: Path
    llama: inputs.Llama
    stage: int
    ranks: int
    repeat: int
    recipe: bool

    @property
    def step(self) -> Path:
        return self.folder / "opt_step-10"

    @property
    def output(self) -> Path:
        return self.folder / "output"

    @functools.cached_property
    def tag(self) -> Path:
        """Writes the full checkpoint into `step` on first use."""
        return inputs.write_full(self.step, self.llama, self.stage, self.ranks)

    def title(self, race: str, source: Path) -> str:
        return f"{race}: stage {self.stage}, {self.ranks} ranks, {measure.size_of(source) / 1e9:.2f} GB of input"


def convert(setup: Setup) -> Race:
    tag, step, out = setup.tag, setup.step, setup.output
    # zero_to_fp32's own code, through the entry point that can write bf16 as the others do.
    stock = ["-m", "deepspeed.utils.zero_to_torch", tag.parent, out, "--dtype=bf16", "--safe_serialization"]
    peer = Contender("DeepSpeed's converter", stock, out)
    floor = Contender("I/O floor", [PEERS / "floor.py", tag, out, setup.llama.parameters], out)
    contenders = [
        peer,
        Contender("zero2hf", [*TOOL, step, out], out),
        Contender("zero2hf --raw", [*TOOL, step, out, "--raw"], out),
    ]
    if setup.recipe:
        contenders.append(Contender("load, strip, consolidate, save", [PEERS / "recipe.py", step, out], out))
    with compare.Agreement(setup.folder / "kept") as agreement:
        measure.take_turns(contenders, step, setup.repeat, agreement.check)
    measure.take_turns([floor], step, setup.repeat)
    return Race(setup.title("convert", step), [*contenders, floor], peer)


def merge(setup: Setup) -> Race:
    source, out = setup.folder / "lora", setup.output
    base, step, adapter = source / "base", source / "checkpoint-10", source / "adapter"
    inputs.write_base(base, setup.llama)
    inputs.write_lora(step, adapter, base, setup.llama, setup.stage, setup.ranks)
    # PEFT gets a head start: its adapter is already out of the ZeRO files.
    peer = Contender("PEFT: load, merge_and_unload, save", [PEERS / "peft_merge.py", base, adapter, out], out)
    tool = Contender("zero2hf --merge-lora", [*TOOL, step, out, "--merge-lora", "--base", base], out)
    with compare.Agreement(setup.folder / "kept", compare.within_last_place) as agreement:
        measure.take_turns([peer, tool], source, setup.repeat, agreement.check)
    race = Race(setup.title("merge", source), [peer, tool], peer)
    shutil.rmtree(source)
    return race


def checks(setup: Setup) -> Race:
    tag, out = setup.tag, setup.output
    modes = {"without checks": "unchecked", "with checks": "checked", "imports alone": "imports"}
    contenders = [Contender(name, [PEERS / "streaming.py", mode, tag, out], out) for name, mode in modes.items()]
    measure.take_turns(contenders, setup.step, setup.repeat)
    unchecked, checked, imports = (statistics.median(contender.seconds) for contender in contenders)
    remark = f"The checks take {(checked - unchecked) / (checked - imports):.0%} of the time beyond imports."
    return Race(setup.title("checks", setup.step), contenders, contenders[0], remark)


def strip(setup: Setup) -> Race:
    tag, step, out = setup.tag, setup.step, setup.output
    # An untimed run tells how many bytes the copy must move.
    arguments = [*TOOL, "strip", step, out]
    measure.run(Contender("zero2hf strip, untimed", arguments, out), step)
    compare.check_stripped(out, tag)
    kept = measure.size_of(out)
    shutil.rmtree(out)
    peer = Contender(f"copy {kept / 1e9:.2f} GB", [PEERS / "copy_bytes.py", tag, out, kept], out)
    contenders = [peer, Contender("zero2hf strip", arguments, out)]
    measure.take_turns(contenders, step, setup.repeat)
    return Race(setup.title("strip", step), contenders, peer)


def to_and_from_megatron(setup: Setup) -> Race:
    return megatron.race(setup.folder, setup.llama, setup.repeat, PEERS, TOOL)


RACES: dict[str, Callable[[Setup], Race]] = {
    "convert": convert,
    "merge": merge,
    "checks": checks,
    "strip": strip,
    "megatron": to_and_from_megatron,
}
