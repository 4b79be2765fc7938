"""Fuzzes the parsers with atheris (`pip install atheris`). Nothing but `zero2hf.Error` may escape them.

    python scripts/fuzz.py TARGET [--seconds 120] [--work build/fuzz] [libFuzzer's flags, or inputs to replay]

Seeds come from the test corpus and from the FSDP saves that the tests make.
An input that crashes, hangs or takes too much memory is saved in the work folder.
"""

from __future__ import annotations

import argparse
import io
import logging
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

import atheris

# The targets for whole checkpoints would spend their time tracing what the other targets cover.
WHOLE = not {"checkpoint", "values", "fsdp"}.isdisjoint(sys.argv)
UNTRACED = [f"zero2hf.containers.{name}" for name in ("pickles", "zip_reader", "torch_file")]

with atheris.instrument_imports(include=["zero2hf"], exclude=UNTRACED if WHOLE else []):
    import zero2hf
    from zero2hf.containers import dcp
    from zero2hf.containers.pickles import pickler, unpickler
    from zero2hf.containers.pickles.records import children
    from zero2hf.containers.pickles.unpickler import loads as parse
    from zero2hf.containers.safetensors_file import read_safetensors
    from zero2hf.containers.torch_file import read_torch_file
    from zero2hf.containers.torch_records import is_tensor
    from zero2hf.filesystems.files import blaming
    from zero2hf.tensors import UINT8, Constant

SECONDS_PER_INPUT = 10
RSS_MEGABYTES = 2048
CASES = (
    *("z0-bf16", "z0-fp16-flat", "z1-bf16-optimizer", "z2-buffers", "z2-client-state", "z2-elastic", "z2-non-zip"),
    *("z2-param-alignment", "z2-scalars", "z3-aliased-module", "z3-scalars", "z3-nvme", "ds0.6.5-z3", "moe-z1-w2"),
    *("autoep-z2-w4", "autotp-z1-w2", "pipeline-z0-bf16", "pipeline-z1", "lightning-z2", "m4-z3-lora"),
)
# What a value in a pickle is swapped for: each is fine somewhere and a surprise elsewhere.
ODD_VALUES = (None, True, 0, 1, -1, 3, 2**31, 2**62, 10**30, 0.5, float("nan"), "", "a.b", "../a", "\0", "\udc80", b"x")


def unpack_cases(folder: Path) -> None:
    for archive in sorted((Path(__file__).parent.parent / "tests" / "corpus").glob("zero*.tar.xz")):
        with tarfile.open(archive) as tar:
            tar.extractall(folder, [m for m in tar if m.name.partition("/")[0] in CASES], filter="data")


def fsdp_files(work: Path) -> list[Path]:
    """A fresh copy of the files that describe real FSDP saves. Training runs only once."""
    saves, copy = work.parent / "fsdp-saves", work / "fsdp"
    if not saves.exists():
        command = [sys.executable, "-m", "tests.formats.fsdp.training", saves.resolve(), "torch"]
        subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(saves, copy)
    patterns = ("*.metadata", "*_rank1.bin", "model_world_size_*_1.pt", "pytorch_model_fsdp.bin")
    return sorted(path for pattern in patterns for path in copy.rglob(pattern))


def with_changed_values(original: bytes, data: bytes) -> bytes:
    """A pickle in which `data` says which values change."""
    root, choices = parse(original), atheris.FuzzedDataProvider(data)
    for _ in range(choices.ConsumeIntInRange(1, 3)):
        replace_one_value(root, choices)
    try:
        return pickler.dumps(root)
    except RecursionError:  # an object among its own arguments, which no pickle can say
        return original


def members_of(path: Path) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pickle_of(members: dict[str, bytes]) -> str:
    return next(name for name in members if name.endswith("/data.pkl"))


