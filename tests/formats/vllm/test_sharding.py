"""`Sharding` by itself, as live resharding uses it."""

import itertools

import pytest
import transformers
from safetensors.torch import load_file

from tests.formats.vllm.support import CASES, model_of
from tests.support import assert_same
from zero2hf.containers.safetensors_file import read_safetensors
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.errors import ModelError
from zero2hf.formats.vllm.sharding import Sharding


def inputs_of(case):
    folder = model_of(case)
    return read_safetensors(folder / "model.safetensors"), transformers.AutoConfig.from_pretrained(folder)


def loaded(tensors):
    return load_tensors(tensors, Reader(1))


@pytest.mark.parametrize("name", CASES)
def test_every_rank_equals_what_vllm_saved(saved, name):
    case = saved(name)
    tp, pp, expert_parallel, counts = map(case.facts.get, ("tp", "pp", "expert_parallel", "layers_per_stage"))
    sharding = Sharding(*inputs_of(case), tp, pp, expert_parallel, counts)
    for rank, stage in itertools.product(range(tp), range(pp)):
        file = case.file(f"model-pp-{stage}-tp-{rank}-*" if pp > 1 else f"model-rank-{rank}-*")
        assert_same(loaded(sharding.tensors_of(rank, stage)), load_file(file))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, _: tensors.update(value_head=tensors["model.norm.weight"]), "no place for value_head"),
        (lambda tensors, _: tensors.pop("model.layers.0.mlp.experts.3.up_proj.weight"), "nothing for .*3.up_proj"),
        (lambda _, config: setattr(config, "tie_word_embeddings", True), "no place for lm_head.weight"),
        (lambda _, config: setattr(config, "vocab_size", 310), "has 256 rows, but vocab_size is 310"),
        (lambda _, config: setattr(config, "model_type", "phi3"), "not for 'phi3'. Use `zero2hf convert`"),
    ],
)
def test_tensors_that_are_not_the_configs_model(saved, change, message):
    tensors, config = inputs_of(saved("qwen3_moe_tp2"))
    change(tensors, config)
    with pytest.raises(ModelError, match=message):
        Sharding(tensors, config, 2, 1, False)
