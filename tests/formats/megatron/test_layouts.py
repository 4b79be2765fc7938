"""From one Megatron layout to another."""

import argparse
import collections
import io
import random
import shutil
from itertools import permutations

import pytest
import torch
from safetensors.torch import load_file

import zero2hf
from tests.formats.megatron.support import editing, save_model, saved_args, saved_entries, saved_tensors, set_args
from tests.support import Case, assert_same, edit_json, run_cli, snapshot, tensors_in

TRACKER = "latest_checkpointed_iteration.txt"
SAME_WEIGHTS = [
    [
        *(f"llama_torch_{layout}" for layout in ("tp1_pp1", "tp1_pp2", "tp1_pp2_vpp2", "tp1_pp3_uneven", "tp2_pp1")),
        *("llama_torch_tp2_pp1_te_names", "llama_torch_tp2_pp2", "llama_dist_tp2_pp2", "llama_dist_tp2_pp2_mcore021"),
    ],
    ["qwen2_dist_tp2_pp2_tied", "qwen2_torch_tp1_pp1_tied", "qwen2_torch_tp2_pp2_tied"],
    ["mixtral_dist_ep2", "mixtral_torch_ep2"],
    ["qwen3_moe_dist_tp2_ep2", "qwen3_moe_torch_tp2_pp2_ep2"],
    ["llava_torch_tp2_pp1", "llava_torch_tp2_pp2_uneven"],
]
UNEVEN = {"llama_torch_tp1_pp3_uneven": [1, 2, 1], "llava_torch_tp2_pp2_uneven": [1, 3]}
LAYOUT_ARGS = (
    *(f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "virtual_pipeline", "expert")),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "num_layers_per_virtual_pipeline_stage"),
    *("padded_vocab_size", "make_vocab_size_divisible_by", "ckpt_format", "use_dist_ckpt", "consumed_train_samples"),
)


def layout_like(case):
    facts, impl = case.facts, saved_args(case.checkpoint)["transformer_impl"]
    return {key: facts[key] or 1 for key in ("format", "tp", "pp", "ep", "vpp")} | {
        "layer_spec": "local" if impl == "local" else "te",
        "num_layers_per_pp_rank": UNEVEN.get(facts["name"]),
    }


def stacked(tensors):
    """A model says whether its layers are numbered, in a setting that the corpus's `args` lack."""
    layers = collections.defaultdict(list)
    for key in sorted(key for key in tensors if key.startswith("decoder.layers.") and key.split(".")[2].isdigit()):
        layers["decoder.layers." + key.split(".", 3)[3]].append(tensors.pop(key))
    return tensors | {key: torch.stack(parts) for key, parts in layers.items()}


@pytest.mark.parametrize(("first", "second"), [pair for group in SAME_WEIGHTS for pair in permutations(group, 2)])
def test_corpus_cases_become_each_other(megatron_corpus, out, first, second):
    source, wanted = Case(megatron_corpus / first), Case(megatron_corpus / second)
    result = zero2hf.reshard(source.checkpoint, out, **layout_like(wanted))
    rows = wanted.facts["vocab_size"]
    assert_same(stacked(saved_tensors(out, rows)), stacked(saved_tensors(wanted.checkpoint, rows)))
    assert saved_entries(out).keys() >= saved_entries(wanted.checkpoint).keys() or "moe_dist" in second
    ours, theirs = saved_args(out), saved_args(wanted.checkpoint)
    assert {name: ours[name] for name in LAYOUT_ARGS} == {name: theirs[name] for name in LAYOUT_ARGS}
    assert (out / TRACKER).read_text() == ("release" if result.iteration is None else "10")
    assert zero2hf.verify(source.checkpoint, out).ok


def random_layout(chance, layers, experts):
    tp, pp = chance.choice([1, 2, 4]), chance.randint(1, 3)
    vpp = chance.choice([1, 1, 2]) if pp > 1 else 1
    edges = sorted(chance.randint(0, layers) for _ in range(pp * vpp - 1))
    return {
        "format": chance.choice(["torch", "torch", "torch_dist"]),
        "layer_spec": chance.choice(["te", "local"]),
        "tp": tp,
        "pp": pp,
        "vpp": vpp,
        "num_layers_per_pp_rank": [high - low for low, high in zip([0, *edges], [*edges, layers], strict=True)],
        **(
            {"ep": chance.choice([1, 2, 4]), "etp": chance.choice([n for n in (1, 2, 4) if n <= tp])} if experts else {}
        ),
    }


