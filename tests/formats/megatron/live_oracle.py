"""A rank of a real megatron-core job that reshards itself live, before and after an optimizer step."""

import json

import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state

import zero2hf
from tests.resharding.probes import outcome, record, traffic


def train(layout, chunks, tokens):
    """One forward and backward pass along the pipeline, and one step of Adam."""
    (model,) = chunks
    batch, length = tokens.shape
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    hidden = torch.empty(length, batch, model.config.hidden_size)
    if not model.pre_process:
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden.requires_grad_())
    output = model(tokens, torch.arange(length).expand(batch, length), mask)
    if model.post_process:
        torch.nn.functional.cross_entropy(output.flatten(0, 1), tokens.flatten()).backward()
    else:
        dist.send(output.detach().contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_next_rank())
        output.backward(hidden)
    if not model.pre_process:
        dist.send(hidden.grad.contiguous(), parallel_state.get_pipeline_model_parallel_prev_rank())
    if model.share_embeddings_and_output_weights and layout.pp > 1:
        dist.all_reduce(model.shared_embedding_or_output_weight().grad, group=parallel_state.get_embedding_group())
    torch.optim.Adam(model.parameters(), lr=0.05).step()


def misuse(live, chunks, config):
    """What each mistake of one process gives in this one."""
    is_culprit, outcomes = dist.get_rank() == 1, {}
    layer = chunks[0].decoder.layers[0]
    for name, parameter, spoiled in (
        ("diverged", layer.input_layernorm.weight, lambda values: values + 1),
        ("nan", layer.mlp.linear_fc2.weight, lambda values: values / 0),
        ("offloaded", layer.mlp.linear_fc2.weight, lambda values: values.clone()),
        ("reshaped", layer.mlp.linear_fc2.weight, lambda values: values[1:]),
    ):
        good = parameter.data
        if is_culprit:
            parameter.data = spoiled(good)
        if is_culprit and name == "offloaded":
            parameter.data.untyped_storage().resize_(0)
        outcomes[name] = outcome(live.shard)
        parameter.data = good
    outcomes["mixed"] = outcome(live.shard if is_culprit else live.weights)
    outcomes["layout"] = outcome(lambda: zero2hf.LiveResharding(chunks, config, tp=3))
    outcomes["model"] = outcome(lambda: zero2hf.LiveResharding(layer if is_culprit else chunks, config))
    wrong = transformers.AutoConfig.from_pretrained(config, rms_norm_eps=0.5)
    outcomes["config"] = outcome(lambda: zero2hf.LiveResharding(chunks, wrong))
    small = transformers.AutoConfig.from_pretrained(config, vocab_size=20)
    outcomes["vocabulary"] = outcome(lambda: zero2hf.LiveResharding(chunks, small))
    for _ in live.weights():  # the others must still get everything, and the next pass must be in step
        if is_culprit:
            break
    return outcomes


def work(layout, chunks, folder, config, inference, trains):
    # So small a bucket that a pass takes many rounds, and tensors span them.
    with zero2hf.LiveResharding(chunks, config, bucket_size=4096, **inference) as live:
        record(live, folder, "before")
        traffic(live, [each.data for chunk in chunks for each in chunk.parameters()], folder)
        if trains:
            (folder / f"misuse_{dist.get_rank()}.json").write_text(json.dumps(misuse(live, chunks, config)))
            train(layout, chunks, torch.load(folder / "tokens.pt"))
            record(live, folder, "after")
