"""Train models of diffusers and sentence-transformers with real DeepSpeed, on two CPU ranks.

usage: python -m tests.libraries.training ROOT [SCENARIO...]

Each scenario leaves in ROOT/SCENARIO the model that it started from in `base`, its checkpoint in `step`, and the
trained model's output in `live.pt`. This patches DeepSpeed and accelerate, so pytest never imports it.
"""

from tests.corpus.generator.cpu import DTYPES, allow_accelerate_on_cpu, deepspeed  # isort: skip

import os
import shutil
import sys
from functools import partial
from pathlib import Path

import datasets
import diffusers
import peft
import torch
import torch.distributed as dist
import transformers
from sentence_transformers import (
    CrossEncoder,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.corpus.generator.forks import run_ranks
from tests.libraries import denoisers
from tests.libraries.denoisers import COGVIDEOX, FLUX, UNET, VAE, WAN
from tests.live.training.common import SENTENCES, ds_config, trainer_options

TASKS = ("query", "document")
LORA = {"r": 2, "lora_alpha": 6, "target_modules": ["to_q", "to_v", "to_out.0"]}


def once(action):
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def train(model, forward, stage, precision="fp32", tag="global_step2", without_frozen=False):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    config = ds_config(stage) | {"bf16": {"enabled": precision == "bf16"}}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(trained, lr=0.02), config=config)[0]
    for _ in range(2):
        engine.backward((forward(engine).float() - 0.5).square().mean())
        engine.step()
    engine.save_checkpoint("step", tag, exclude_frozen_parameters=without_frozen)
    model.eval()
    with torch.no_grad():
        output = forward(engine)
    once(lambda: torch.save(output, "live.pt"))


def save_pipeline(name, component):
    """The folder of a pipeline, as far as its models go."""
    denoisers.build(name).save_pretrained(f"base/{component}")
    denoisers.build(VAE).save_pretrained("base/vae")
    transformers.CLIPTextConfig(num_hidden_layers=1, architectures=["CLIPTextModel"]).save_pretrained(
        "base/text_encoder"
    )
    Path("base/model_index.json").write_text('{"_class_name": "DiffusionPipeline"}')


def denoiser(name, stage, precision="fp32", only="", lora=None, wrap=False, without_frozen=False):
    """As diffusers' training scripts do, with accelerate's name for the tag."""
    component = "unet" if name == UNET else "transformer"
    once(lambda: save_pipeline(name, component))
    model = denoisers.build(name)
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad_(not lora and only in parameter_name)
    if lora:
        config = peft.LoraConfig(**LORA | lora)
        if wrap:
            model = peft.get_peft_model(model, config)
        else:
            model.add_adapter(config)
    forward = partial(denoisers.denoise, name=name, dtype=DTYPES[precision])
    train(model, forward, stage, precision, "pytorch_model", without_frozen)
    if wrap:
        once(lambda: model.peft_config["default"].save_pretrained("step"))
    elif lora:
        pipeline = diffusers.StableDiffusionPipeline if name == UNET else diffusers.FluxPipeline
        layers = {key: tensor.clone() for key, tensor in peft.get_peft_model_state_dict(model).items()}
        saved = {f"{component}_lora_layers": layers, f"{component}_lora_adapter_metadata": config.to_dict()}
        once(lambda: pipeline.save_lora_weights("step", **saved))


def save_encoder():
    words = ["<pad>", "<unk>", "query", ":", *sorted(set(" ".join(SENTENCES).split()))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>")
    tokenizer.save_pretrained("encoder")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("encoder")


def sentence_model(make_modules):
    """Saves the model as `base`, and loads it from there by its absolute path, which an adapter then records."""

    def save():
        save_encoder()
        SentenceTransformer(modules=make_modules(), prompts={"query": "query : "}, default_prompt_name="query").save(
            "base", create_model_card=False
        )

    once(save)
    return SentenceTransformer(os.path.abspath("base"))


def with_pooling():
    return [modules.Transformer("encoder"), modules.Pooling(8, "lasttoken")]


def with_dense():
    layers = [modules.Dense(8, 6, activation_function=torch.nn.PReLU()), modules.LayerNorm(6), modules.Normalize()]
    return [*with_pooling(), *layers]


def with_routes():
    query = [modules.Transformer("encoder"), modules.Pooling(8, "cls"), modules.Dense(8, 8)]
    document = [modules.Transformer("encoder"), modules.Pooling(8, "max")]
    return [modules.Router.for_query_document(query, document), modules.Normalize()]


def static():
    return [modules.StaticEmbedding(Tokenizer.from_file("encoder/tokenizer.json"), embedding_dim=4)]


def embed(engine):
    model = engine.module
    outputs = [engine(model.preprocess(SENTENCES[:4], prompt="query : ", task=task), task=task) for task in TASKS]
    return torch.stack([output["sentence_embedding"] for output in outputs])


def sentences(make_modules, stage, only="", lora=False, without_frozen=False):
    """As SentenceTransformerTrainer does, but leaving out the weights that it saves beside DeepSpeed's."""
    model = sentence_model(make_modules)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(only in name)
    if lora:
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["query", "value"]))

    def save_configs():
        model.save("step", create_model_card=False)
        for path in Path("step").rglob("*.safetensors"):
            path.unlink()

    once(save_configs)
    train(model, embed, stage, without_frozen=without_frozen)


