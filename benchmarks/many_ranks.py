"""A small model with a thousand tensors on a thousand ranks, where the cost is metadata and not bytes."""

import io
import random
import shutil
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor

from . import measure
from .arena import TOOL
from .inputs import Llama
from .measure import BenchmarkError, Contender, Race
from .zero_files import STEP, ZeroFiles, placeholders

MODEL = Llama(hidden=192, layers=111, vocabulary=8000)  # 1,002 tensors
MOST, MANY, FEW = 16_384, 1024, 102
OPEN_FILES = 256
SEED = 0x5EED_0000
LIMITED = Path(__file__).with_name("limited.py")
Truth = dict[str, Mapping[str, Tensor]]  # by the name of an output file


def _by_rank(tensor: Tensor, ranks: int) -> Tensor:
    return torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % ranks)).view(ranks, -1)


def _save_with_own_seeds(saved: io.BytesIO, paths: Mapping[int, Path]) -> None:
    """Copies of a model file, each with its rank added to the seed in the pickle, and the CRC that goes with that."""

    def packed(number: int) -> bytes:
        return number.to_bytes(4, "little")

    original, pickled = saved.getvalue(), zipfile.ZipFile(saved).read("archive/data.pkl")
    (head, tail), (before, after) = original.split(pickled), pickled.split(packed(SEED))
    crc_before, crc = zlib.crc32(before), packed(zlib.crc32(pickled))
    for rank, path in paths.items():
        rest = packed(SEED + rank) + after
        path.write_bytes(head + before + rest + tail.replace(crc, packed(zlib.crc32(rest, crc_before))))


def write_step(step: Path, llama: Llama, stage: int, ranks: int, frozen: bool) -> Truth:
    """The Trainer's folder, from nodes of 8 GPUs. With `frozen` it is a LoRA run that saved its base."""
    model = llama.on_meta()
    config = model.config
    torch.manual_seed(0)
    if frozen:
        lora = LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
        model = get_peft_model(model, lora)
        lora.save_pretrained(str(step))
    values = {name: torch.empty(p.shape).uniform_(-0.05, 0.05) for name, p in model.named_parameters()}
    rounded = {name: tensor.bfloat16() for name, tensor in values.items()}
    masters = {name: values[name] for name, p in model.named_parameters() if p.requires_grad}
    base = {name: tensor for name, tensor in rounded.items() if name not in masters}

    shapes = {name: master.shape for name, master in masters.items()}
    files = ZeroFiles.in_trainer_step(step, config, stage, ranks, shapes, gpus=8)
    if stage == 3:
        flats = torch.cat([_by_rank(master, ranks) for master in masters.values()], 1)
    else:
        flats = _by_rank(torch.cat([master.flatten() for master in masters.values()]), 2 * ranks).view(ranks, -1)
    for rank in range(ranks):
        files.save_optimizer(rank, flats[rank].clone())

    module = placeholders(values) if stage == 3 else rounded
    fragments = {name: _by_rank(tensor, ranks) if stage == 3 else [tensor] for name, tensor in base.items()}
    # Saving each of MOST model files anew would take a quarter of an hour.
    copied = ranks == MOST
    for rank in range(files.gpus if copied else ranks if stage == 3 else 1):
        stream = io.BytesIO() if copied else None
        files.save_model(
            rank,
            module,
            stream,
            frozen_param_shapes=OrderedDict((name, tensor.shape) for name, tensor in base.items()),
            frozen_param_fragments=OrderedDict((name, parts[rank].clone()) for name, parts in fragments.items()),
            # The client's state, so that no two pickles are equal.
            random_state=None if copied else random.Random(rank).getstate(),
            seed=SEED,
        )
        if stream:
            _save_with_own_seeds(stream, {other: files.model_path(other) for other in range(rank, ranks, files.gpus)})
    if not frozen:
        return {"model.safetensors": rounded}
    plain = {name.removeprefix("base_model.model.").replace(".base_layer", ""): t for name, t in base.items()}
    adapter = get_peft_model_state_dict(model, state_dict=masters, save_embedding_layers=False)
    return {"model.safetensors": plain, "adapter_model.safetensors": adapter}


def require_truth(output: Path, truth: Truth) -> None:
    for name, expected in truth.items():
        found = load_file(next(output.rglob(name)))
        wrong = found.keys() ^ expected.keys() or [key for key in found if not torch.equal(found[key], expected[key])]
        if wrong:
            raise BenchmarkError(f"{name} does not hold the trained values of {min(wrong)}")


USUAL = ((3, FEW, False), (3, MANY, False), (3, MANY, True), (2, FEW, False), (2, MANY, False))


def race(folder: Path, repeat: int, saves: Iterable[tuple[int, int, bool]] = USUAL) -> Race:
    """Each of `saves` is a stage, a number of ranks, and whether it is a LoRA on a frozen base."""
    step, output, contenders = folder / f"checkpoint-{STEP}", folder / "output", []
    arguments = [LIMITED, "NOFILE", OPEN_FILES, *TOOL, step, output]
    for stage, ranks, frozen in saves:
        truth = write_step(step, MODEL, stage, ranks, frozen)
        name = f"stage {stage}, {ranks:,} ranks{', LoRA on a frozen base' * frozen}"
        contenders.append(Contender(name, arguments, output))
        measure.take_turns(contenders[-1:], step, repeat, lambda _, truth=truth: require_truth(output, truth))
        shutil.rmtree(step)
    title = f"many ranks: {MODEL.parameters / 1e6:.0f}M parameters in 1,002 tensors, ulimit -n {OPEN_FILES}"
    return Race(title, contenders, contenders[0])
