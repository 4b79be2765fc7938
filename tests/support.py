"""Reading the corpus and judging outputs, with the real libraries only."""

import json
import multiprocessing
import os
import shutil
import struct
import sys
import tarfile
import threading
import time
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from zero2hf.cli import main

ARCHIVES = sorted((Path(__file__).parent / "corpus").glob("zero*.tar.xz"))
TRANSFORMERS_5 = int(transformers.__version__.partition(".")[0]) >= 5


@cache
def all_facts():
    facts = {}
    for archive in ARCHIVES:
        with tarfile.open(archive, "r|xz") as tar:
            for member in tar:
                if member.name.endswith("/case.json"):
                    facts[member.name.partition("/")[0]] = json.load(tar.extractfile(member))
                elif member.name.endswith(("expected/model/config.json", "expected/merged/config.json")):
                    name, _, kind, _ = member.name.split("/")
                    facts[name][f"has_{kind}"] = True
    return facts


def names_where(condition=lambda facts: True, but=()):
    return sorted(name for name, facts in all_facts().items() if condition(facts) and name not in but)


@dataclass
class Case:
    root: Path

    @staticmethod
    def copy_of(source, target):
        return Case(shutil.copytree(source, target))

    @property
    def facts(self):
        return json.loads((self.root / "case.json").read_text())

    @property
    def checkpoint(self):
        return self.root / "checkpoint"

    @property
    def base(self):
        return self.root / "base"

    @property
    def truth(self):
        return load_file(self.root / "truth.safetensors")

    def expected(self, kind):
        return tensors_in(self.root / "expected" / kind)

    def file(self, pattern):
        return sorted(self.checkpoint.rglob(pattern))[0]

    def optimizer(self, rank):
        return self.file(f"*zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")

    @property
    def options(self):
        """What a user has to supply because the trainer did not save it."""
        options = {}
        if self.base.exists() and not any(self.checkpoint.rglob("config.json")):
            options["config"] = self.base
        if self.facts["adapters"] and not any(self.checkpoint.rglob("adapter_config.json")):
            options["adapter_config"] = self.root / "expected" / "adapter"
        return options

    @property
    def options_with_base(self):
        has_weights = (self.base / "model.safetensors").exists()
        return self.options | ({"base": self.base} if has_weights else {})


def tensors_in(folder):
    """All weights directly in a folder, across shards."""
    tensors = {}
    for path in sorted(Path(folder).glob("*model*")):
        if path.suffix in (".safetensors", ".bin"):
            part = load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=True)
            assert not part.keys() & tensors.keys()
            tensors |= part
    assert tensors, f"no weights in {folder}"
    return tensors


def bits(tensor):
    return (
        tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy().tobytes()
        if tensor.numel()
        else b""
    )


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].shape, found[name].dtype) == (tensor.shape, tensor.dtype), name
        assert bits(found[name]) == bits(tensor), name


def cast(tensors, dtype):
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}


def load_strictly(folder, **options):
    name = json.loads(Path(folder, "config.json").read_text())["architectures"][0]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report[key] for key in ("missing_keys", "unexpected_keys", "mismatched_keys")), report
    return model.eval()


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_torch_file(path, change):
    """Rewrite a file with real torch, as a trainer with other state would have."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


def masters_of(state):
    optimizer = state["optimizer_state_dict"]
    return optimizer.get("fp32_flat_groups") or optimizer["single_partition_of_fp32_groups"]


def member_span(path, member):
    with zipfile.ZipFile(path) as archive, open(path, "rb") as file:
        info = next(info for info in archive.infolist() if info.filename.endswith(f"/{member}"))
        file.seek(info.header_offset + 26)
        return info.header_offset + 30 + sum(struct.unpack("<2H", file.read(4))), info.file_size


def master_span(path):
    """Where the first group's masters lie in an optimizer file, found without zero2hf."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    master = bits(masters_of(torch.load(path, weights_only=False))[0].detach())
    return path.read_bytes().index(master), len(master)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_bit(path, offset):
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 1]))


def run_cli(capsys, *arguments):
    capsys.readouterr()
    try:
        status = main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = stop.code
    captured = capsys.readouterr()
    return status, captured.out, captured.err


def count_in_flight(monkeypatch, owner, name, seconds):
    """Slows every call of `owner.name`, and lists how many were under way as each began."""
    counts, waiting, real = [], set(), getattr(owner, name)

    def slowly(*arguments):
        waiting.add(threading.get_ident())
        counts.append(len(waiting))
        time.sleep(seconds)
        waiting.remove(threading.get_ident())
        return real(*arguments)

    monkeypatch.setattr(owner, name, slowly)
    return counts


def in_fork(function):
    process = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(function()))
    process.start()
    process.join(60)
    process.kill()
    process.join()
    return process.exitcode


def unpack(archive, root, prefix=""):
    """Extract the members whose names start with `prefix`, and return `root`."""
    with tarfile.open(archive) as tar:
        tar.extractall(root, (member for member in tar if member.name.startswith(prefix)), filter="data")
    return root
