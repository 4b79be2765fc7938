"""Tiny models of diffusers, and an input for each."""

import diffusers
import torch

SETTINGS = {
    "WanTransformer3DModel": {"num_attention_heads": 1, "attention_head_dim": 12, "num_layers": 2, "ffn_dim": 6}
    | {"in_channels": 2, "out_channels": 2, "text_dim": 4, "freq_dim": 4, "rope_max_seq_len": 8},
    "CogVideoXTransformer3DModel": {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
    | {"in_channels": 2, "out_channels": 2, "time_embed_dim": 4, "text_embed_dim": 4, "max_text_seq_length": 3}
    | {"sample_width": 4, "sample_height": 4, "sample_frames": 5},
    "FluxTransformer2DModel": {"num_attention_heads": 2, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}
    | {"num_layers": 1, "num_single_layers": 1, "in_channels": 2, "joint_attention_dim": 4, "pooled_projection_dim": 4},
    "UNet2DConditionModel": {"block_out_channels": (4, 8), "norm_num_groups": 2, "attention_head_dim": 2}
    | {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "layers_per_block": 1, "cross_attention_dim": 4}
    | {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "in_channels": 2, "out_channels": 2},
    "AutoencoderKL": {"block_out_channels": (4,), "norm_num_groups": 2, "latent_channels": 2},
}
WAN, COGVIDEOX, FLUX, UNET, VAE = SETTINGS
_LATENTS = {WAN: (1, 2, 2, 4, 4), COGVIDEOX: (1, 2, 2, 4, 4), FLUX: (1, 4, 2), UNET: (1, 2, 4, 4)}


def build(name, seed=0):
    torch.manual_seed(seed)
    return getattr(diffusers, name)(**SETTINGS[name])


def denoise(model, name, dtype):
    generator = torch.Generator().manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    inputs = {"encoder_hidden_states": noise(1, 3, 4), "timestep": torch.ones(1, dtype=dtype)}
    if name == FLUX:
        inputs |= {"pooled_projections": noise(1, 4), "img_ids": noise(4, 3), "txt_ids": noise(3, 3)}
    return model(noise(*_LATENTS[name]), **inputs).sample
