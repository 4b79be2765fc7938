"""The races. Each takes a Setup and returns its contenders with their timings."""

import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import (
    average,
    buckets,
    compare,
    distributed,
    fsdp,
    giants,
    gil,
    inputs,
    live,
    many_ranks,
    measure,
    megatron,
    reshard,
    resume,
    slow_storage,
    startup,
    streaming,
)
from .arena import PEERS, TOOL, Setup
from .measure import Contender, Race


def convert(setup: Setup, scale: int = 1) -> Race:
    checkpoint, out = setup.checkpoint(scale), setup.output
    step, tag = checkpoint.step, checkpoint.tag
    # zero_to_fp32's own code, through the entry point that can write bf16 as the others do.
    stock = ["-m", "deepspeed.utils.zero_to_torch", tag.parent, out, "--dtype=bf16", "--safe_serialization"]
    peer = Contender("DeepSpeed's converter", stock, out)
    tools = [
        Contender("zero2hf", [*TOOL, step, out], out),
        Contender("zero2hf --raw", [*TOOL, step, out, "--raw"], out),
    ]
    floor = Contender("I/O floor", [PEERS / "floor.py", tag, out], out)
    contenders = [peer, *tools, floor]
    with compare.Agreement(setup.folder / "kept") as agreement:
        measure.take_turns(
            contenders, step, setup.repeat, lambda each: None if each is floor else agreement.check(each)
        )
    remark = "\n".join(f"- {tool.name} is {peer.median / tool.median:.2f} times as fast as the peer." for tool in tools)
    return Race(f"{setup.title('convert')}, {checkpoint.size}", contenders, peer, remark)


def script(setup: Setup) -> Race:
    checkpoint, out = setup.checkpoint(), setup.output
    step = checkpoint.step
    warm = partial(measure.warm, measure.files_in(step), holes=True)
    peer = Contender("load, strip, consolidate, save", [PEERS / "recipe.py", step, out], out, warm)
    contenders = [peer, Contender("zero2hf", [*TOOL, step, out], out)]
    with compare.Agreement(setup.folder / "kept") as agreement:
        measure.take_turns(contenders, step, setup.repeat, agreement.check)
    return Race(f"{setup.title('script')}, {checkpoint.size}", contenders, peer)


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
    return Race(setup.title("merge"), [peer, tool], peer)


def strip(setup: Setup) -> Race:
    checkpoint, out = setup.checkpoint(), setup.output
    step, tag = checkpoint.step, checkpoint.tag
    # An untimed run tells how many bytes the copy must move.
    arguments = [*TOOL, "strip", step, out]
    measure.run(Contender("zero2hf strip, untimed", arguments, out), step)
    compare.check_stripped(out, tag)
    kept = measure.size_of(out)
    shutil.rmtree(out)
    peer = Contender(f"copy {kept / 1e9:.2f} GB", [PEERS / "copy_bytes.py", tag, out, kept], out)
    contenders = [peer, Contender("zero2hf strip", arguments, out)]
    measure.take_turns(contenders, step, setup.repeat)
    return Race(setup.title("strip"), contenders, peer)


def capped(setup: Setup) -> Race:
    return giants.capped(setup.folder, inputs.Llama.of_size(7e9, inputs.VOCABULARY), setup.ranks, setup.repeat)


class Entry(NamedTuple):
    race: Callable[[Setup], Race]
    at_every_stage: bool = False  # or only at the last of --stages
    by_default: bool = True  # some take ten minutes or 40 GB of disk


RACES = {
    "convert": Entry(convert, at_every_stage=True),
    "convert-double": Entry(partial(convert, scale=2), at_every_stage=True),
    "streaming": Entry(streaming.race, at_every_stage=True),
    "gil": Entry(gil.race),
    "script": Entry(script),
    "startup": Entry(startup.race),
    "slow-storage": Entry(slow_storage.race),
    "distributed": Entry(distributed.race),
    "strip": Entry(strip),
    "merge": Entry(merge),
    "average": Entry(average.race),
    "fsdp": Entry(fsdp.race),
    "megatron": Entry(lambda setup: megatron.race(setup.folder, setup.llama, setup.repeat, PEERS, TOOL)),
    "reshard": Entry(lambda setup: reshard.race(setup.folder, setup.llama, setup.repeat, PEERS, TOOL)),
    "live": Entry(live.race),
    "resume": Entry(resume.race, at_every_stage=True),
    "resume-many-ranks": Entry(resume.on_many_ranks, at_every_stage=True),
    "many-ranks": Entry(lambda setup: many_ranks.race(setup.folder, setup.repeat)),
    "most-ranks": Entry(
        lambda setup: many_ranks.race(setup.folder, setup.repeat, [(3, many_ranks.MOST, False)]), by_default=False
    ),
    "buckets": Entry(buckets.race, by_default=False),
    "giant-plans": Entry(lambda setup: giants.plans(setup.folder, setup.repeat), by_default=False),
    "capped-7b": Entry(capped, by_default=False),
}