def zipped(members: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def reachable(root: object) -> list[object]:
    found, seen = [root], {id(root)}
    for value in found:
        for child in children(value):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def replace_one_value(root: object, choices: atheris.FuzzedDataProvider) -> None:
    """Most changes of bytes end in the unpickler. A change of one value reaches the code behind it."""
    values = reachable(root)
    owners = [v for v in values if (isinstance(v, (dict, list)) and v) or getattr(v, "arguments", None)]
    owners += [v.entries for v in values if getattr(v, "entries", None)]
    if not owners:
        return
    owner = owners[choices.ConsumeIntInRange(0, len(owners) - 1)]
    pool = values if choices.ConsumeBool() else [*ODD_VALUES, [], {}, (), [[]], [None], {1: 2}]
    new = pool[choices.ConsumeIntInRange(0, len(pool) - 1)]
    parts = owner if isinstance(owner, (dict, list)) else list(owner.arguments)
    place = choices.PickValueInList(list(parts) if isinstance(parts, dict) else list(range(len(parts))))
    action = choices.ConsumeIntInRange(0, 5)
    if action == 0:
        del parts[place]
    elif action == 1 and isinstance(parts, dict):
        parts[choices.PickValueInList(list(ODD_VALUES))] = parts.pop(place)
    else:
        parts[place] = new
    if parts is not owner:
        owner.arguments = tuple(parts)


class Targets:
    def __init__(self, work: Path, target: str) -> None:
        self.cases, self.scratch = work / "cases", work / "input"
        shutil.rmtree(self.cases, ignore_errors=True)  # a crash leaves its damage in place
        unpack_cases(self.cases)
        self.files = sorted(self.cases.glob("*/checkpoint/**/*_states.pt"))
        self.zips = [path for path in self.files if zipfile.is_zipfile(path)]
        self.victims = [path for path in self.zips if "_rank_0_" in path.name or "zero_pp" not in path.name]
        if target in ("metadata", "fsdp"):
            self.victims = fsdp_files(work)

    def seeds(self, target: str) -> Iterator[bytes]:
        if target == "pickle":
            loop: list[object] = [{1.5, frozenset([b"x"])}, bytearray(b"y"), 10**30, argparse.Namespace(a=Path("b"))]
            loop.append((loop,))
            yield from (pickle.dumps(loop, protocol) for protocol in range(6))
            yield from (members[pickle_of(members)] for members in map(members_of, self.zips))
        elif target == "safetensors":
            yield from (path.read_bytes() for path in self.cases.rglob("*.safetensors"))
        elif target == "metadata":
            yield from (path.read_bytes() for path in self.victims if path.name.endswith(dcp.NAME))
        elif target == "fsdp":
            yield from (bytes([index]) + os.urandom(16) for index in range(len(self.victims)))
        elif target in ("zip", "legacy"):
            yield from (path.read_bytes() for path in self.files if (path in self.zips) == (target == "zip"))
        else:
            for index, members in enumerate(map(members_of, self.victims)):
                yield bytes([index]) + (members[pickle_of(members)] if target == "checkpoint" else os.urandom(16))

    def pickle(self, data: bytes) -> None:
        """What can be read and written must read again, and have settled by then."""
        try:
            with blaming(self.scratch):
                written = pickler.dumps(unpickler.loads(data))
        except zero2hf.Error:
            return
        with suppress(unpickler.LimitExceeded):  # protocol 2 spells sets and bytes with more nesting
            again = unpickler.loads(written)
            assert len(reachable(unpickler.loads(pickler.dumps(again)))) <= len(reachable(again))

    def zip(self, data: bytes) -> None:
        self.scratch.write_bytes(data)
        with suppress(zero2hf.Error):
            file = read_torch_file(self.scratch)
            assert all(0 <= s.offset <= s.offset + s.nbytes <= len(data) for s in file.storages.values())
            for value in filter(is_tensor, reachable(file.root)):
                if (tensor := file.tensor(value)).numel:
                    for read in tensor.reads(0, min(tensor.numel, 4096)):
                        assert read.offset + read.nbytes <= read.storages[0].nbytes

    legacy = zip

    def safetensors(self, data: bytes) -> None:
        self.scratch.write_bytes(data)
        with suppress(zero2hf.Error):
            assert sum(tensor.nbytes for tensor in read_safetensors(self.scratch).values()) < len(data)

    def metadata(self, data: bytes) -> None:
        """The chunks that it lists must join, or be refused."""
        self.scratch.write_bytes(data)
        with suppress(zero2hf.Error), blaming(self.scratch):
            for key, entry in dcp.read_metadata(self.scratch)[1].tensors.items():
                if 0 not in entry.shape:
                    joined = dcp.join_chunks(key, entry.shape, entry.chunks, lambda chunk: Constant(UINT8, chunk.sizes))
                    assert joined.shape == entry.shape

    def checkpoint(self, data: bytes) -> None:
        """The first byte picks a rank file, and the rest becomes its pickle."""
        if data:
            self._with_pickle(data[0], lambda _: data[1:])

    def values(self, data: bytes) -> None:
        """The first byte picks a rank file, and the rest says which values in its pickle change."""
        if data:
            self._with_pickle(data[0], partial(with_changed_values, data=data[1:]))

    fsdp = values

    def _with_pickle(self, index: int, edit: Callable[[bytes], bytes]) -> None:
        path = self.victims[index % len(self.victims)]
        original = path.read_bytes()
        if path.name.endswith(dcp.NAME):
            path.write_bytes(edit(original))
        else:
            name = pickle_of(members := members_of(path))
            path.write_bytes(zipped(members | {name: edit(members[name])}))  # with CRCs that hold
        output = self.scratch.with_name("output")
        with suppress(zero2hf.Error):
            zero2hf.inspect(path.parent, num_proc=1)
        with suppress(zero2hf.Error):
            zero2hf.convert(path.parent, output, raw=True, dry_run=True, num_proc=1)
        with suppress(zero2hf.Error):
            zero2hf.strip(path.parent, output, dry_run=True, num_proc=1)
        path.write_bytes(original)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "target", choices=("pickle", "zip", "legacy", "safetensors", "metadata", "checkpoint", "values", "fsdp")
    )
    parser.add_argument("--seconds", type=int, default=120)
    parser.add_argument("--work", type=Path, default=Path("build/fuzz"))
    options, rest = parser.parse_known_args()
    work = options.work / options.target
    (work / "corpus").mkdir(parents=True, exist_ok=True)
    targets = Targets(work, options.target)
    for index, seed in enumerate(targets.seeds(options.target)):
        (work / "corpus" / f"seed-{index}").write_bytes(seed)
    if WHOLE:  # all files but one are the same in every run
        unpickler.loads = lru_cache(256)(parse)
    os.environ["HF_HUB_OFFLINE"] = "1"  # a checkpoint can name a model on the Hub
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    flags = {
        "max_total_time": options.seconds,
        "timeout": SECONDS_PER_INPUT,
        "rss_limit_mb": RSS_MEGABYTES,
        "artifact_prefix": f"{work}/",
        "print_final_stats": 1,
    }
    corpus = [] if any(not word.startswith("-") for word in rest) else [str(work / "corpus")]
    arguments = [sys.argv[0], *(f"-{name}={value}" for name, value in flags.items()), *rest, *corpus]
    atheris.Setup(arguments, getattr(targets, options.target))
    atheris.Fuzz()


if __name__ == "__main__":
    main()