@pytest.mark.parametrize("name", ["gpt2", "qwen2", "qwen2_moe", "qwen3_moe", "deepseek_v3"])
def test_random_layouts_lead_back(tmp_path, name):
    model = save_model(name, tmp_path / "model")
    for seed in range(4):
        chance, folder = random.Random(f"{name}{seed}"), tmp_path / str(seed)
        a, b, c = (random_layout(chance, 4, name not in ("gpt2", "qwen2")) for _ in range(3))
        zero2hf.reshard(model, folder / "a", **a)
        for source, target, layout in (("a", "b", b), ("b", "c", c), ("c", "again", a)):
            zero2hf.reshard(folder / source, folder / target, **layout)
        assert_same(saved_tensors(folder / "again"), saved_tensors(folder / "a"))
        assert_same(dict(zero2hf.iter_weights(folder / "c")), tensors_in(model))


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama_torch_tp1_pp2_vpp2", {"tp": 4, "pp": 1}),
        ("llama_dist_tp2_pp2_mcore021", {"format": "torch", "tp": 1, "num_layers_per_pp_rank": [2, 0, 1, 1]}),
        ("llama_torch_tp2_pp1_te_names", {"format": "torch_dist", "layer_spec": "local", "pp": 2, "vpp": 2}),
        ("qwen2_torch_tp2_pp2_tied", {"tp": 1, "vpp": 2, "num_layers_per_pp_rank": [1, 2, 0, 1]}),
        ("qwen2_torch_tp1_pp1_tied", {"num_layers_per_pp_rank": [1, 1, 2]}),
        ("qwen3_moe_torch_tp2_pp2_ep2", {"pp": 1, "ep": 4, "etp": 1}),
        ("mixtral_torch_ep2", {"format": "torch_dist", "ep": 1, "etp": 2}),
    ],
)
def test_megatron_gives_the_same_logits(case, megatron, tmp_path, out, name, layout):
    source = case(name)
    probe, tokens = load_file(source.root / "expected" / "megatron_logits.safetensors"), source.facts["vocab_size"]
    result = zero2hf.reshard(source.checkpoint, out, **layout)
    torch.save(probe["input_ids"], tmp_path / "tokens.pt")
    megatron(flags=result.megatron_args, folder=tmp_path, tokens=tokens)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt")[..., :tokens], probe["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "changes", "layouts"),
    [
        ("qwen3", {"mtp_num_layers": 1}, [{"tp": 2, "pp": 2}, {"format": "torch_dist", "pp": 2}]),
        ("mixtral", {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}, [{"tp": 2, "ep": 2}]),
    ],
    ids=["multi-token prediction", "grouped experts"],
)
def test_what_no_family_has(megatron, tmp_path, name, changes, layouts):
    """Megatron draws the weights, loads each layout, and saves it as `torch_dist`, where they must be the same."""
    flags = zero2hf.reshard(save_model(name, tmp_path / "model"), tmp_path, layer_spec="local", dry_run=True)
    megatron(flags=flags.megatron_args[:-2], folder=tmp_path, tokens=150, changes=changes)
    for number, layout in enumerate(layouts):
        folder = tmp_path / str(number)
        result = zero2hf.reshard(tmp_path / "torch", folder / "written", **layout)
        megatron(flags=result.megatron_args, folder=folder, tokens=150)
        assert_same(saved_tensors(folder / "torch_dist", 150), saved_tensors(tmp_path / "torch_dist", 150))


def test_transformer_engines_grouped_experts_stay_grouped(case, tmp_path, out):
    source = case("mixtral_torch_ep2")
    zero2hf.reshard(source.checkpoint, tmp_path / "te", layer_spec="te", format="torch_dist")
    with editing(next((tmp_path / "te").rglob("common.pt"))) as state:
        state["args"].moe_grouped_gemm = True
    zero2hf.reshard(tmp_path / "te", tmp_path / "ranks", format="torch")
    result = zero2hf.reshard(tmp_path / "ranks", out, ep=1)
    found, layer = saved_entries(out), "mp_rank_00/model/decoder.layers.1.mlp.experts"
    expected = source.expected("model")["model.layers.1.block_sparse_moe.experts.3.w2.weight"]
    assert torch.equal(found[f"{layer}.linear_fc2.weight3"], expected) and f"{layer}.linear_fc2._extra_state" in found
    assert not any("local_experts" in key for key in found) and "--moe-grouped-gemm" in result.megatron_args


