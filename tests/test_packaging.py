"""The installed package, outside the checkout and without DeepSpeed."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import zero2hf
from tests.support import assert_same, tensors_in

ROOT = Path(__file__).resolve().parent.parent


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that uncommitted changes are tested too."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("zero2hf", "tests/corpus", "benchmarks"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("setup.cfg", "setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *words, cwd=copy)
    return copy


def declared_dependencies(name, found):
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        needed = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if needed and requirement.name not in found:
            found.add(requirement.name)
            declared_dependencies(requirement.name, found)
    return found


@pytest.fixture
def environment(tmp_path):
    """A virtual environment with links to what zero2hf declares that it needs, and to nothing else."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    for distribution in map(importlib.metadata.distribution, declared_dependencies("zero2hf", set())):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    assert not (packages / "deepspeed").exists()
    return folder


@pytest.mark.parametrize("has_compiler", [True, False], ids=["with a compiler", "without"])
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_converts_once_installed(repository, environment, case, tmp_path, source, has_compiler):
    pip, variables = [sys.executable, "-m", "pip"], os.environ | ({} if has_compiler else {"CC": "/no/compiler"})
    requirement = f"git+file://{repository}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, requirement, env=variables)
        requirement = next(tmp_path.glob("zero2hf-*.whl"))
        names = zipfile.ZipFile(requirement).namelist()
        assert "zero2hf/py.typed" in names and all(name.startswith("zero2hf") for name in names)
        assert "-cp311-abi3-" in requirement.name and ("zero2hf/tensors/_kernel.abi3.so" in names) == has_compiler
    run(*pip, "--python", environment / "bin" / "python", "install", "--no-deps", requirement, env=variables)

    def installed(*words):
        program = ["zero2hf"] if source == "git" else ["python", "-m", "zero2hf"]
        return run(environment / "bin" / program[0], *program[1:], *words, cwd=tmp_path, env={"HOME": str(tmp_path)})

    assert ("(native kernel" if has_compiler else "(NumPy") in installed("--version")
    case = case("m4-z3-lora")
    for dtype in ("bf16", "fp16"):
        installed(case.checkpoint, tmp_path / dtype, "--raw", "--dtype", dtype)
        zero2hf.convert(case.checkpoint, tmp_path / "here", raw=True, dtype=dtype, force=True)
        assert len({(tmp_path / folder / "model.safetensors").read_bytes() for folder in (dtype, "here")}) == 1
    if has_compiler == (source == "wheel"):  # once each way, since it takes seconds of imports
        installed(case.checkpoint, "--dtype", "fp32")
        assert_same(tensors_in(case.checkpoint / "unwrapped_model"), case.expected("model"))
        assert_same(tensors_in(case.checkpoint / "unwrapped_adapter"), case.expected("adapter"))


def test_the_script_in_bin_runs_from_anywhere(tmp_path):
    assert run(sys.executable, ROOT / "bin" / "zero2hf", "--version", cwd=tmp_path).startswith("zero2hf ")
