"""What a seed stands for. Even seeds go through PEFT's registry of methods, and odd ones through LoRA's settings."""

import dataclasses
import json
import random
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING

from .architectures import ARCHITECTURES, VOCABULARY

METHODS = sorted(method.value for method in PEFT_TYPE_TO_CONFIG_MAPPING)
ATTEMPTS = 60
ADDED_TOKENS = 3

# Sizes that suit a tiny model, for whichever method has a setting of that name.
_SMALL = {
    **dict.fromkeys(("r", "init_r", "adapter_len", "num_subspaces", "effective_rank", "n_tasks", "num_tasks"), 2),
    **dict.fromkeys(("block_size", "oft_block_size", "vector_length", "group_size", "u", "xlora_size"), 4),
    **dict.fromkeys(("encoder_hidden_size", "n_frequency", "theta_d_length", "num_vectors", "total_step"), 8),
    **dict.fromkeys(("opt_projection_epsilon", "opt_projection_format_epsilon"), 8.0),
    "num_virtual_tokens": 3,
    "cpt_token_ids": [1, 2, 3],
    "token_indices": [7, 3],
    "adapter_layers": 1,
    "target_r": 1,
    "sparsity": 0.5,
    "progressbar": False,
    "feedforward_modules": [],
    "sparse_rate": 0.1,
}
# Not drawn: they describe the model, make its outputs random, need a callback, or train what PEFT does not load.
_FIXED = {"inference_mode", "fan_in_fan_out", "progressbar", "sample_at_inference", "use_asa", "use_trainable_adapters"}
_NOT_MERGED = "kasa_config", "use_bdlora", "alora_invocation_tokens"


@dataclass
class Draw:
    seed: int
    architecture: str
    stage: int
    precision: str
    saver: str  # "trainer", "engine" or "engine without frozen"
    method: str | None  # None: no PEFT
    settings: dict = field(default_factory=dict)  # of the method's config
    wrapping: str = "model"  # or "injected", "backbone", "named", or "stacked" on a frozen adapter
    freeze: str | None = None  # a pattern of parameters' names
    unfreeze: str | None = None
    grown: bool = False  # the vocabulary
    merge: bool = False

    @classmethod
    def read(cls, folder):
        return cls(**json.loads((folder / "draw.json").read_text()))

    @property
    def dtype(self):
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    @property
    def adapter(self):
        return "mine" if self.wrapping in ("named", "stacked") else "default"

    @property
    def vocabulary(self):
        return VOCABULARY + ADDED_TOKENS * self.grown

    def peft_config(self):
        return PEFT_TYPE_TO_CONFIG_MAPPING[self.method](**json.loads(json.dumps(self.settings)))

    def build(self):
        """The model as a training script would set it up, from `base` in the working folder."""
        architecture = ARCHITECTURES[self.architecture]
        torch.manual_seed(self.seed)
        model = architecture.load(Path("base").absolute(), self.dtype)
        if self.grown:
            model.resize_token_embeddings(self.vocabulary, mean_resizing=False)
        if self.method:
            model = self._wrap(model, architecture)
        for name, parameter in model.named_parameters():
            if self.freeze and re.search(self.freeze, name):
                parameter.requires_grad_(False)
            if self.unfreeze and re.search(self.unfreeze, name):
                parameter.requires_grad_(True)
        return model

    def _wrap(self, model, architecture):
        config = self.peft_config()
        if self.method == "XLORA":
            model.config.use_cache = False
        if self.wrapping == "injected":
            model.add_adapter(config)
        elif self.wrapping == "backbone":
            backbone = model.get_submodule(architecture.backbone)
            model.set_submodule(architecture.backbone, peft.get_peft_model(backbone, config))
        elif self.wrapping == "stacked":
            model = peft.get_peft_model(model, _random_lora(architecture), "first")
            model.add_adapter(self.adapter, config)
            model.base_model.set_adapter(["first", self.adapter])
            model.set_requires_grad("first", False)
        else:
            model = peft.get_peft_model(model, config, self.adapter)
        return model

    def batch(self):
        architecture = ARCHITECTURES[self.architecture]
        tokens = torch.tensor([[3, 7, 5, 9, 11, 4], [8, 3, 7, 12, 6, 10]])
        if self.grown:
            tokens[:, -2] = VOCABULARY + 1
        batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if self.architecture == "llava":
            tokens[:, 0] = VOCABULARY - 1
            batch["pixel_values"] = torch.linspace(-1, 1, 96).view(2, 3, 4, 4).to(self.dtype)
        if self.method in ("POLY", "MULTITASK_PROMPT_TUNING"):
            batch["task_ids"] = torch.tensor([0, 1])
        if architecture.task == "SEQ_2_SEQ_LM":
            batch["decoder_input_ids"] = tokens.roll(1, 1)
        return batch | {"labels": torch.tensor([0, 2]) if architecture.task == "SEQ_CLS" else tokens.clone()}

    def logits(self, model):
        inputs = {name: value for name, value in self.batch().items() if name != "labels"}
        with torch.no_grad():
            return model.eval()(**inputs).logits.float()


def _random_lora(architecture):
    targets = list(architecture.linears[:2])
    return peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, task_type=architecture.task)


