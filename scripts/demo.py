"""Converts a bundled checkpoint, loads the result, and compares it with the model that was trained."""

import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ARCHIVE = Path(__file__).resolve().parent.parent / "tests" / "corpus" / "zero-extra.tar.xz"
CASE = "m4-z3-lora-bias-all"


def unpack(folder: Path) -> Path:
    with tarfile.open(ARCHIVE, "r|xz") as archive:
        for member in archive:
            if member.name.startswith(f"{CASE}/") and (content := archive.extractfile(member)):
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(content.read())
    return folder / CASE


def zero2hf(case: Path, *words: str) -> None:
    print(f"\n$ zero2hf {shlex.join(words)}", flush=True)
    subprocess.run([sys.executable, "-m", "zero2hf", *words], cwd=case, check=True)


def run_model(case: Path) -> float:
    """How far the exported model's logits are from those of the model that DeepSpeed trained."""
    import peft
    import transformers
    from safetensors.torch import load_file

    transformers.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(case / "checkpoint" / "unwrapped_model")
    model = peft.PeftModel.from_pretrained(base, case / "checkpoint" / "unwrapped_adapter")
    recorded = load_file(case / "expected" / "logits.safetensors")
    prompt = recorded["input_ids"][:1, :4]
    tokens = model.generate(input_ids=prompt, attention_mask=prompt.new_ones(prompt.shape), max_new_tokens=8)
    print(f"\nLoaded a {type(model).__name__} on a {type(base).__name__}.")
    print(f"It continues the tokens {prompt[0].tolist()} with {tokens[0, 4:].tolist()}.")
    return float((model(input_ids=recorded["input_ids"]).logits.detach() - recorded["logits"]).abs().max())


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="zero2hf-demo-") as folder:
        case = unpack(Path(folder))
        zero2hf(case, "inspect", "checkpoint")
        zero2hf(case, "checkpoint", "--dtype", "fp32")
        zero2hf(case, "verify", "checkpoint", "checkpoint/unwrapped_model")
        distance = run_model(case)
    print(f"Its logits differ from the trained model's by at most {distance:.1g}.")
    return 0 if distance < 1e-5 else 1


if __name__ == "__main__":
    sys.exit(main())
