"""Builds, loads and runs one rank's part of a Megatron model."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from .arguments import training_args, transformer_config
from .case import Case, StateDict


def build_llava(case: Case, config: TransformerConfig, first: bool, last: bool) -> Any:
    from megatron.core.models.multimodal.llava_model import LLaVAModel
    from megatron.core.models.vision.clip_vit_model import CLIPViTModel
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    # Without Transformer Engine the tower's default norm class rejects its own arguments.
    defaults = CLIPViTModel.__init__.__defaults__
    CLIPViTModel.__init__.__defaults__ = (WrappedTorchNorm, WrappedTorchNorm, *defaults[2:])
    shared = {
        "tensor_model_parallel_size": case.tp,
        "use_cpu_initialization": True,
        "params_dtype": config.params_dtype,
        "num_attention_heads": 2,
    }
    tower = TransformerConfig(num_layers=2, hidden_size=16, ffn_hidden_size=24, **shared)
    tower.vision_model_type = "clip"
    projector = TransformerConfig(num_layers=1, hidden_size=config.hidden_size, ffn_hidden_size=20, **shared)
    args = training_args(case)
    return LLaVAModel(
        language_transformer_config=config,
        language_transformer_layer_spec=get_gpt_layer_local_spec(normalization="RMSNorm"),
        language_vocab_size=args.padded_vocab_size,
        language_max_sequence_length=args.max_position_embeddings,
        language_position_embedding_type="rope",
        language_rotary_base=args.rotary_base,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        vision_transformer_config=tower,
        vision_transformer_layer_spec=get_gpt_layer_local_spec(),
        drop_vision_class_token=True,
        vision_projection_config=projector,
        vision_projection_layer_spec=get_gpt_layer_local_spec().submodules.mlp.submodules,
        parallel_output=False,
        pre_process=first,
        post_process=last,
        add_encoder=first,
        img_h=8,
        img_w=8,
        patch_dim=4,
    )


def build(case: Case, dtype: torch.dtype, vocab: int | None = None) -> list[Any]:
    """This rank's model chunks: one, or one per virtual pipeline stage."""
    args, config = training_args(case), transformer_config(case, dtype)
    chunks = []
    for chunk in range(case.vpp or 1):
        position = chunk * case.pp + parallel_state.get_pipeline_model_parallel_rank()
        first, last = position == 0, position == case.pp * (case.vpp or 1) - 1
        if case.llava:
            chunks.append(build_llava(case, config, first, last))
            continue
        vp_stage = chunk if case.vpp else None
        spec = get_gpt_decoder_block_spec(config, False, normalization=args.normalization, vp_stage=vp_stage)
        for layer in spec.layer_specs:
            if case.te_names and has_experts(layer):
                layer.submodules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        chunks.append(
            GPTModel(
                config,
                spec,
                vocab_size=vocab or args.padded_vocab_size,
                max_sequence_length=args.max_position_embeddings,
                pre_process=first,
                post_process=last,
                parallel_output=False,
                share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
                position_embedding_type=args.position_embedding_type,
                rotary_base=args.rotary_base,
                rope_scaling=args.use_rope_scaling,
                rope_scaling_factor=args.rope_scaling_factor,
                vp_stage=vp_stage,
            )
        )
    return [chunk.to(dtype).eval() for chunk in chunks]


def has_experts(layer_spec: Any) -> bool:
    return "MoELayer" in repr(layer_spec.submodules.mlp)


def chunk_keys(chunks: Sequence[Any]) -> list[str]:
    return ["model"] if len(chunks) == 1 else [f"model{i}" for i in range(len(chunks))]


def sharding_metadata() -> StateDict:
    return {
        "singleton_local_shards": False,
        "chained_optim_avoid_prefix": True,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }


def sharded(chunks: Sequence[Any]) -> StateDict:
    return {
        key: chunk.sharded_state_dict(metadata=sharding_metadata())
        for key, chunk in zip(chunk_keys(chunks), chunks, strict=True)
    }


def load_dist(chunks: Sequence[Any], folder: Path) -> None:
    state = dist_checkpointing.load(sharded(chunks), str(folder))
    for key, chunk in zip(chunk_keys(chunks), chunks, strict=True):
        chunk.load_state_dict(state[key])


def forward(case: Case, chunks: Sequence[Any], tokens: torch.Tensor) -> torch.Tensor | None:
    """Pass one batch along the pipeline; the last stage returns the logits."""
    batch, length = tokens.shape
    positions = torch.arange(length).expand(batch, length)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for chunk in chunks:
        model = chunk.language_model if case.llava else chunk
        if not model.pre_process:
            hidden = torch.empty(length, batch, model.config.hidden_size)
            dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        with torch.no_grad():
            output: torch.Tensor = model(tokens, positions, mask)
        if model.post_process:
            return output
        dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None
