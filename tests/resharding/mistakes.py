"""What each mistake of one process gives in every process, and the ways in which engines may name their tensors."""

from contextlib import contextmanager, nullcontext
from functools import partial

import peft
import torch
import torch.distributed as dist
from peft.helpers import rescale_adapter_scale

import zero2hf
from tests.resharding.probes import engine_for, outcome

DOWN = "model.layers.1.mlp.down_proj.weight"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _is_culprit():
    return dist.get_rank() == 1


def _freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def _without(tensors, *names):
    return {name: each for name, each in tensors.items() if name not in names}


def _into(live, engine, spoil=lambda engine: engine):
    """A failed pass must have touched nothing."""
    engine = engine_for(engine)
    message = outcome(partial(live.into, spoil(dict(engine)) if _is_culprit() else engine))
    return message if all(each.isnan().all() for each in engine.values()) else f"written, and {message}"


@contextmanager
def _changed(tensor, change):
    before = tensor.clone()
    if _is_culprit():
        change(tensor)
    yield
    tensor.untyped_storage().resize_(max(tensor.untyped_storage().nbytes(), before.nbytes))
    tensor.copy_(before)


def _swap_two(tensor):
    tensor[0, :2] = tensor[0, :2].flip(0)


def _of_destinations(job):
    local = job.local()[DOWN]
    with zero2hf.LiveResharding(job.model, tp=2, dtype="fp16") as live:
        good = dict(live.shard())
        spoils = {
            "shape": lambda engine: engine | {DOWN: engine[DOWN][1:]},
            "dtype": lambda engine: engine | {DOWN: engine[DOWN].float()},
            "device": lambda engine: engine | {DOWN: engine[DOWN].to("meta")},
            "partitioned": lambda engine: engine | {DOWN: torch.empty(0, dtype=torch.float16)},
            "freed": lambda engine: engine | {DOWN: _freed(engine[DOWN].clone())},
            "missing": lambda engine: _without(engine, DOWN),
            "stale": lambda engine: engine | {"adapter.weight": torch.ones(2)},
            "aliased": lambda engine: engine | {DOWN: engine[DOWN.replace("1", "0")]},
            "expanded": lambda engine: engine | {DOWN: engine[DOWN][:1].expand_as(engine[DOWN])},
            "overlapping": lambda engine: engine | {DOWN: engine[DOWN].as_strided(engine[DOWN].shape, (1, 1))},
            "sparse": lambda engine: engine | {DOWN: engine[DOWN].to_sparse()},
            "twice": lambda engine: [*engine.items(), (DOWN, engine[DOWN].clone())],
            "no pairs": lambda engine: engine.values(),
        }
        outcomes = {name: _into(live, good, spoil) for name, spoil in spoils.items()}
        changes = {
            "swapped": _swap_two,
            "nan": lambda tensor: tensor[-1, -1].fill_(torch.nan),
            "overflow": lambda tensor: tensor[-1, -1].fill_(-1e6),
            "offloaded": _freed,
        }
        for name, change in changes.items():
            with _changed(local, change):
                outcomes[name] = _into(live, good)
        outcomes["no such device"] = outcome(partial(live.weights, "cuda:99" if _is_culprit() else "cpu"))
        outcomes["mixed"] = outcome(live.weights if _is_culprit() else partial(live.into, engine_for(good)))

        # As vLLM's named_parameters(): no scales, and tied weights under their first name.
        engine = engine_for({name: each for name, each in good.items() if each.ndim})
        engine[EMBEDDING] = engine.pop(HEAD)
        with torch.inference_mode():
            engine = {name: each.clone() for name, each in engine.items()}
        live.into(engine)
        apart = engine_for(good | {EMBEDDING: good[HEAD]})
        live.into(apart)
        outcomes["tied"] = all(
            torch.equal(each, good[HEAD]) for each in (engine[EMBEDDING], apart[EMBEDDING], apart[HEAD])
        )
    plan = partial(zero2hf.LiveResharding, job.model)
    outcomes["options"] = outcome(lambda: plan(bucket_size="1MB" if _is_culprit() else "2MB"))
    outcomes["bucket"] = outcome(lambda: plan(bucket_size=100))
    return outcomes


def _into_transformers(new_model, fsdp):
    """transformers 5 holds experts fused, and saves them apart."""
    job, engine, expected = fsdp(new_model("qwen3_moe")), new_model("qwen3_moe"), new_model("qwen3_moe").state_dict()
    for parameter in engine.parameters():
        parameter.data.zero_()
    with zero2hf.LiveResharding(job.model) as live:
        live.into(engine.named_parameters())
        return {
            "transformers": all(torch.equal(each, expected[name]) for name, each in engine.state_dict().items()),
            "itself": outcome(lambda: live.into(job.model.named_parameters())),
        }


def _of_adapters(new_model, fsdp, zero):
    model = new_model("llama", {"target_modules": ["q_proj"]})
    model.add_adapter("ref", peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    job, outcomes = fsdp(model), {}
    with zero2hf.LiveResharding(job.model, dtype="fp16") as live:
        good, alone = dict(live.weights()), fsdp(new_model("llama", {"target_modules": ["q_proj"]}))
        other = zero2hf.LiveResharding(alone.model, dtype="fp16").weights()  # which outlives what made it
        outcomes["inactive adapter"] = all(torch.equal(each, good[name]) for name, each in other)
        a, b = [each for name, each in job.local().items() if ".0.self_attn.q_proj.lora_" in name and "default" in name]
        with _changed(a, lambda each: each.fill_(1e3)), _changed(b, lambda each: each.fill_(1e3)):
            outcomes["merge overflows"] = _into(live, good)
        with model.disable_adapter() if _is_culprit() else nullcontext():
            outcomes["disabled"] = _into(live, good)
        with rescale_adapter_scale(model, 0.5 if _is_culprit() else 1):
            outcomes["rescaled"] = _into(live, good)
        model.set_adapter("ref" if _is_culprit() else "default")
        outcomes["other adapter"] = _into(live, good)

    job = zero(new_model("llama", {"target_modules": ["q_proj"]}), offload_optimizer={"device": "cpu"})
    outcomes["masters"] = outcome(lambda: zero2hf.LiveResharding(job.model))
    with zero2hf.LiveResharding(job.model, weights="module") as live:
        good, stripe = dict(live.weights()), next(job.model.parameters()).ds_tensor
        if _is_culprit():
            stripe.data = torch.empty(1, dtype=stripe.dtype)  # what DeepSpeed leaves of a stripe on NVMe
        outcomes["swapped out"] = _into(live, good)
    return outcomes


def _of_masters(new_model, zero):
    """`requires_grad` changes after the optimizer has settled which parameters have masters."""
    model = new_model("llama", {"target_modules": ["q_proj"]})
    model.add_adapter("ref", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    job = zero(model)
    job.step()

    def weights(**options):
        with zero2hf.LiveResharding(job.model, dtype="fp32", **options) as live:
            return dict(live.weights())

    def same(one, other):
        return all(torch.equal(each, other[name]) for name, each in one.items())

    trained, untrained = weights(), weights(adapter="ref")
    model.set_adapter("ref")
    switched = same(weights(), untrained)
    frozen = same(weights(adapter="default"), trained) and not same(
        weights(adapter="default", weights="module"), trained
    )
    return {"switched adapter": switched, "frozen later": frozen}


def run_all(new_model, fsdp, hsdp, zero):
    outcomes = _of_destinations(hsdp(new_model("qwen2"))) | _of_masters(new_model, zero)
    return outcomes | _into_transformers(new_model, fsdp) | _of_adapters(new_model, fsdp, zero)
