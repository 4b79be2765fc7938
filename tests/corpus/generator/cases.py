"""The cases of `zero.tar.xz`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch

from .case import LEARNING_RATE, Case
from .cpu import DTYPES
from .models import BERT, GPT2, IDEFICS3, LLAMA, LLAMA_TIED, LLAVA, MIXTRAL, QWEN3_MOE, T5, Model, Options
from .plain_models import (
    Plain,
    WithAliases,
    WithBuffers,
    WithEmpties,
    WithExperts,
    WithScalars,
    two_stage_pipeline,
)

NO_DECAY = (r"norm|ln_|bias",)
THREE_GROUPS = (r"norm|ln_|bias", r"embed|wte")
PART_FROZEN = r"embed_tokens|layers\.0\.(mlp|input_layernorm)"
LORA = {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
ONE_LORA = {"default": LORA}
FP32_ACCUMULATION = {"data_types": {"grad_accum_dtype": "fp32"}}
CLIENT_OPTIMIZER = {"zero_force_ds_cpu_optimizer": False}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
OWN_OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "torch_adam": True}}}
AUTOTP = OWN_OPTIMIZER | {"tensor_parallel": {"autotp_size": 2}}
AUTOEP = OWN_OPTIMIZER | {
    "expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}
}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": LEARNING_RATE, "warmup_num_steps": 2}}}
RICH_CLIENT_STATE = {
    "args": argparse.Namespace(lr=LEARNING_RATE, dtype=torch.bfloat16, data=Path("data/train")),
    "numpy_rng": numpy.random.RandomState(0).get_state(),
    "best_loss": numpy.float64(1.5),
    "seen": {1, 2},
    "device": torch.device("cpu"),
}


def writer_config(kind: str, zipped: bool) -> Options:
    writer = {"type": kind, "data_parallel": "replica", "io_buffer_size": 2**20}
    return {"checkpoint": {"checkpoint_serialization": zipped, "writer": writer}}


def engine_cases() -> Iterator[Case]:
    for stage in (1, 2, 3):
        z = f"z{stage}"
        yield Case(f"{z}-bf16-w2", "The basic case.", stage=stage)
        yield Case(
            f"{z}-bf16-w3-groups",
            "Three parameter groups on three ranks.",
            stage=stage,
            world=3,
            groups=THREE_GROUPS,
        )
        yield Case(f"{z}-frozen", "Some parameters are frozen.", stage=stage, world=3, freeze=PART_FROZEN)
    for stage in (2, 3):
        z = f"z{stage}"
        yield Case(f"{z}-bf16-w1", "A single rank.", stage=stage, world=1)
        yield Case(
            f"{z}-bf16-w12",
            "Twelve ranks, so file names need a natural sort; the "
            "second group is smaller than the padding of some ranks.",
            stage=stage,
            world=12,
            groups=(r"model\.norm",),
        )
        yield Case(f"{z}-fp16", "fp16 training with a dynamic loss scale.", stage=stage, precision="fp16")
        yield Case(f"{z}-fp32", "fp32 training.", stage=stage, world=3, precision="fp32")
        yield Case(f"{z}-llama-tied", "Tied embeddings.", LLAMA_TIED, stage, 3)
        yield Case(
            f"{z}-llama-tied-frozen",
            "Tied embeddings that are frozen.",
            LLAMA_TIED,
            stage,
            3,
            freeze="embed_tokens",
        )
        yield Case(f"{z}-gpt2-tied", "Tied embeddings, odd sizes, two groups.", GPT2, stage, groups=NO_DECAY)
        yield Case(
            f"{z}-buffers",
            "BatchNorm, integer, bool, strided and non-persistent "
            "buffers. BatchNorm statistics differ by rank; the truth is rank 0's.",
            Model(WithBuffers),
            stage,
        )
        yield Case(
            f"{z}-scalars",
            "Scalar and one-element parameters, one of them frozen.",
            Model(WithScalars),
            stage,
            3,
        )
        yield Case(f"{z}-empty-params", "Two zero-size parameters of different shapes.", Model(WithEmpties), stage, 3)
        yield Case(
            f"{z}-aliased-module",
            "One module is registered twice in a ModuleList.",
            Model(WithAliases),
            stage,
        )
        yield Case(
            f"{z}-cpu-offload",
            "The optimizer is offloaded to the CPU.",
            stage=stage,
            zero=OFFLOAD | ({"offload_param": {"device": "cpu"}} if stage == 3 else {}),
            config=CLIENT_OPTIMIZER,
        )
        yield Case(
            f"{z}-bf16-masters",
            "The master weights themselves are bf16.",
            stage=stage,
            config={
                "bf16": {
                    "enabled": True,
                    "bf16_master_weights_and_grads": True,
                    "bf16_optimizer_states": True,
                }
            },
        )
        yield Case(
            f"{z}-two-tags",
            "Steps 2 and 3 are both saved; the truth is step 3.",
            stage=stage,
            save_steps=(2, 3),
        )
        yield Case(
            f"{z}-non-zip",
            "The checkpoint writer uses torch's format from before zip.",
            stage=stage,
            config=writer_config("python", zipped=False),
        )
        yield Case(
            f"{z}-universal",
            "Output of ds_to_universal; the source tag is removed.",
            LLAMA_TIED,
            stage,
            layout="universal",
            freeze=r"layers\.0\.",
        )
    yield Case(
        "z3-subgroups",
        "A small sub_group_size gives more flat groups than parameter groups.",
        stage=3,
        world=3,
        groups=NO_DECAY,
        zero={"sub_group_size": 300},
    )
    yield Case(
        "z3-keep-in-fp32",
        "Two parameters stay fp32 in a bf16 model; the trainable one gets a flat group of its own.",
        Model(WithScalars),
        3,
        config={"data_types": {"keep_in_fp32_modules": ["scale", "frozen_scale"]}},
    )
    yield Case(
        "z2-compiled",
        "The torch.compile wrapper puts `_orig_mod.` before each name.",
        LLAMA_TIED,
        compiled="",
    )
    yield Case(
        "z2-compiled-layer",
        "One compiled layer has `_orig_mod.` inside its names.",
        compiled="model.layers.1",
    )
    yield Case(
        "z2-round-robin",
        "round_robin_gradients reorders the parameters of a group.",
        GPT2,
        world=3,
        zero={"round_robin_gradients": True},
    )
    yield Case(
        "z2-param-alignment",
        "parameter_alignment pads between parameters.",
        GPT2,
        world=3,
        groups=NO_DECAY,
        zero={"parameter_alignment": True},
    )
    yield Case(
        "z2-elastic",
        "elastic_checkpoint changes the optimizer state's form.",
        world=3,
        zero={"elastic_checkpoint": True},
    )
    yield Case(
        "z2-client-state",
        "A custom tag, no `latest` file, a scheduler, and client state with foreign classes.",
        config=WARMUP,
        save={"tag": "best", "save_latest": False, "client_state": RICH_CLIENT_STATE},
    )
    yield Case(
        "z3-exclude-frozen",
        "exclude_frozen_parameters without adapters.",
        stage=3,
        freeze=PART_FROZEN,
        save={"exclude_frozen_parameters": True},
    )
    yield Case(
        "z3-lora",
        "get_peft_model with the base inside and no adapter_config.json.",
        stage=3,
        adapters=ONE_LORA,
    )
    yield Case(
        "z3-hpz",
        "hpZ keeps a secondary partition of two ranks.",
        stage=3,
        world=4,
        zero={"zero_hpz_partition_size": 2},
    )
    yield Case(
        "z1-bf16-optimizer",
        "fp32 gradient accumulation selects BF16_Optimizer.",
        GPT2,
        1,
        3,
        config=FP32_ACCUMULATION,
        groups=NO_DECAY,
    )
    for precision in DTYPES:
        yield Case(
            f"z0-{precision}",
            "No ZeRO and no optimizer shards.",
            LLAMA_TIED,
            0,
            precision=precision,
            groups=NO_DECAY,
        )
    yield Case("z2-mixtral", "Experts are fused in memory and split on save.", MIXTRAL)
    yield Case("z3-llava", "Keys are renamed on save; the vision tower is frozen.", LLAVA, 3, freeze="vision_tower")
    yield Case("z3-t5", "One embedding has four names.", T5, 3, 3)


def parallel_cases() -> Iterator[Case]:
    for stage, world in ((1, 2), (2, 4), (3, 4)):
        yield Case(
            f"autotp-z{stage}-w{world}",
            "AutoTP over two ranks; the truth holds whole tensors.",
            LLAMA,
            stage,
            world,
            layout="autotp",
            config=AUTOTP,
        )
    for stage, world in ((1, 2), (2, 4)):
        yield Case(
            f"moe-z{stage}-w{world}",
            "DeepSpeed-MoE, four experts over two ranks; the truth numbers experts globally.",
            Model(WithExperts),
            stage,
            world,
            layout="moe",
        )
    for stage in (2, 3):
        yield Case(
            f"autoep-z{stage}-w4",
            "AutoEP renames Mixtral's experts and spreads them over two ranks; the truth holds all four.",
            MIXTRAL,
            stage,
            4,
            layout="autoep",
            config=AUTOEP,
        )
    yield Case(
        "pipeline-z1",
        "Two pipeline stages with a tied layer, two replicas; the truth joins the stages.",
        Model(two_stage_pipeline),
        1,
        4,
        layout="pipeline",
    )
    yield Case(
        "pipeline-z0-bf16",
        "Two pipeline stages under BF16_Optimizer, two replicas.",
        Model(two_stage_pipeline),
        0,
        4,
        layout="pipeline",
    )


def framework_cases() -> Iterator[Case]:
    m4, trainer = {"layout": "m4"}, {"layout": "trainer"}
    yield Case("m4-z3", "accelerate's save_state beside unwrapped_model.", stage=3, world=3, **m4)
    yield Case(
        "m4-z2-idefics3",
        "A VLM with a frozen vision model.",
        IDEFICS3,
        freeze="vision_model",
        groups=NO_DECAY,
        **m4,
    )
    for stage in (2, 3):
        yield Case(
            f"m4-z{stage}-lora",
            "LoRA injected in place: no base_model.model. prefix.",
            stage=stage,
            adapters=ONE_LORA,
            inject=True,
            **m4,
        )
        yield Case(
            f"trainer-z{stage}",
            "Full fine-tuning" + (" without gathering on save." if stage == 3 else "; bf16 weights lie beside it."),
            LLAMA_TIED,
            stage,
            **trainer,
        )
        yield Case(
            f"trainer-z{stage}-lora",
            "LoRA; the base weights are left out.",
            stage=stage,
            adapters=ONE_LORA,
            **trainer,
        )
        yield Case(
            f"lightning-z{stage}",
            "Lightning's folder; each name starts with `model.`.",
            LLAMA_TIED,
            stage,
            layout="lightning",
        )
    yield Case(
        "m4-z3-idefics3-dora",
        "DoRA injected in place in a VLM whose connector, outside the adapter, is trained too.",
        IDEFICS3,
        3,
        inject=True,
        unfreeze="connector",
        adapters={"default": dict(LORA, task_type=None, use_dora=True)},
        **m4,
    )
    yield Case(
        "trainer-z1-lora-tied",
        "LoRA on a tied model in stage 1.",
        LLAMA_TIED,
        1,
        adapters=ONE_LORA,
        **trainer,
    )
    for name, special, stage, options in (
        (
            "modules-to-save",
            "LoRA with a trained copy of lm_head and of the final norm.",
            3,
            {"modules_to_save": ["lm_head", "model.norm"]},
        ),
        ("dora", "DoRA.", 2, {"use_dora": True}),
        ("embedding", "LoRA on the embedding.", 3, {"target_modules": ["embed_tokens", "q_proj"]}),
        (
            "rslora-patterns",
            "rsLoRA with a rank and an alpha for single modules.",
            2,
            {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"q_proj": 2}},
        ),
    ):
        yield Case(
            f"trainer-z{stage}-lora-{name}",
            special,
            stage=stage,
            adapters={"default": LORA | options},
            **trainer,
        )
    yield Case(
        "trainer-z2-lora-two-adapters",
        "Two named adapters, both trained.",
        adapters={"default": LORA, "second": dict(LORA, r=2, target_modules=["q_proj", "up_proj"])},
        **trainer,
    )
    yield Case(
        "trainer-z3-lora-gpt2",
        "LoRA on Conv1D layers, with trained biases.",
        GPT2,
        3,
        adapters={"default": dict(LORA, target_modules=["c_attn"], fan_in_fan_out=True, bias="lora_only")},
        **trainer,
    )
    yield Case(
        "trainer-z2-lora-bert",
        "LoRA on a classifier, whose head is saved whole.",
        BERT,
        adapters={"default": dict(LORA, target_modules=["query", "value"], task_type="SEQ_CLS")},
        **trainer,
    )
    yield Case("trainer-z3-bert", "A classifier.", BERT, 3, 3, **trainer)
    yield Case("trainer-z3-qwen3-moe", "Twelve experts, fused in memory and split on save.", QWEN3_MOE, 3, **trainer)
    yield Case("trainer-z2-llava", "Keys are renamed on save.", LLAVA, **trainer)


def old_release_cases() -> Iterator[Case]:
    for release in ("0.16.9", "0.14.4", "0.12.6", "0.9.5", "0.9.1", "0.8.3", "0.6.5"):
        for stage in (2, 3):
            yield Case(
                f"ds{release}-z{stage}",
                "An older release: tied embeddings, two groups and some frozen parameters.",
                LLAMA_TIED,
                stage,
                3,
                release=release,
                groups=NO_DECAY,
                freeze=r"layers\.0\.mlp",
            )
    yield Case(
        "ds0.14.4-z0-bf16-optimizer",
        "Stage 0 with bf16 selects BF16_Optimizer.",
        LLAMA_TIED,
        0,
        3,
        release="0.14.4",
        config=FP32_ACCUMULATION,
    )
    yield Case("ds0.14.4-z2-fp16", "fp16 with a dynamic loss scale.", precision="fp16", release="0.14.4")
    yield Case("ds0.14.4-z3-buffers", "Buffers of many kinds.", Model(WithBuffers), 3, release="0.14.4")
    yield Case(
        "ds0.16.9-z3-mics",
        "MiCS: two shards, each held by two ranks.",
        Model(Plain),
        3,
        4,
        layout="mics",
        release="0.16.9",
        zero={"mics_shard_size": 2},
    )


CASES = [*engine_cases(), *parallel_cases(), *framework_cases(), *old_release_cases()]
