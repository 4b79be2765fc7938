"""The largest runs: plans for checkpoints that no disk here holds, and a real conversion in little memory."""

import os
import re
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, DeepseekV3Config, LlamaConfig, PretrainedConfig

from . import measure
from .arena import PEERS, TOOL
from .inputs import Llama
from .many_ranks import LIMITED
from .measure import BenchmarkError, Contender, Race
from .zero_files import STEP, ZeroFiles, placeholders

LLAMA_405B = LlamaConfig(
    vocab_size=128_256,
    hidden_size=16_384,
    intermediate_size=53_248,
    num_hidden_layers=126,
    num_attention_heads=128,
    num_key_value_heads=8,
    architectures=["LlamaForCausalLM"],
)
DEEPSEEK_V3 = DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"])  # the defaults are the 671B model
GPUS = 8
MEMORY_CAP = 10**9
# A dry run writes nothing, but asks for room unless the file system reports no size.
NOWHERE = Path("/proc/zero2hf-dry-run")


def _unfused(model: torch.nn.Module) -> Iterator[tuple[str, torch.Size]]:
    """The parameters, with a module for each expert as the model's own code has."""
    for name, parameter in model.named_parameters():
        if not (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
            yield name, parameter.shape
            continue
        experts, rows, columns = parameter.shape
        parts = match[2].split("_")
        for expert in range(experts):
            for part in parts:
                yield f"{match[1]}.{expert}.{part}_proj.weight", torch.Size((rows // len(parts), columns))


def write_sparse(step: Path, config: PretrainedConfig, ranks: int, linked: bool) -> ZeroFiles:
    """Masters and moments are holes. If `linked`, the model files of later nodes are hard links to the first's."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    files = ZeroFiles.in_trainer_step(step, model.config, 3, ranks, dict(_unfused(model)), GPUS)
    flat, *moments = (torch.empty(files.share) for _ in range(3))  # never touched, so they take no memory
    with torch.serialization.skip_data():
        for rank in range(ranks):
            files.save_optimizer(rank, flat, tuple(moments))
    saved = model.state_dict()
    buffers = {name: torch.zeros(buffer.shape) for name, buffer in model.named_buffers() if name in saved}
    module, keys = placeholders(files.shapes) | buffers, {"buffer_names": list(buffers)}
    for rank in range(ranks):
        if not linked:
            files.save_model(rank, module, **keys)
        elif rank < GPUS:
            with files.model_path(rank).open("wb") as stream:
                files.save_model(rank, module, stream, **keys)
        else:
            os.link(files.model_path(rank % GPUS), files.model_path(rank))
    return files


def plans(folder: Path, repeat: int) -> Race:
    step, scratch, contenders = folder / f"checkpoint-{STEP}", folder / "scratch", []
    # DeepSeek's model files hold no weights, yet would take 41 GB if each were a file of its own.
    for name, config, ranks, linked in (("Llama", LLAMA_405B, 512, False), ("DeepSeek-V3", DEEPSEEK_V3, 2048, True)):
        files = write_sparse(step, config, ranks, linked)
        label = f"{name}: {files.total / 1e9:.0f}B parameters, {len(files.shapes):,} tensors, {ranks:,} ranks"
        contenders.append(Contender(label, [*TOOL, step, NOWHERE, "--dry-run"], scratch))
        scratch.mkdir()
        for _ in range(repeat):
            measure.run(contenders[-1], scratch)  # warming the step would read terabytes of holes
        scratch.rmdir()
        shutil.rmtree(step)
    return Race("plans: --dry-run at stage 3", contenders, contenders[0])


def write_stripped(step: Path, llama: Llama, ranks: int) -> ZeroFiles:
    model = llama.on_meta()
    files = ZeroFiles.in_trainer_step(step, model.config, 3, ranks, dict(_unfused(model)), GPUS)
    torch.manual_seed(0)
    flat = torch.empty(files.share)
    for rank in range(ranks):
        files.save_optimizer(rank, flat.uniform_(-0.05, 0.05), moments=())
    files.save_models()
    return files


def require_masters(output: Path, files: ZeroFiles) -> None:
    """Every tensor must be the masters, as torch reads them, rounded."""
    paths = (files.tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(files.ranks))
    states = (torch.load(path, "cpu", mmap=True, weights_only=True) for path in paths)
    flats = [state["optimizer_state_dict"]["fp32_flat_groups"][0] for state in states]
    shards = [safe_open(path, "pt") for path in output.glob("*.safetensors")]
    holders, start = {name: shard for shard in shards for name in shard.keys()}, 0  # noqa: SIM118
    for name, shape in files.shapes.items():
        stop = start + -(-shape.numel() // files.ranks)
        expected = torch.cat([flat[start:stop].bfloat16() for flat in flats])[: shape.numel()].view(shape)
        if name not in holders or not torch.equal(holders[name].get_tensor(name), expected):
            raise BenchmarkError(f"{output} does not hold the trained values of {name}")
        start = stop


def capped(folder: Path, llama: Llama, ranks: int, repeat: int) -> Race:
    """From a cold cache, since such a checkpoint exceeds the memory of the machines that need a cap."""
    step, output = folder / f"checkpoint-{STEP}", folder / "output"
    files = write_stripped(step, llama, ranks)
    evict = partial(measure.evict, measure.files_in(step))
    floor = Contender("I/O floor", [PEERS / "floor.py", files.tag, output], output, evict)
    tool = Contender("zero2hf", [LIMITED, "DATA", MEMORY_CAP, *TOOL, step, output], output, evict)
    measure.take_turns([floor], step, repeat)
    measure.take_turns([tool], step, repeat, lambda _: require_masters(output, files))
    title = (
        f"capped: {files.total / 1e9:.2f}B parameters without moments on {ranks} ranks, "
        f"{measure.size_of(step) / 1e9:.1f} GB of input, ulimit -d {MEMORY_CAP / 1e9:.0f} GB"
    )
    shutil.rmtree(step)
    return Race(title, [floor, tool], floor)