@pytest.mark.parametrize("layout", [{"format": "torch", "tp": 1, "pp": 2}, {"format": "torch_dist", "tp": 2, "pp": 1}])
def test_llava_loads_in_megatron(case, megatron, tmp_path, layout):
    source = case("llava_torch_tp2_pp2_uneven")
    zero2hf.reshard(source.checkpoint, tmp_path / "checkpoint", **layout)
    megatron(llava=layout | {"first_layers": 1 if layout["pp"] == 2 else None}, folder=tmp_path)
    zero2hf.reshard(tmp_path / "checkpoint", tmp_path / "ranks", format="torch")
    wanted = case("llava_torch_tp2_pp1").checkpoint if layout["tp"] == 2 else tmp_path / "checkpoint"
    for rank, path in enumerate(sorted(wanted.rglob("*.pt"))):
        loaded, saved = torch.load(tmp_path / f"loaded_{rank}.pt"), torch.load(path, weights_only=False)["model"]
        assert_same(*({k: v.float() for k, v in each.items() if v is not None} for each in (loaded, saved)))
    assert_same(saved_tensors(tmp_path / "ranks"), saved_tensors(wanted))


def test_llava_converts_with_its_tower_beside_it(case, out):
    source = case("llava_torch_tp2_pp2_uneven")
    result = zero2hf.convert(source.checkpoint, out, family="llama")
    ranks, beside = saved_tensors(source.checkpoint), load_file(result.extra_file)
    assert beside.keys() == {key.split("/")[2] for key in ranks if "/vision_" in key}
    fc1 = "vision_model.decoder.layers.1.mlp.linear_fc1.weight"  # not gated, whatever the arguments say
    assert torch.equal(beside[fc1], torch.cat([ranks[f"mp_rank_0{rank}_000/model/{fc1}"] for rank in (0, 1)]))
    assert "language_model.output_layer.weight" in zero2hf.open_checkpoint(source.checkpoint)


def test_extra_state_and_arguments_are_carried(case, tmp_path, out):
    source = case("llama_torch_tp2_pp1_te_names")
    for path in source.checkpoint.rglob("*.pt"):
        with editing(path) as state:
            layer = "decoder.layers.3"
            state["model"][f"{layer}.mlp.linear_fc1._extra_state"] = torch.arange(7, dtype=torch.uint8)
            state["model"][f"{layer}.self_attention.linear_qkv._extra_state"] = io.BytesIO(b"scales")
            state["optimizer"] = {"moments": torch.ones(3)}
            vars(state["args"]).update(own=argparse.Namespace(values=torch.ones(2)), odd=random.Random(0))
    result = zero2hf.reshard(source.checkpoint, tmp_path / "dist", format="torch_dist", tp=4)
    assert "odd" in result.warnings[0]  # or Megatron's `weights_only` would refuse common.pt
    result = zero2hf.reshard(tmp_path / "dist", out, format="torch", tp=1, pp=2)
    state = torch.load(out / "iter_0000010" / "mp_rank_00_001" / "model_optim_rng.pt", weights_only=False)
    assert state["model"]["decoder.layers.1.mlp.linear_fc1._extra_state"].tolist() == list(range(7))
    assert state["model"]["decoder.layers.1.self_attention.linear_qkv._extra_state"].getvalue() == b"scales"
    assert state["args"].own.values.tolist() == [1, 1] and state["args"].attention_backend.name == "auto"
    assert state["iteration"] == 10 and not {"optimizer", "rng_state"} & state.keys()
    assert {"--no-load-optim", "--no-load-rng"} <= set(result.megatron_args) and "--no-load-optim" in result.notes[-1]


def test_the_stages_of_torch_dist_come_from_its_arguments(case, tmp_path):
    source = case("llama_dist_tp2_pp2")
    for number, (changes, expected) in enumerate(
        [
            ({"pipeline_model_parallel_layout": "E|(t|)*2t*2,L"}, (0, 1, 1, 2)),
            ({"pipeline_model_parallel_layout": None, "decoder_last_pipeline_num_layers": 1}, (3, 1)),
        ]
    ):
        set_args(source, **changes)
        assert zero2hf.reshard(source.checkpoint, tmp_path / str(number), format="torch").layers_per_stage == expected


