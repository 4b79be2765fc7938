"""What a run costs before it moves a byte."""

from . import inputs, measure
from .arena import TOOL, Setup
from .measure import BenchmarkError, Contender, Race

TINY = inputs.Llama(hidden=128, layers=2, vocabulary=1000)
STEPS = 5


def race(setup: Setup) -> Race:
    run, out = setup.folder / "run", setup.output
    for number in range(1, STEPS + 1):
        inputs.write_full(step := run / f"opt_step-{number}", TINY, setup.stage, setup.ranks)
        (step / "finished-saving").touch()
    one = Contender("convert a tiny model", [*TOOL, step, out], out)
    sweep = Contender(f"sweep {STEPS} steps of it", [*TOOL, "sweep", run, "--output", out / "{step}"], out)
    contenders = [
        Contender("python, doing nothing", ["-c", "pass"], out),
        Contender("zero2hf --help", [*TOOL, "--help"], out),
        Contender("convert a tiny model with --raw", [*TOOL, step, out, "--raw"], out),
        Contender("import its class from transformers", ["-c", "from transformers import LlamaForCausalLM"], out),
        one,
        sweep,
    ]

    def check(contender: Contender) -> None:
        if contender is sweep and len(list(out.glob("*/model.safetensors"))) != STEPS:
            raise BenchmarkError("the sweep left out a step")

    measure.take_turns(contenders, run, setup.repeat, check)
    return Race("startup", contenders, one)
