"""Has vLLM load Hugging Face models and save every rank, which makes the cases of tests/corpus/vllm.tar.xz.

python -m scripts.vllm_checks.corpus FOLDER [CASE ...]
"""

import json
import multiprocessing
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
import vllm
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from scripts.vllm_checks.models import MODELS, save_model


class Case(NamedTuple):
    model: str
    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False
    layers_per_stage: tuple[int, ...] | None = None

    @property
    def name(self) -> str:
        return f"tiny_{self.model}_tp{self.tp}_pp{self.pp}" + "_ep" * self.expert_parallel


CASES = (
    Case("gpt2", 2, 2),
    Case("gpt2_untied", 1, 2),
    Case("llama_biased", 4),
    Case("llama_biased", 1, 4),
    Case("llama_biased", 2, 2, layers_per_stage=(1, 4)),
    Case("llama_tied", 2, 3),
    Case("mistral", 2, 2),
    Case("qwen2", 1, 2),
    Case("qwen3_tied"),
    Case("qwen3_tied", 2, 2),
    Case("mixtral", 2, 2),
    Case("mixtral", 2, 1, True),
    Case("mixtral_tied", 4),
    Case("mixtral_tied", 1, 2),
    Case("qwen2_moe", 2, 2),
    Case("qwen2_moe", 4, 1, True),
    Case("qwen3_moe", 2, 2),
    Case("qwen3_moe", 4, 1, True),
    Case("qwen3_moe_tied", 1, 2),
    Case("deepseek_v3", 2, 2),
    Case("deepseek_v3", 2, 1, True),
    Case("deepseek_v3_plain", 2),
    Case("deepseek_v2", 2, 2),
    Case("glm4_moe", 2, 2),
    Case("gpt_oss", 2, 2),
    Case("gpt_oss", 2, 1, True),
    Case("olmoe", 2, 2),
    Case("nemotron", 2, 2),
    Case("nemotron_tied", 1, 2),
)


def save_rank(config, rank: int, rendezvous: str, folder: Path) -> None:
    """Saves before `process_weights_after_loading`, since that is the state which `sharded_state` fills."""
    sizes = config.parallel_config
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        init_distributed_environment(sizes.world_size, rank, rendezvous, rank, "gloo")
        ensure_model_parallel_initialized(sizes.tensor_parallel_size, sizes.pipeline_parallel_size)
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
        ShardedStateLoader.save_model(model, str(folder))
        torch.distributed.barrier()


def write(case: Case, root: Path) -> None:
    source = save_model(case.model, root / "expected" / "model")
    (root / "checkpoint").mkdir()
    # A class that is imported here is not imported again by every rank, and by a process that inspects it.
    (architecture,) = json.loads((source / "config.json").read_text())["architectures"]
    vllm.ModelRegistry.register_model(architecture, vllm.ModelRegistry.models[architecture].load_model_cls())
    os.environ.pop("VLLM_PP_LAYER_PARTITION", None)
    if case.layers_per_stage:
        os.environ["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, case.layers_per_stage))
    config = EngineArgs(
        str(source),
        tensor_parallel_size=case.tp,
        pipeline_parallel_size=case.pp,
        enable_expert_parallel=case.expert_parallel,
        skip_tokenizer_init=True,
        enforce_eager=True,
    ).create_engine_config()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VLLM_DIST_IDENT"] = Path(scratch).name
        rendezvous, fork = f"file://{scratch}/store", multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=save_rank, args=(config, rank, rendezvous, root / "checkpoint"))
            for rank in range(case.tp * case.pp)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        sys.exit(f"vLLM failed on {case.name}.")
    facts = case._asdict() | {
        "architecture": MODELS[case.model][0],
        "versions": {"vllm": vllm.__version__, "transformers": version("transformers")},
    }
    (root / "case.json").write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    for case in CASES:
        if case.name in sys.argv[2:] or not sys.argv[2:]:
            write(case, Path(sys.argv[1], case.name))
            print(case.name, flush=True)
