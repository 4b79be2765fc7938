"""Cuts a whole Hugging Face model into what each rank of vLLM holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from zero2hf.core.parallel import with_rows
from zero2hf.errors import ModelError, UsageError
from zero2hf.formats.vllm import sizes
from zero2hf.formats.vllm.tables import FAMILIES, RELEASE, Entries, Entry, Family
from zero2hf.tensors import FLOAT32, Constant, LazyTensor, cast, join, narrow, permute, stack
from zero2hf.text import some

HEAD = "lm_head.weight"
_VOCABULARY_STEP = 64
_AXES = {"rows": 0, "columns": 1}


def family_of(model_type: object) -> Family:
    if model_type not in FAMILIES:
        raise ModelError(
            f"vLLM's keys are known for the types {', '.join(FAMILIES)}, but not for '{model_type}'. "
            "Use `zero2hf convert`: vLLM shards a Hugging Face folder as it loads it."
        )
    return FAMILIES[str(model_type)]


def _is_routed(entry: Entry) -> bool:
    return any("{expert}" in part for part in entry.parts)


def _share(tensor: LazyTensor, axis: int, index: int, shares: int) -> LazyTensor:
    length = tensor.shape[axis] // shares
    return narrow(tensor, axis, index * length, length) if shares > 1 else tensor


class Sharding:
    """`tensors` have their on-disk names, with no tied head and no padding. `config` is transformers' object.

    All that vLLM would refuse, or would load wrongly with only a warning, is refused here.
    """

    def __init__(
        self,
        tensors: Mapping[str, LazyTensor],
        config: Any,
        tp: int,
        pp: int,
        expert_parallel: bool,
        layers_per_stage: Sequence[int] | None = None,
        padded_vocab_size: int | None = None,
    ) -> None:
        self._family = family = family_of(config.model_type)
        self._config, self._tp, self._expert_parallel = config, tp, expert_parallel
        self._heads = config.num_attention_heads
        self._kv_heads = getattr(config, "num_key_value_heads", None) or self._heads
        self._experts = getattr(config, family.experts) if family.experts else 0
        if expert_parallel and not self._experts:
            raise UsageError("The model has no experts, so --ep must be 1.")
        self._require_known_settings()
        self._stages = [
            self._entries_of(layers, is_first=stage == 0, is_last=stage == pp - 1)
            for stage, layers in enumerate(self._lay_out(pp, layers_per_stage))
        ]
        self._tensors = self._matched(tensors)
        self._pad_vocabulary(padded_vocab_size)
        self._require_fit()

    def tensors_of(self, tp_rank: int, stage: int) -> dict[str, LazyTensor]:
        """What that rank's `sharded_state` files hold."""
        return {key: self._made(key, entry, tp_rank) for key, entry in self._stages[stage].items()}

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """Each key, and the Hugging Face tensors that it is cut from."""
        return {key: tuple(self._names(entry)) for entries in self._stages for key, entry in entries.items()}

    @property
    def expert_width(self) -> int | None:
        """The intermediate size of a routed expert on one rank."""
        found = (entry for entry in self._entries() if _is_routed(entry) and entry.cut == "rows")
        if entry := next(found, None):
            return self._tensors[self._names(entry)[0]].shape[0] // (1 if self._expert_parallel else self._tp)
        return None

    def _entries(self) -> Iterable[Entry]:
        return (entry for entries in self._stages for entry in entries.values())

    def _names(self, entry: Entry) -> list[str]:
        experts = range(self._experts if _is_routed(entry) else 1)
        return [part.format(expert=expert) for expert in experts for part in entry.parts]

    def _require_known_settings(self) -> None:
        for name, value in {**self._family.assumed, **self._family.spelled_out}.items():
            if (found := getattr(self._config, name, value)) != value:
                raise ModelError(
                    f"The config's {name} is {found!r}, and vLLM {RELEASE} and transformers build the same model "
                    f"only with {value!r}. Check --config, or keep this model in transformers."
                )

    def _lay_out(self, pp: int, counts: Sequence[int] | None) -> list[range]:
        stages = sizes.layers_of_stages(self._config.num_hidden_layers, pp, counts)
        self.layers_per_stage = tuple(map(len, stages))
        for stage, layers in enumerate(stages if self._family.needs_experts_per_stage else ()):
            if not any(any(map(_is_routed, self._family.layer(self._config, n).values())) for n in layers):
                raise UsageError(
                    f"Stage {stage} would have only dense layers, which vLLM refuses for {self._config.model_type}. "
                    "Lower --pp, or pass --num-layers-per-pp-rank."
                )
        return stages

    def _entries_of(self, layers: range, is_first: bool, is_last: bool) -> Entries:
        family, tied = self._family, self._config.tie_word_embeddings
        is_first, is_last = is_first or family.ends_everywhere, is_last or family.ends_everywhere
        entries: Entries = {}
        if is_first and not (is_last and tied and family.shares_tied):
            entries[family.embedding] = Entry("rows", (family.embedding,), "padded vocabulary")
        for layer in layers:
            prefix = f"{family.layers}.{layer}."
            for key, entry in family.layer(self._config, layer).items():
                entries[prefix + key] = entry._replace(parts=tuple(prefix + part for part in entry.parts))
        if is_last:
            entries |= {name: Entry("copy", (name,)) for name in family.others}
            entries[HEAD] = Entry("rows", (family.embedding if tied else HEAD,), "padded vocabulary")
        return entries

    def _matched(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Every tensor that the entries name and no other, with outputs along the rows."""
        model = f"vLLM {RELEASE}'s {self._config.model_type} model"
        needed = dict.fromkeys(name for entry in self._entries() for name in self._names(entry))
        if strays := [name for name in tensors if name not in needed]:
            raise ModelError(f"{model} has no place for {some(strays)}. Check --config, or keep it in transformers.")
        matched = dict(tensors)
        for name in needed:
            weight = tensors.get(name.removesuffix(".bias") + ".weight")
            if name not in tensors and name.endswith("_proj.bias") and weight is not None:
                matched[name] = Constant(weight.dtype, weight.shape[:1])  # vLLM builds it whatever the config says
            elif self._family.transposed and name in tensors and ".c_" in name and name.endswith(".weight"):
                matched[name] = permute(tensors[name], 1, 0)
        if lacking := [name for name in needed if name not in matched]:
            raise ModelError(f"There is nothing for {some(lacking)}, which {model} needs. Check --config.")
        return matched

    def _pad_vocabulary(self, rows: int | None) -> None:
        tokens = self._config.vocab_size
        if rows is not None and (rows < tokens or rows % self._tp):
            raise UsageError(
                f"--padded-vocab-size {rows} must be a multiple of --tp {self._tp}, and at least the model's {tokens}."
            )
        self.padded_vocab_size = rows = rows or -(-tokens // _VOCABULARY_STEP) * _VOCABULARY_STEP
        for name in self._tensors.keys() & {self._family.embedding, HEAD}:
            tensor = self._tensors[name]
            if tensor.shape[0] != tokens:
                raise ModelError(f"{name} has {tensor.shape[0]} rows, but vocab_size is {tokens}. Check --config.")
            self._tensors[name] = with_rows(tensor, rows)

    def _require_fit(self) -> None:
        widths = {"num_attention_heads": self._heads}
        given = getattr(self._config, "head_dim", None) if self._family.reads_head_dim else None
        head_dim = given or self._config.hidden_size // self._heads
        for entry in self._entries():
            if entry.cut == "qkv":
                rows = sum(self._tensors[part].shape[0] for part in entry.parts)
                if rows != (expected := (self._heads + 2 * self._kv_heads) * head_dim):
                    raise ModelError(
                        f"{some(entry.parts)} have {rows} rows, but vLLM {RELEASE} takes a head size of {head_dim} "
                        f"and expects {expected}. Check --config, or keep this model in transformers."
                    )
            elif entry.cut in _AXES and not (self._expert_parallel and _is_routed(entry)):
                widths.setdefault(entry.width, self._tensors[entry.parts[0].format(expert=0)].shape[_AXES[entry.cut]])
        one_each = self._expert_parallel or self._family.needs_expert_per_rank
        sizes.require_tp(self._tp, widths, self._kv_heads, self._experts if one_each else None)

    def _made(self, key: str, entry: Entry, rank: int) -> LazyTensor:
        if entry.cut == "one":
            return Constant(FLOAT32, (), 1)
        if not _is_routed(entry):
            tensor = self._cut(entry, entry.parts, rank)
            return cast(tensor, FLOAT32) if key.endswith(".e_score_correction_bias") else tensor
        experts = range(self._experts)
        if self._expert_parallel:
            entry, experts = entry._replace(cut="copy"), sizes.experts_of_ranks(self._experts, self._tp)[rank]
        return stack([self._cut(entry, [part.format(expert=n) for part in entry.parts], rank) for n in experts])

    def _cut(self, entry: Entry, names: Sequence[str], rank: int) -> LazyTensor:
        parts = [self._tensors[name] for name in names]
        if entry.cut == "qkv":
            query, *others = parts if len(parts) == 3 else (_share(parts[0], 0, index, 3) for index in range(3))
            shares = min(self._tp, self._kv_heads)
            kv = [_share(part, 0, rank * shares // self._tp, shares) for part in others]
            return join([_share(query, 0, rank, self._tp), *kv])
        return join([_share(part, _AXES[entry.cut], rank, self._tp) if entry.cut in _AXES else part for part in parts])
