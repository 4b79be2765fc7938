"""The cases of `zero-runs.tar.xz`: rarer layouts, and runs whose step counts are not the plain ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .case import Case
from .cases import AUTOEP, NO_DECAY, PART_FROZEN
from .models import LLAMA_TIED, MIXTRAL, Model
from .plain_models import WithExperts

SMALL_STEPS = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "torch_adam": True}}}


def ulysses_cases() -> Iterator[Case]:
    special = "Ulysses on two sequence-parallel ranks, whose numbers stand in the files' names as `mp_rank`."
    ulysses = {"layout": "ulysses", "config": {"sequence_parallel_size": 2}, "freeze": PART_FROZEN}
    runs = (("0.18.4", 0, 2), ("0.18.4", 1, 4), ("0.18.4", 3, 2), ("0.19.2", 2, 2), ("0.19.2", 3, 4))
    for release, stage, world in runs:
        yield Case(f"ds{release}-ulysses-z{stage}", special, LLAMA_TIED, stage, world, release=release, **ulysses)


def stage_0_cases() -> Iterator[Case]:
    autoep = {"layout": "autoep", "config": AUTOEP}
    one_layer = replace(MIXTRAL, config=dict(MIXTRAL.config, num_hidden_layers=1))
    tied = replace(one_layer, config=dict(one_layer.config, tie_word_embeddings=True))
    yield Case("autoep-z0-fp32", "AutoEP's router has two names.", one_layer, 0, precision="fp32", **autoep)
    yield Case("autoep-z0-bf16", "The masters are in a file for each expert rank.", tied, 0, **autoep)
    yield Case(
        "moe-z0", "DeepSpeed-MoE with masters in a file for each expert rank.", Model(WithExperts), 0, layout="moe"
    )
    special = "Steps so small that all norms round to ones; two of them are frozen."
    yield Case(
        "z0-alike-norms",
        special,
        stage=0,
        world=1,
        layout="from-scratch",
        freeze=r"0\..*norm",
        config=SMALL_STEPS,
    )


def stage_3_cases() -> Iterator[Case]:
    special = "Resumed after step 1 without the moments, so the optimizer counts fewer steps than the engine."
    yield Case("z3-resumed", special, LLAMA_TIED, 3, layout="resumed", groups=NO_DECAY)
    special = "An fp16 step was skipped, and DeepSpeed holds the scheduler. Two tags."
    yield Case("z3-skipped", special, LLAMA_TIED, 3, precision="fp16", layout="skipping", save_steps=(2, 3))


CASES = [*ulysses_cases(), *stage_0_cases(), *stage_3_cases()]