def test_rows_that_may_be_tokens_are_kept(case, tmp_path, out):
    source = case("qwen2_torch_tp2_pp2_tied")
    set_args(source, vocab_size=100)  # only a hint to the tokenizer
    whole = zero2hf.open_checkpoint(source.checkpoint)["embedding.word_embeddings.weight"]
    zero2hf.reshard(source.checkpoint, out, tp=1, pp=1)
    assert torch.equal(saved_tensors(out)["mp_rank_00/model/embedding.word_embeddings.weight"], whole)
    assert saved_args(out)["make_vocab_size_divisible_by"] == 512
    with pytest.raises(zero2hf.ModelError, match="--vocab-size"):
        zero2hf.convert(out)
    with pytest.raises(zero2hf.UsageError, match="unless --vocab-size"):
        zero2hf.reshard(source.checkpoint, tmp_path / "cut", padded_vocab_size=384)
    zero2hf.reshard(source.checkpoint, tmp_path / "cut", tp=1, vocab_size=300)
    assert saved_args(tmp_path / "cut")["padded_vocab_size"] == 384


def test_another_models_config_cuts_no_rows(case, tmp_path, out):
    source = case("qwen2_torch_tp2_pp2_tied")
    set_args(source, vocab_size=None)
    config = shutil.copy(source.root / "expected" / "model" / "config.json", source.checkpoint)
    zero2hf.reshard(source.checkpoint, tmp_path / "cut", tp=1)
    assert saved_args(tmp_path / "cut")["padded_vocab_size"] == 384
    assert zero2hf.verify(source.checkpoint, tmp_path / "cut").ok
    edit_json(source.checkpoint / "config.json", hidden_size=512)
    assert "--vocab-size" in zero2hf.verify(source.checkpoint, tmp_path / "cut").faults[0]
    assert zero2hf.verify(source.checkpoint, tmp_path / "cut", vocab_size=300).ok
    with pytest.raises(zero2hf.ModelError, match="of another model: its hidden_size is 512"):
        zero2hf.reshard(source.checkpoint, out, tp=1, config=config)
    assert "not used" in zero2hf.reshard(source.checkpoint, out, tp=1).warnings[0]
    assert saved_args(out)["padded_vocab_size"] == 512


@pytest.mark.parametrize("name", ["llama_torch_tp2_pp1", "qwen2_torch_tp1_pp1_tied"])
def test_a_critics_head_is_no_vocabulary(case, tmp_path, out, name):
    def with_head(rows):
        for path in source.checkpoint.rglob("*.pt"):
            with editing(path) as state:
                state["model"]["output_layer.weight"] = head = torch.arange(rows * 48.0).view(rows, 48)
        return head

    source = case(name)
    with_head(3)
    with pytest.raises(zero2hf.ModelError, match=r"rule says how output_layer\.weight"):
        zero2hf.reshard(source.checkpoint, out, tp=4)
    head = with_head(1)
    zero2hf.reshard(source.checkpoint, out, tp=4, pp=2)
    found = {key: value for key, value in saved_tensors(out).items() if "output_layer" in key}
    assert_same(found, {f"mp_rank_0{rank}_001/model/output_layer.weight": head for rank in range(4)})
    with pytest.raises(zero2hf.ModelError, match="critic or reward model"):
        zero2hf.convert(out, config=source.root / "expected" / "model")


def edit_model(source, without=(), plus=()):
    with editing(source.file("*.pt")) as state:
        kept = {key: value for key, value in state["model"].items() if not any(part in key for part in without)}
        state["model"] = kept | {name: torch.ones(1, 48) for name in plus}


@pytest.mark.parametrize(
    "part",
    [
        *("layers.1.input_layernorm.weight", "layers.2.mlp.", "mlp.linear_fc2.weight"),
        *("word_embeddings.weight", "final_layernorm.weight", "output_layer.weight"),
    ],
)
def test_a_missing_tensor_is_refused(case, out, part):
    source = case("llama_torch_tp1_pp1")
    edit_model(source, without=[part])
    with pytest.raises(zero2hf.CheckpointError, match=f"has no .*{part}"):
        zero2hf.reshard(source.checkpoint, out, pp=2)
    assert part in zero2hf.verify(source.checkpoint).faults[0]


@pytest.mark.parametrize(
    ("without", "plus"),
    [
        (["output_layer."], ["value_head.weight"]),
        (["layers.1.self_attention.", "layers.1.input_layernorm."], ["decoder.layers.1.mixer.A_log"]),
        (["layers.1.self_attention."], ["decoder.layers.1.self_attention.in_proj.weight"]),
    ],
    ids=["critic", "Mamba layer", "linear attention"],
)
def test_other_heads_and_layers_are_not_missing_tensors(case, out, without, plus):
    source = case("llama_torch_tp1_pp1")
    edit_model(source, without, plus)
    zero2hf.reshard(source.checkpoint, out)
    assert_same(saved_tensors(out), saved_tensors(source.checkpoint))
    assert zero2hf.verify(source.checkpoint, out).ok


