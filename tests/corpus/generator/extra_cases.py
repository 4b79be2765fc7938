"""The cases of `zero-extra.tar.xz`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .case import STEPS, Case
from .cases import AUTOEP, AUTOTP, CLIENT_OPTIMIZER, LORA, NO_DECAY, ONE_LORA, PART_FROZEN
from .models import (
    DECODER,
    GPT2,
    GPT_NEOX,
    GPT_OSS,
    LLAMA,
    LLAMA_TIED,
    LLAVA,
    MIXTRAL,
    PHI3,
    QWEN2,
    QWEN3_MOE,
    Model,
    Options,
)

RESIZED = 72
EXPERT_PARAMETERS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
EXPERT_MODULES = ["w1", "w2", "w3"]
FOUR_EXPERTS = replace(QWEN3_MOE, config=dict(QWEN3_MOE.config, num_experts=4, num_experts_per_tok=2))


def lora(**options: Any) -> dict[str, Options]:
    return {"default": LORA | options}


def adapted(layout: str, stage: int, name: str, special: str, model: Model = LLAMA, **fields: Any) -> Case:
    start = f"z{stage}" if layout == "engine" else f"{layout}-z{stage}"
    return Case(f"{start}-{name}", special, model, stage, layout=layout, **fields)


def expert_lora_cases() -> Iterator[Case]:
    fused = lora(target_modules=["q_proj"], target_parameters=EXPERT_PARAMETERS)
    special = "target_parameters on both fused expert tensors"
    yield adapted("trainer", 2, "lora-experts-mixtral", f"{special}.", MIXTRAL, adapters=fused)
    yield adapted("m4", 2, "lora-experts-qwen3-moe", f"{special}.", FOUR_EXPERTS, adapters=fused)
    yield adapted("engine", 3, "lora-experts-mixtral", f"{special}.", MIXTRAL, adapters=fused)
    yield adapted("trainer", 2, "lora-experts-gpt-oss", f"{special}, stored as (in, out).", GPT_OSS, adapters=fused)
    yield adapted(
        "trainer",
        2,
        "lora-mixtral-w123",
        "PEFT turns target_modules w1, w2 and w3 into target_parameters.",
        MIXTRAL,
        adapters=lora(target_modules=EXPERT_MODULES),
    )


def lora_variant_cases() -> Iterator[Case]:
    yield adapted(
        "trainer",
        3,
        "lora-lora-bias",
        "lora_bias, on layers that have a bias.",
        QWEN2,
        adapters=lora(lora_bias=True),
    )
    yield adapted("trainer", 2, "lora-bias-all", "Every bias is trained.", QWEN2, adapters=lora(bias="all"))
    yield adapted("m4", 3, "lora-bias-all", "Every bias is trained.", QWEN2, adapters=lora(bias="all"), inject=True)
    tokens = lora(trainable_token_indices=list(range(61, 4, -7)))
    yield adapted("trainer", 2, "lora-tokens", "trainable_token_indices.", adapters=tokens)
    yield adapted(
        "trainer",
        2,
        "lora-tokens-tied",
        "trainable_token_indices on a tied model.",
        LLAMA_TIED,
        adapters=tokens,
    )
    yield adapted(
        "engine",
        3,
        "lora-tokens-tied",
        "trainable_token_indices on a tied model.",
        LLAMA_TIED,
        adapters=tokens,
    )
    conv = {"target_modules": r".*(patch_embedding|language_model.*q_proj)", "task_type": None}
    for layout, stage in (("trainer", 2), ("engine", 3)):
        yield adapted(layout, stage, "lora-conv2d", "LoRA on a Conv2d.", LLAVA, adapters=lora(**conv))
    yield adapted("m4", 2, "dora-conv2d", "DoRA on a Conv2d.", LLAVA, adapters=lora(**conv, use_dora=True))
    yield adapted(
        "trainer",
        2,
        "dora-gpt2",
        "DoRA on Conv1D layers, square and not.",
        GPT2,
        adapters=lora(target_modules=["c_attn", "c_proj"], fan_in_fan_out=True, use_dora=True),
    )
    embedding = {"target_modules": ["embed_tokens", "q_proj"]}
    yield adapted("trainer", 2, "dora-embedding", "DoRA on the embedding.", adapters=lora(**embedding, use_dora=True))
    for layout, stage in (("trainer", 3), ("m4", 2)):
        yield adapted(
            layout,
            stage,
            "lora-embedding-tied",
            "LoRA on an embedding that the head shares. PEFT's merge changes the head too, and so the logits.",
            LLAMA_TIED,
            adapters=lora(**embedding),
        )
        yield adapted(
            layout,
            stage,
            "lora-head-tied",
            "modules_to_save holds the head of a tied model.",
            LLAMA_TIED,
            adapters=lora(modules_to_save=["lm_head"]),
        )
    for method in ("pissa", "olora"):
        for layout in ("trainer", "m4"):
            yield adapted(
                layout,
                2,
                f"lora-{method}",
                "The initialisation changed the frozen weights; `base/` has the originals.",
                adapters=lora(init_lora_weights=method),
                keep_base=True,
            )


def partly_trained_cases() -> Iterator[Case]:
    yield adapted(
        "trainer",
        3,
        "lora-unfrozen",
        "Some base weights are trained too, one of them under an adapter.",
        adapters=ONE_LORA,
        unfreeze=r"norm|layers\.1\.self_attn\.q_proj\.base_layer",
    )
    for stage in (2, 3):
        yield adapted(
            "trainer",
            stage,
            "lora-frozen-a",
            "lora_A is frozen, so DeepSpeed's files leave it out.",
            adapters=ONE_LORA,
            freeze="lora_A",
        )
    yield adapted(
        "trainer",
        2,
        "lora-resized",
        "The vocabulary grew, and the embeddings are frozen: the new rows are only in Trainer's adapter file.",
        adapters=ONE_LORA,
        vocab=RESIZED,
    )
    yield adapted(
        "trainer",
        3,
        "lora-resized-saved",
        "The vocabulary grew, and modules_to_save holds both embeddings.",
        adapters=lora(modules_to_save=["embed_tokens", "lm_head"]),
        vocab=RESIZED,
    )
    yield adapted("engine", 3, "resized", "The vocabulary grew, and the only config is the base's.", vocab=RESIZED)


def other_method_cases() -> Iterator[Case]:
    targets = {"target_modules": ["q_proj", "v_proj"]}
    prompt = {"num_virtual_tokens": 3}
    schedule = {"total_step": STEPS, "tinit": 0, "tfinal": 1}
    for name, stage, special, config_class, options in (
        (
            "ia3",
            3,
            "IA3.",
            "IA3Config",
            {"target_modules": ["k_proj", "v_proj", "down_proj"], "feedforward_modules": ["down_proj"]},
        ),
        (
            "adalora",
            2,
            "AdaLoRA with the rank_pattern that its allocator chose. "
            "The masters still hold the dropped ranks; `expected/` is without them.",
            "AdaLoraConfig",
            targets | schedule | {"init_r": 4, "target_r": 2, "lora_alpha": 6},
        ),
        ("vera", 2, "VeRA, whose projections are shared buffers.", "VeraConfig", targets | {"r": 3}),
        ("lokr", 3, "LoKr.", "LoKrConfig", targets | {"r": 1, "alpha": 2}),
        ("prompt-tuning", 2, "Prompt tuning.", "PromptTuningConfig", prompt),
        ("prefix-tuning", 2, "Prefix tuning.", "PrefixTuningConfig", prompt),
        (
            "prefix-projection",
            2,
            "Prefix tuning with a projection; the adapter file holds its output.",
            "PrefixTuningConfig",
            prompt | {"prefix_projection": True, "encoder_hidden_size": 5},
        ),
        (
            "p-tuning",
            2,
            "P-tuning; the adapter file holds the encoder's output.",
            "PromptEncoderConfig",
            prompt | {"encoder_hidden_size": 5},
        ),
    ):
        yield adapted(
            "trainer",
            stage,
            name,
            special,
            adapter_class=config_class,
            precision="fp32" if name == "vera" else "bf16",  # DeepSpeed does not cast VeRA's buffers
            adapters={"default": options | {"task_type": "CAUSAL_LM"}},
        )


def transformers_4_cases() -> Iterator[Case]:
    llama = replace(LLAMA, config=dict(DECODER, rope_theta=50.0))
    old = {"transformers": "4.57"}
    for name, special, model in (
        ("llama", "The config has rope_theta, with a value that is not the default.", llama),
        ("mixtral", "Experts are separate modules in memory.", MIXTRAL),
        ("qwen3-moe", "Twelve experts, separate modules in memory.", QWEN3_MOE),
        ("llava", "The vision tower has `vision_model.` in its names.", LLAVA),
        ("gpt-neox", "The head is `embed_out` in memory.", GPT_NEOX),
    ):
        yield Case(f"tf4.57-{name}", special, model, 3, layout="trainer", **old)
    special = "LoRA on attention and on each expert's own layers"
    targets = {"target_modules": ["q_proj", "v_proj", *EXPERT_MODULES]}
    yield Case("tf4.57-m4-mixtral-lora", f"{special}.", MIXTRAL, layout="m4", adapters=lora(**targets), **old)
    # The norm fills Trainer's group without weight decay; its scheduler fails if DeepSpeed drops that group.
    yield Case(
        "tf4.57-mixtral-lora",
        f"{special}, with a trained copy of the final norm.",
        MIXTRAL,
        layout="trainer",
        adapters=lora(**targets, modules_to_save=["model.norm"]),
        **old,
    )


def layout_cases() -> Iterator[Case]:
    offload = {"device": "nvme", "nvme_path": "swap", "buffer_count": 6}
    yield Case(
        "z3-nvme",
        "Masters of the larger sub-groups are in swap files; the others are in the optimizer files.",
        stage=3,
        layout="nvme",
        groups=NO_DECAY,
        zero={"offload_optimizer": offload, "sub_group_size": 700},
        config=CLIENT_OPTIMIZER | {"aio": {"block_size": 1024}},
    )
    yield Case(
        "z0-fp16-flat",
        "FusedAdam without ZeRO keeps one flat master for each group.",
        LLAMA_TIED,
        0,
        precision="fp16",
        groups=NO_DECAY,
        freeze=r"layers\.0\.mlp",
        fused_adam=True,
    )
    yield adapted("trainer", 0, "lora-tied", "LoRA on a tied model without ZeRO.", LLAMA_TIED, adapters=ONE_LORA)
    autotp = {"layout": "autotp", "config": AUTOTP}
    phi3 = AUTOTP | {"tensor_parallel": {"autotp_size": 2, "preset_model": "phi3"}}
    equal_thirds = replace(PHI3, config=dict(PHI3.config, num_key_value_heads=4))  # as the preset requires
    yield Case("autotp-z2-phi3", "AutoTP with fused projections.", equal_thirds, layout="autotp", config=phi3)
    yield Case("autotp-z1-qwen2", "AutoTP with biases.", QWEN2, 1, 4, **autotp)
    for name, model in (("llama", LLAMA), ("phi3", PHI3)):
        yield Case(
            f"ds0.16.9-autotp-{name}",
            "AutoTP from a release that records no split axes.",
            model,
            1,
            release="0.16.9",
            **autotp,
        )
    presets = {"expert_parallel": AUTOEP["expert_parallel"] | {"preset_model": "qwen3_moe"}}
    yield Case(
        "autoep-z2-qwen3-moe",
        "AutoEP on Qwen3-MoE; the truth holds all four experts.",
        FOUR_EXPERTS,
        2,
        layout="autoep",
        config=AUTOEP | presets,
    )


def qlora_cases() -> Iterator[Case]:
    model = replace(LLAMA, config=dict(DECODER, intermediate_size=32))
    for layout, stage, storage in (
        ("trainer", 2, "uint8"),
        ("trainer", 3, "bfloat16"),
        ("m4", 2, "uint8"),
        ("engine", 3, "bfloat16"),
    ):
        yield adapted(
            layout,
            stage,
            f"qlora-{storage}",
            f"QLoRA with NF4 codes stored as {storage}. `base/` and `expected/` are unquantised.",
            model,
            adapters=ONE_LORA,
            quant_storage=storage,
            keep_base=True,
        )


def wrapper_cases() -> Iterator[Case]:
    special = "TRL's value head; its state dict has no `pretrained_model.` prefix"
    yield adapted("value-head", 2, "frozen", f"{special}. Some parameters are frozen.", freeze=PART_FROZEN)
    yield adapted("value-head", 3, "tied", f"{special}. The embeddings are tied.", LLAMA_TIED)
    yield adapted(
        "value-head",
        2,
        "lora",
        "TRL's value head on a PEFT model; its state dict holds only the head.",
        adapters=ONE_LORA,
    )
    save = {
        "tag": f"iter_{STEPS}.pth",
        "save_latest": False,
        "client_state": {"meta": {"iter": STEPS, "cfg": "llm_name_or_path = 'base'\n"}},
    }
    special = "xtuner's names and tag, imitated with a plain engine"
    yield adapted("xtuner", 3, "full", f"{special}; the frozen visual encoder is inside.", save=save)
    yield adapted(
        "xtuner",
        2,
        "lora",
        f"{special}; LoRA inside `llm.`. The frozen visual encoder is in the truth alone.",
        adapters=ONE_LORA,
        save=save | {"exclude_frozen_parameters": True},
    )


CASES = [
    *expert_lora_cases(),
    *lora_variant_cases(),
    *partly_trained_cases(),
    *other_method_cases(),
    *transformers_4_cases(),
    *layout_cases(),
    *qlora_cases(),
    *wrapper_cases(),
]
