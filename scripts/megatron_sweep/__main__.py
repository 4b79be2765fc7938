"""The command line of the sweep. It needs a checkout of Megatron-LM at the release of the installed megatron-core."""

import argparse
import fnmatch
import json
import shutil
import sys
import tarfile
import tempfile
from collections import Counter
from pathlib import Path

import tests.corpus.megatron_generator  # noqa: F401 - sets up the environment, so it comes before torch

# isort: split
import torch
import transformers
from safetensors.torch import load_file, save_file

import zero2hf
from tests.formats.megatron import support
from tests.support import assert_same, tensors_in

from . import cases

ARCHIVE = support.ARCHIVE.with_name("megatron_lm.tar.xz")
TOLERANCE, KEPT_POSITIONS = 2e-4, 4
TOKENS = torch.randint(cases.TOKENS, (1, 192), generator=torch.Generator().manual_seed(0))
TEXT = Path(__file__).parents[2] / "README.md"


def trainer_flags(tokens, length):
    """What a user adds to the printed flags. This tokenizer has one token more than it is told."""
    return f"--seq-length {length} --tokenizer-type NullTokenizer --vocab-size {tokens - 1}".split()


def verdict(found, expected):
    gap = float((found - expected).abs().max())
    return ("same", "") if gap < TOLERANCE else ("DIFFERS", f"by {gap:.2g}")


def to_hf(trainer, flags, folder, scratch):
    flags = [*cases.COMMON.split(), *flags.split(), "--save", str(folder / "checkpoint")]
    result = trainer.run(flags, TOKENS)
    logits = result["logits"][..., : cases.TOKENS]
    kept = {"tokens": TOKENS, "logits": logits[:, -KEPT_POSITIONS:].contiguous()}
    if "mtp" in result:
        kept["mtp"] = result["mtp"][-KEPT_POSITIONS:].contiguous()
    save_file(kept, folder / "logits.safetensors")
    zero2hf.convert(folder / "checkpoint", scratch, vocab_size=cases.TOKENS, quiet=True)
    return verdict(support.logits_of(scratch, TOKENS), logits)


def resharded(trainer, flags, folder, scratch):
    """The save of `to_hf` in the other format, built from the printed flags alone."""
    saved = folder.parents[1] / "to_hf" / folder.name
    other = "torch_dist" if "--ckpt-format torch" in flags else "torch"
    printed = zero2hf.reshard(saved / "checkpoint", scratch, format=other, tp=1, pp=1, quiet=True).megatron_args
    logits = trainer.run([*trainer_flags(cases.TOKENS, TOKENS.shape[1]), *printed], TOKENS)["logits"]
    return verdict(logits[:, -KEPT_POSITIONS:, : cases.TOKENS], load_file(saved / "logits.safetensors")["logits"])


def to_megatron(trainer, case, folder, scratch):
    name, changes, options = case
    record = {"model": name, "changes": changes, "options": options, "flags": None}
    (folder / "case.json").write_text(json.dumps(record))
    model = support.save_model(name, scratch / "model", **changes)
    flags = zero2hf.reshard(model, scratch / "out", layer_spec="local", quiet=True, **options).megatron_args
    (folder / "case.json").write_text(json.dumps(record | {"flags": flags[:-2]}))
    result = trainer.run([*trainer_flags(support.VOCABULARY, support.TOKENS.shape[1]), *flags], support.TOKENS)
    config = json.loads((model / "config.json").read_text())
    if result["dropout"] != (config.get("resid_pdrop", 0), config.get("attn_pdrop", config.get("attention_dropout"))):
        return "DIFFERS", f"in its dropout, {result['dropout']}"
    return verdict(result["logits"][..., : support.VOCABULARY], support.logits_of(model, support.TOKENS))


def sweep(trainer, patterns, root):
    as_they_are = {
        name: (name, {}, {}) for name in (*support.MODELS, *support.VARIANTS) if name not in cases.NOT_AS_THEY_ARE
    }
    verdicts = {}
    directions = {to_hf: cases.TO_HF, resharded: cases.TO_HF, to_megatron: as_they_are | cases.TO_MEGATRON}
    for direction, trials in directions.items():
        for name, case in trials.items():
            key = f"{direction.__name__}/{name}"
            if not any(fnmatch.fnmatch(key, pattern) for pattern in patterns):
                continue
            (root / key).mkdir(parents=True)
            with tempfile.TemporaryDirectory() as scratch:
                try:
                    verdicts[key], detail = direction(trainer, case, root / key, Path(scratch, "out"))
                except (zero2hf.ModelError, zero2hf.UsageError) as error:
                    verdicts[key], detail = "refused", error
                except RuntimeError as error:
                    verdicts[key], detail = "FAILS", str(error).strip().splitlines()[-1]
            print(key, verdicts[key], detail, flush=True)
    return verdicts


def loss_of(logits, tokens):
    return float(torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]))


def real_model(trainer, folder, scratch):
    """Whether a model keeps its loss in Megatron, over all rows, and comes back from Megatron's save bit for bit."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer(TEXT.read_text(), return_tensors="pt").input_ids[:, :256]
    flags = zero2hf.reshard(folder, scratch / "out", layer_spec="local", quiet=True).megatron_args
    own = ["--seq-length", "256", "--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", str(folder)]
    result = trainer.run([*own, *flags, "--save-interval", "10", "--save", str(scratch / "saved")], tokens)
    zero2hf.convert(scratch / "saved", scratch / "back", quiet=True)
    before, after = tensors_in(folder), tensors_in(scratch / "back")
    assert_same(after, {name: tensor for name, tensor in before.items() if not name.endswith(".attn.bias")})
    losses = [loss_of(support.logits_of(model, tokens), tokens) for model in (folder, scratch / "back")]
    losses.insert(1, loss_of(result["logits"], tokens))
    print(folder, "has a loss of {:.5f}, in Megatron {:.5f}, and back {:.5f}".format(*losses), flush=True)
    return max(losses) - min(losses) < 0.01


def main():
    parser = argparse.ArgumentParser(
        prog="python -m scripts.megatron_sweep",
        description="Compare logits with Megatron-LM's in both directions. Exits 1 if any differ without a refusal.",
    )
    parser.add_argument("checkout", type=Path, help="Megatron-LM at the tag core_v0.16.1")
    parser.add_argument("patterns", nargs="*", default=["*"], help="cases, such as '*/llama*' or 'to_megatron/*'")
    parser.add_argument("--record", action="store_true", help=f"write the tests' {ARCHIVE.name} anew")
    parser.add_argument("--model", type=Path, help="instead, follow the loss of the real model in this folder")
    options = parser.parse_args()
    sys.path.insert(0, str(options.checkout))
    from . import trainer

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    root = Path(tempfile.mkdtemp())
    try:
        if options.model:
            return not real_model(trainer, options.model, root)
        verdicts = sweep(trainer, options.patterns, root)
        print(dict(Counter(f"{key.partition('/')[0]} {found}" for key, found in verdicts.items())))
        if not set(verdicts.values()) <= {"same", "refused"}:
            return 1
        if options.record:
            (root / "sweep.json").write_text(json.dumps({"verdicts": verdicts} | trainer.describe()))
            with tarfile.open(ARCHIVE, "w:xz") as tar:
                tar.add(root, ".")
        return 0
    finally:
        shutil.rmtree(root)


if __name__ == "__main__":
    sys.exit(main())
