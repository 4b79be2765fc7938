"""Has vLLM load what `zero2hf reshard --format vllm` writes, and compares its greedy tokens with transformers'.

python -m scripts.vllm_checks.generate MODEL [options of reshard]

MODEL is a Hugging Face folder, or the name of a random model in models.py.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import torch
import transformers
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

import zero2hf
from scripts.vllm_checks.models import MODELS, save_model

PROMPT = [5, 17, 55, 0, 42, 7]
TOKENS = 12
TOLERANCE = 1e-3  # of a log-probability, in fp32


def with_transformers(folder: Path) -> tuple[list[int], list[float]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    tokens, scores = [], []
    for _ in range(TOKENS):
        with torch.no_grad():
            best = model(torch.tensor([PROMPT + tokens])).logits[0, -1].log_softmax(0).max(0)
        tokens.append(int(best.indices))
        scores.append(float(best.values))
    return tokens, scores


def with_vllm(folder: Path) -> tuple[list[int], list[float]]:
    """The settings come from the folder's own file, through the parser of `vllm serve`."""
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    given = vars(parser.parse_args(parser.load_config_file(str(folder / "vllm_serve.yaml"))))
    settings = {name: value for name, value in given.items() if value != parser.get_default(name)}
    if current_platform.is_cpu():
        settings.pop("moe_backend", None)
        # With the CPU's RoPE kernel, DeepSeek gives wrong tokens even from a Hugging Face folder.
        settings["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    small = {"max_model_len": 64, "gpu_memory_utilization": 0.1, "enforce_eager": True, "skip_tokenizer_init": True}
    greedy = vllm.SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0, detokenize=False)
    engine = vllm.LLM(str(folder), **settings | small)
    if current_platform.is_cpu() and settings.get("pipeline_parallel_size", 1) > 1:
        # The CPU backend skips the warm-up, in which later stages allocate what they receive into.
        engine.collective_rpc(lambda worker: worker.model_runner.profile_run())
    (answer,) = engine.generate({"prompt_token_ids": PROMPT}, greedy)[0].outputs
    tokens = list(answer.token_ids)
    return tokens, [step[token].logprob for step, token in zip(answer.logprobs, tokens, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help=f"a Hugging Face folder, or one of: {', '.join(MODELS)}")
    for name in ("--tp", "--pp", "--ep"):
        parser.add_argument(name, type=int)
    parser.add_argument("--num-layers-per-pp-rank", type=int, nargs="+")
    parser.add_argument("--max-shard-size", default="5GB")
    options = vars(parser.parse_args())
    model = options.pop("model")
    with tempfile.TemporaryDirectory() as scratch:
        source = save_model(model, Path(scratch, "model"), runnable=True) if model in MODELS else Path(model)
        result = zero2hf.reshard(source, Path(scratch, "vllm"), format="vllm", dtype="fp32", **options)
        os.environ.update(word.split("=") for word in result.vllm_command.partition("vllm serve")[0].split())
        (expected, expected_scores), (tokens, scores) = with_transformers(source), with_vllm(result.output_dir)
    distance = max(abs(one - other) for one, other in zip(scores, expected_scores, strict=True))
    agree = tokens == expected and distance < TOLERANCE
    print(f"transformers: {expected}\nvLLM {vllm.__version__}:  {tokens}")
    print(f"{'They agree' if agree else 'THEY DIFFER'}: log-probabilities are within {distance:.1e}.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