def test_command_line(case, out, capsys):
    source = case("llama_torch_tp2_pp2")
    command = ("reshard", source.checkpoint, out, "--tp", 1, "--num-layers-per-pp-rank", 1, 2, 1)
    status, text, _ = run_cli(capsys, *command)
    assert status == 0 and "PP 3, EP 1, layers 1+2+1, iteration 10" in text
    assert "--decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 1" in text
    assert "Already resharded" in run_cli(capsys, *command)[1]
    before = snapshot(source.checkpoint)
    assert run_cli(capsys, "reshard", source.checkpoint, source.checkpoint, "--tp", 1, "--force")[0] == 1
    assert snapshot(source.checkpoint) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, "--tp 3 does not divide the model's num_attention_heads of 8. Use one of: 1, 2, 4, 8"),
        ({"ep": 3}, "--ep 3 does not divide the model's num_experts of 4. Use one of: 1, 2, 4"),
        ({"pp": 4}, "num_layers of 2. Use one of: 1, 2. Or give each stage's layers"),
        ({"pp": 2, "vpp": 2}, "--vpp 2 does not divide"),
        ({"pp": 1, "vpp": 2}, "need a pipeline"),
        ({"num_layers_per_pp_rank": [1, 2]}, "adds up to 3, but the model has 2 layers"),
        ({"num_layers_per_pp_rank": [1, 1], "pp": 3}, "has 2 numbers. At --pp 3, give 3"),
        ({"num_layers_per_pp_rank": [3, -1]}, "cannot be"),
        ({"etp": 2}, "would load the same file"),
        ({"etp": 7, "format": "torch_dist"}, "--etp 7 does not divide"),
    ],
)
def test_refused_layouts(case, out, options, message):
    with pytest.raises(zero2hf.UsageError, match=message):
        zero2hf.reshard(case("mixtral_torch_ep2").checkpoint, out, **options)
    assert not out.exists()


def test_replicas_that_differ_are_refused(case, out):
    source = case("llava_torch_tp2_pp1")
    with editing(source.file("mp_rank_01/*.pt")) as state:
        state["model"]["vision_model.class_token"] += 1
    with pytest.raises(zero2hf.CheckpointError, match=r"vision_model\.class_token in .*mp_rank_01.* differs"):
        zero2hf.reshard(source.checkpoint, out, tp=1)
    assert not out.exists()


def test_interleaved_experts_are_refused(case, out):
    source = case("mixtral_torch_ep2")
    set_args(source, moe_mlp_glu_interleave_size=4)
    for command in (zero2hf.convert, zero2hf.reshard):
        with pytest.raises(zero2hf.CheckpointError, match="alternate in blocks"):
            command(source.checkpoint, out)
    assert not out.exists()


def test_an_unknown_module_of_torch_dist_has_no_known_name_per_rank(case, tmp_path, out):
    source = case("llama_torch_tp1_pp1")
    with editing(source.file("*.pt")) as state:
        state["model"]["decoder.layers.0.mixer.in_proj.weight.z"] = torch.ones(4, 48)
    zero2hf.reshard(source.checkpoint, tmp_path / "dist", format="torch_dist")
    with pytest.raises(zero2hf.ModelError, match=r"mixer\.in_proj"):
        zero2hf.reshard(tmp_path / "dist", out, format="torch")


def test_a_tensor_without_a_rule(case, tmp_path, out):
    source = case("llama_torch_tp1_pp1")
    with editing(source.file("*.pt")) as state:
        state["model"]["value_head.weight"] = torch.ones(4, 48)
    for options, message in (({"tp": 2}, r"how value_head\.weight is cut"), ({"pp": 2}, "which pipeline stage")):
        with pytest.raises(zero2hf.ModelError, match=message):
            zero2hf.reshard(source.checkpoint, out, **options)
    assert not out.exists()
    zero2hf.reshard(source.checkpoint, tmp_path / "dist", format="torch_dist", tp=2)
    assert "value_head.weight" in saved_tensors(tmp_path / "dist")
    assert "value_head" in zero2hf.reshard(source.checkpoint, out, tp=2, extra="value_head.*").warnings[0]
