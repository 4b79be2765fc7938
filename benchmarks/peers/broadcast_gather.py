"""Live resharding as RL frameworks do it: broadcast each parameter across stages, gather it whole, and cut it again."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state

_NAMES = {
    "embedding.word_embeddings": "model.embed_tokens",
    "output_layer": "lm_head",
    "decoder.final_layernorm": "model.norm",
    "decoder.": "model.",
    "self_attention.linear_qkv": "self_attn.qkv_proj",
    "self_attention.linear_proj": "self_attn.o_proj",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "linear_fc1": "gate_up_proj",
    "linear_fc2": "down_proj",
}


class BroadcastGather:
    """From a Llama in megatron-core to vLLM's tensors over all processes. It checks nothing."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.config, self.own = model.config, {}
        self.tp, self.pp = (
            parallel_state.get_tensor_model_parallel_group(),
            parallel_state.get_pipeline_model_parallel_group(),
        )
        for name, parameter in model.named_parameters():
            if name.startswith("decoder.layers."):
                _, _, index, rest = name.split(".", 3)
                name = f"decoder.layers.{model.decoder.layers[int(index)].layer_number - 1}.{rest}"
            for old, new in _NAMES.items():
                name = name.replace(old, new)
            self.own[name] = parameter.data
        self.stages = [None] * self.pp.size()
        shapes = {name: tensor.shape for name, tensor in self.own.items()}
        dist.all_gather_object(self.stages, (dist.get_rank(), shapes), self.pp)
        self.bytes_received = 0

    def _parts(self, name: str, gathered: torch.Tensor) -> tuple[list[torch.Tensor], int]:
        """The whole Hugging Face tensors, and the axis on which they are cut."""
        hidden = self.config.hidden_size
        if "o_proj" in name or "down_proj" in name:
            return [torch.cat(list(gathered), 1)], 1
        if "gate_up" in name:
            return [half.reshape(-1, hidden) for half in gathered.chunk(2, 1)], 0
        if "qkv" in name:
            groups, size = self.config.num_query_groups, self.config.kv_channels
            sizes = [self.config.num_attention_heads // groups * size, size, size]
            return [part.reshape(-1, hidden) for part in gathered.view(groups, -1, hidden).split(sizes, 1)], 0
        return [gathered.view(-1, hidden)], 0

    def into(self, engine: dict[str, torch.Tensor]) -> None:
        for owner, shapes in self.stages:
            for name, shape in shapes.items():
                part = self.own[name] if name in self.own else torch.empty(shape, dtype=engine[name].dtype)
                dist.broadcast(part, owner, self.pp)
                self.bytes_received += part.nbytes * (name not in self.own)
                if part.ndim == 1:
                    engine[name].copy_(part)
                    continue
                gathered = part.new_empty(self.tp.size(), *shape)
                dist.all_gather_into_tensor(gathered.flatten(0, 1), part, self.tp)
                self.bytes_received += gathered.nbytes - part.nbytes
                wholes, axis = self._parts(name, gathered)
                cuts = [whole.chunk(dist.get_world_size(), axis)[dist.get_rank()] for whole in wholes]
                torch.cat(cuts, out=engine[name])
