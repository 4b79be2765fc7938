"""The race against `accelerate merge-weights`, on the Trainer's sharded FSDP2 checkpoint."""

import pickle
import shutil
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from . import compare, inputs, measure
from .arena import TOOL, Setup
from .measure import Contender, Race

MANY_RANKS = 1024
WEIGHTS = "pytorch_model_fsdp_0"


def write_step(step: Path, llama: inputs.Llama, ranks: int) -> None:
    """Random fp32 weights, cut along their rows. One process writes every rank's file, a chunk at a time."""
    model = llama.on_meta()
    model.config.save_pretrained(step)
    (step / "trainer_state.json").write_text('{"global_step": 10}')
    (step / WEIGHTS).mkdir()
    properties = dcp.TensorProperties(torch.float32)
    table = dcp.Metadata({}, planner_data={}, storage_data={})
    for name, parameter in model.named_parameters():
        table.state_dict_metadata[f"model.{name}"] = dcp.TensorStorageMetadata(properties, parameter.shape, [])
        table.planner_data[f"model.{name}"] = ("model", name)

    torch.manual_seed(0)
    for rank in range(ranks):
        with (step / WEIGHTS / f"__{rank}_0.distcp").open("wb") as file:
            for key, entry in table.state_dict_metadata.items():
                length = -(-entry.size[0] // ranks)
                if not (rows := range(entry.size[0])[rank * length : (rank + 1) * length]):
                    continue
                chunk, start = torch.empty(len(rows), *entry.size[1:]).uniform_(-0.05, 0.05), file.tell()
                torch.save(chunk, file)
                offsets = torch.Size([rows.start, *[0] * (chunk.dim() - 1)])
                place = _StorageInfo(Path(file.name).name, start, file.tell() - start)
                table.storage_data[dcp.MetadataIndex(key, offsets, rank)] = place
                entry.chunks.append(dcp.ChunkStorageMetadata(offsets, chunk.shape))
    (step / WEIGHTS / ".metadata").write_bytes(pickle.dumps(table))


def race(setup: Setup) -> Race:
    step, out = setup.folder / "checkpoint-10", setup.output
    write_step(step, setup.llama, setup.ranks)
    peer = Contender("accelerate merge-weights", ["-m", "accelerate.commands.merge", step / WEIGHTS, out], out)
    tools = [
        Contender("zero2hf", [*TOOL, step, out], out),
        Contender("zero2hf --raw", [*TOOL, step, out, "--raw"], out),
    ]
    with compare.Agreement(setup.folder / "kept") as agreement:
        measure.take_turns([peer, *tools], step, setup.repeat, agreement.check)
    shutil.rmtree(step)

    write_step(step, setup.llama, MANY_RANKS)
    many = Contender(f"zero2hf, from {MANY_RANKS:,} ranks", [*TOOL, step, out], out)
    measure.take_turns([many], step, setup.repeat)
    remark = "\n".join(f"- {tool.name} is {peer.median / tool.median:.2f} times as fast as the peer." for tool in tools)
    title = f"fsdp: {setup.ranks} ranks, {setup.llama.parameters / 1e9:.2g}B, written in fp32"
    return Race(title, [peer, *tools, many], peer, remark)