def sentence_trainer():
    """At stage 3, where the trainer's own weights are hollow, and where it cannot save a dense layer."""
    allow_accelerate_on_cpu()
    model = sentence_model(with_pooling)
    options = trainer_options(3) | {"bf16": False, "max_steps": 2}
    options["deepspeed"] |= {"bf16": {"enabled": False}}
    pairs = datasets.Dataset.from_dict({"anchor": SENTENCES, "positive": SENTENCES[::-1]})
    arguments = SentenceTransformerTrainingArguments(**options)
    run = SentenceTransformerTrainer(model, arguments, pairs, loss=losses.MultipleNegativesRankingLoss(model))
    run.train()
    model.eval()
    with torch.no_grad():
        output = embed(run.model_wrapped)
    once(lambda: (torch.save(output, "live.pt"), shutil.move("run/checkpoint-2", "step")))


def cross_encoder():
    once(lambda: (save_encoder(), CrossEncoder("encoder", num_labels=1).save("base", create_model_card=False)))
    model = CrossEncoder("base")
    pairs = list(zip(SENTENCES[:2], SENTENCES[2:4], strict=True))
    train(model, lambda engine: engine(model.preprocess(pairs))["scores"], stage=2)


SCENARIOS = {
    # Those in bf16 come first: stage 3 swaps torch's linear function, for good, for one that rounds otherwise.
    "cogvideox": partial(denoiser, COGVIDEOX, 2, "bf16"),
    "flux": partial(denoiser, FLUX, 1, "bf16"),
    "wan-bf16": partial(denoiser, WAN, 2, "bf16"),
    "wan": partial(denoiser, WAN, 3),
    "unet": partial(denoiser, UNET, 2),
    "wan-frozen": partial(denoiser, WAN, 2, only="attn2", without_frozen=True),
    "unet-frozen": partial(denoiser, UNET, 1, only="attn2", without_frozen=True),
    "wan-lora": partial(denoiser, WAN, 3, lora={"use_rslora": True}, without_frozen=True),
    "cogvideox-lora": partial(denoiser, COGVIDEOX, 2, lora={"alpha_pattern": {"to_q": 1}, "rank_pattern": {"to_v": 3}}),
    "flux-lora": partial(denoiser, FLUX, 2, lora={"use_dora": True}, wrap=True, without_frozen=True),
    "unet-lora": partial(denoiser, UNET, 2, lora={"target_modules": ["to_k", "conv1"]}, without_frozen=True),
    "flux-pissa": partial(denoiser, FLUX, 2, lora={"init_lora_weights": "pissa"}),
    "flux-lora-head": partial(denoiser, FLUX, 2, lora={"modules_to_save": ["x_embedder"]}, wrap=True),
    "dense": partial(sentences, with_dense, 3),
    "dense-frozen": partial(sentences, with_dense, 2, only="encoder.layer", without_frozen=True),
    "dense-only": partial(sentences, with_dense, 2, only="linear", without_frozen=True),
    "dense-lora": partial(sentences, with_dense, 2, only="linear", lora=True),
    "dense-lora-alone": partial(sentences, with_dense, 2, only="linear", lora=True, without_frozen=True),
    "routes": partial(sentences, with_routes, 2),
    "routes-frozen": partial(sentences, with_routes, 2, only="sub_modules.query", without_frozen=True),
    "static": partial(sentences, static, 2),
    "cross-encoder": cross_encoder,
    "sentence-trainer": sentence_trainer,  # last: accelerate's state outlives it
}


def run_all(root, names):
    for name in names:
        (root / name).mkdir(parents=True, exist_ok=True)
        os.chdir(root / name)
        SCENARIOS[name]()


if __name__ == "__main__":
    run_ranks(run_all, 2, Path(sys.argv[1]).resolve(), sys.argv[2:] or list(SCENARIOS), timeout=900)
