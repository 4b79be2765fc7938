"""A process of zero2hf's own imports less than transformers would, to the same result."""

import subprocess
import sys

from scripts import lean_imports

SPARED = {"torch._dynamo", "torch.distributed.tensor", "sympy", "scipy.optimize"}
PROGRAM = """
import sys
import zero2hf.cli, zero2hf.imports
{before}
status = zero2hf.cli.run_program()
print(*sys.modules)
sys.exit(status)
"""


def spared_in(*words, before=""):
    program = PROGRAM.format(before=before)
    done = subprocess.run([sys.executable, "-c", program, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return SPARED - set(done.stdout.splitlines()[-1].split())


def test_a_model_folder_needs_none_of_the_spared_modules(case, tmp_path):
    """If this fails after an upgrade, run scripts/lean_imports.py and add the release to `TRIED`."""
    checkpoint, lean, usual = case("trainer-z3").checkpoint, tmp_path / "lean", tmp_path / "usual"
    assert spared_in(checkpoint, lean) == SPARED
    assert not spared_in(checkpoint, usual, before="zero2hf.imports.TRIED['torch'] = ('1.',)")
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        assert (lean / name).read_bytes() == (usual / name).read_bytes()


def test_transformers_and_peft_say_the_same_with_fewer_imports():
    usual, lean = lean_imports.both_ways(["llama", "mixtral", "llava"])
    assert usual == lean
    assert usual["llama"]["adapter"] and not any("error" in each for each in usual.values())
