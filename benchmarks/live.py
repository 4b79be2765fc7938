"""The race of live resharding, from megatron-core at TP 2 and PP 2 to vLLM's tensors at TP 4, in four CPU processes."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import zero2hf

from .arena import Setup
from .inputs import Llama
from .measure import BenchmarkError, Contender, Race

BUCKET = 64 * 2**20  # the default
PEER, OURS, UNCHECKED = "broadcast, gather and cut", "zero2hf into()", "zero2hf into(), without checks"


def _memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _model(llama: Llama) -> tuple[torch.nn.Module, object]:
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = llama.on_meta().config
    config.num_key_value_heads = max(4, config.num_key_value_heads)  # the peer does not repeat heads
    config.num_hidden_layers += llama.layers % 2
    settings = TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        layernorm_epsilon=config.rms_norm_eps,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        tensor_model_parallel_size=2,
        pipeline_model_parallel_size=2,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    stage = parallel_state.get_pipeline_model_parallel_rank()
    spec, ends = get_gpt_layer_local_spec(normalization="RMSNorm"), {"pre_process": not stage, "post_process": stage}
    model = GPTModel(settings, spec, config.vocab_size, 2048, position_embedding_type="rope", **ends).bfloat16()
    for parameter in model.parameters():
        torch.manual_seed(dist.get_rank() if parameter.ndim > 1 else stage)
        parameter.data.uniform_(-0.05, 0.05)
    return model, config


def _process(_: object, llama: Llama, repeat: int, results: Path) -> None:
    from .peers.broadcast_gather import BroadcastGather

    torch.set_num_threads(1)
    model, config = _model(llama)
    contenders = {
        PEER: BroadcastGather(model),
        OURS: zero2hf.LiveResharding(model, config, tp=4, quiet=True),
        UNCHECKED: zero2hf.LiveResharding(model, config, tp=4, quiet=True, check_replicas=False, allow_nonfinite=True),
    }
    expected = {name: tensor for name, tensor in contenders[OURS].shard() if tensor.ndim}
    engine = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    figures = []
    for turn in range(repeat + 1):  # the first is not timed
        for name, contender in contenders.items():
            for tensor in engine.values():
                tensor.zero_()
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            dist.barrier()
            start, resident, received = time.perf_counter(), _memory("VmRSS"), contender.bytes_received
            contender.into(engine)
            dist.barrier()
            own = [time.perf_counter() - start, _memory("VmHWM") - resident, contender.bytes_received - received]
            dist.all_gather_object(everyone := [None] * dist.get_world_size(), own)
            seconds, extra, nbytes = zip(*everyone, strict=True)
            figures += [(name, max(seconds), max(extra), sum(nbytes))] if turn else []
            if not turn and not all(torch.equal(engine[key], tensor) for key, tensor in expected.items()):
                raise BenchmarkError(f"{name} gives other tensors than shard().")
    if dist.get_rank() == 0:
        results.write_text(json.dumps(figures))


def race(setup: Setup) -> Race:
    """The processes are forked from a new one, which has not computed with several threads."""
    results, llama = setup.folder / "figures.json", setup.llama
    arguments = [sys.executable, "-m", __name__, llama.hidden, llama.layers, llama.vocabulary, setup.repeat, results]
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, cwd=Path(__file__).parents[1])
    if done.returncode:
        raise BenchmarkError(f"The live job failed:\n{done.stderr[-3000:]}")
    contenders, received = {name: Contender(name, (), setup.output) for name in (PEER, OURS, UNCHECKED)}, {}
    for name, seconds, extra, nbytes in json.loads(results.read_text()):
        contenders[name].seconds.append(seconds)
        contenders[name].peak_rss, received[name] = max(contenders[name].peak_rss, extra), nbytes
    peer, ours = contenders[PEER], contenders[OURS]
    remark = (
        f"- Times are of one pass. Memory is what it adds to a process: {ours.peak_rss / BUCKET:.2f} buckets.\n"
        f"- {OURS} is {peer.median / ours.median:.2f} times as fast as the peer.\n"
        f"- Its processes receive {received[OURS] / 1e6:,.0f} MB in all, and the peer's {received[PEER] / 1e6:,.0f} MB."
    )
    return Race(
        f"live: TP 2 and PP 2 to TP 4, {llama.parameters / 1e9:.2g}B in bf16", [*contenders.values()], peer, remark
    )


if __name__ == "__main__":
    from tests.corpus.megatron_generator import cpu  # megatron-core assumes a GPU
    from tests.corpus.megatron_generator.case import Case

    *sizes, repeat = map(int, sys.argv[1:-1])
    layout = Case("the live race", model=None, format="torch", special="", tp=2, pp=2)
    cpu.launch(layout, _process, Llama(*sizes), repeat, Path(sys.argv[-1]))
