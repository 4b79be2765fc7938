"""Resumes the corpus cases in the given folders with real DeepSpeed, and saves their masters as `resumed.pt`."""

import sys
from pathlib import Path

from tests.corpus.generator import cpu
from tests.corpus.generator.cases import engine_cases
from tests.corpus.generator.engines import start_engine
from tests.corpus.generator.forks import run_ranks
from tests.corpus.generator.truth import read_truth


def resume(case):
    engine = start_engine(case, case.model.build(case.seed).to(case.dtype))
    assert engine.load_checkpoint("checkpoint", load_optimizer_states=False)[0]
    masters = read_truth(engine).tensors
    if engine.global_rank == 0:
        cpu.torch.save(masters, "resumed.pt")
    engine.backward(engine(**case.batch(0))["loss"])
    engine.step()


if __name__ == "__main__":
    cases = {case.name: case for case in engine_cases()}
    for folder in map(Path, sys.argv[1:]):
        case = cases[folder.name]
        assert case.model.hf_class  # imported here once, and not in every fork
        run_ranks(resume, case.world, case, cwd=folder)