def method_settings(rng, method, architecture):
    """Small sizes, and now and then another value for each switch and choice that the config declares."""
    fields = {each.name: each for each in dataclasses.fields(PEFT_TYPE_TO_CONFIG_MAPPING[method])}
    settings = {name: value for name, value in _SMALL.items() if name in fields}
    for name, each in fields.items():
        literal = re.search(r"Literal\[(.*?)\]", str(each.type))
        choices = [not each.default] if isinstance(each.default, bool) else []
        choices += re.findall(r"'(\w+)'", literal[1]) if literal else []
        choices += ["all"] if name == "bias" else []
        if choices and name not in _FIXED and rng.random() < 0.3:
            settings[name] = rng.choice(choices)
    if "target_modules" in fields and method not in ("ADAPTION_PROMPT", "SHADOW"):
        targets = {"LN_TUNING": [architecture.norm], "TRAINABLE_TOKENS": [architecture.embedding]}
        settings["target_modules"] = targets.get(method) or rng.sample(architecture.linears, 2)
    if "modules_to_save" in fields and rng.random() < 0.2:
        settings["modules_to_save"] = [architecture.head]
    if method == "OFT":
        settings["r"] = 0
    if method == "XLORA":
        settings |= {"hidden_size": 16, "adapters": {name: str(Path(f"expert{name}").absolute()) for name in "01"}}
    return settings


def _lora_settings(rng, architecture):
    first, second = linears = rng.sample(architecture.linears, 2)
    embedding, head = architecture.embedding, architecture.head
    choices = [
        {"use_dora": True},
        {"use_rslora": True},
        {"lora_bias": True},
        {"bias": rng.choice(["all", "lora_only"])},
        {"rank_pattern": {first: 3, f".*{first}": 1}},
        {"alpha_pattern": {second: 1, f".*{second}": 9}},
        {"target_modules": "all-linear"},
        {"target_modules": [*linears, embedding]},
        {"target_modules": [*linears, embedding, head], "ensure_weight_tying": rng.random() < 0.5},
        {"target_parameters": list(architecture.parameters)},
        {"modules_to_save": [embedding], "ensure_weight_tying": rng.random() < 0.5},
        {"modules_to_save": rng.choice([[head], [embedding, head], [architecture.norm]])},
        {"trainable_token_indices": [7, 3]},
        {"layers_to_transform": [0]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"init_lora_weights": rng.choice([False, "gaussian", "orthogonal", "nora", "mica"])},
        {"init_lora_weights": rng.choice(["pissa", "olora", "pissa_niter_2"])},
        rng.choice([{"kasa_config": {}}, {"monteclora_config": {}}, {"velora_config": {"num_groups": 2}}]),
        rng.choice(
            [{"alora_invocation_tokens": [3, 7]}, {"use_bdlora": {"target_modules_bd_a": linears, "nblocks": 2}}]
        ),
    ]
    settings = {"r": 2, "lora_alpha": 5, "target_modules": linears}
    for choice in rng.sample(choices, rng.randint(1, 3)):
        settings |= choice
    return settings


def _draw(seed, rng):
    name = rng.choice(sorted(ARCHITECTURES))
    architecture = ARCHITECTURES[name]
    saver = rng.choice(["trainer", "trainer", "engine", "engine without frozen"])
    draw = Draw(seed, name, rng.choice([0, 1, 2, 2, 3, 3]), rng.choice(["fp32", "fp32", "bf16"]), saver, "LORA")
    draw.grown = rng.random() < 0.1
    if seed % 12 == 11:
        draw.method, draw.freeze = None, rng.choice([None, architecture.embedding, r"\.0\."])
        return draw
    if seed % 2:
        draw.settings = _lora_settings(rng, architecture)
        draw.wrapping = rng.choice(["model"] * 4 + ["injected", "backbone", "named", "stacked"])
        if draw.wrapping == "stacked" and architecture.task == "SEQ_CLS":  # only one adapter's head can be active
            draw.wrapping = "named"
        draw.freeze = "lora_A" if rng.random() < 0.1 else None
        mergeable = draw.wrapping != "stacked" and not draw.settings.keys() & _NOT_MERGED
        if draw.settings.get("init_lora_weights") in ("pissa", "olora", "mica"):  # merged only with their frozen part
            mergeable = mergeable and saver == "engine"
        draw.merge = mergeable and rng.random() < 0.5
    else:
        draw.method = METHODS[seed // 2 % len(METHODS)]
        draw.settings = method_settings(rng, draw.method, architecture)
        draw.wrapping = rng.choice(["model"] * 3 + ["named"])
    draw.settings["task_type"] = None if draw.wrapping == "backbone" else architecture.task
    draw.unfreeze = rf"{architecture.norm}\.weight" if rng.random() < 0.15 else None
    return draw


def write_inputs(draw):
    architecture = ARCHITECTURES[draw.architecture]
    torch.manual_seed(draw.seed)
    architecture.write_base("base")
    for folder in draw.settings.get("adapters", {}).values():  # X-LoRA's experts
        peft.get_peft_model(architecture.load("base", torch.float32), _random_lora(architecture)).save_pretrained(
            folder
        )
    Path("draw.json").write_text(json.dumps(vars(draw)))


def write_draw(seed):
    """Write the first draw of this seed that works in PEFT alone, and its base. Failing that, the last."""
    rng = random.Random(seed)
    for _ in range(ATTEMPTS):
        draw = _draw(seed, rng)
        write_inputs(draw)
        with suppress(Exception):
            model = draw.build().train()
            model(**draw.batch()).loss.backward()
            for layer in model.modules():
                if draw.merge and isinstance(layer, peft.tuners.lora.LoraLayer):
                    layer.merge()
            return
