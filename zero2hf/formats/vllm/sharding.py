"""Cuts a whole Hugging Face model into what each rank of vLLM holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from zero2hf.core.model import Tensors
from zero2hf.core.parallel import require_divisor, with_rows
from zero2hf.errors import ModelError, UsageError
from zero2hf.formats.vllm.tables import MODEL_TABLES, VERSION, Entries, Entry, ModelTable
from zero2hf.tensors import FLOAT32, Constant, LazyTensor, join, narrow, permute, select, stack
from zero2hf.text import count, some
from zero2hf.transforms import rounded

HEAD = "lm_head.weight"
_VOCABULARY_STEP = 64
_AXES = {"rows": 0, "columns": 1}


def _runs(lengths: Sequence[int]) -> list[range]:
    return [range(*edges) for edges in pairwise([0, *accumulate(lengths)])]


def _experts_of_ranks(experts: int, tp: int) -> list[range]:
    """The first ranks take what is left over."""
    return _runs([experts // tp + (rank < experts % tp) for rank in range(tp)])


def _layers_of_stages(layers: int, pp: int, counts: Sequence[int] | None) -> list[range]:
    """Left-over layers go to the stages before the last, from the back."""
    if pp > layers:
        raise UsageError(f"--pp {pp} is more than the model's {count(layers, 'layer')}. Use 1 to {layers}.")
    if counts is None:
        counts = [layers // pp + (0 < pp - 1 - stage <= layers % pp) for stage in range(pp)]
    if len(counts) != pp or sum(counts) != layers or min(counts) < 1:
        raise UsageError(
            f"--num-layers-per-pp-rank {' '.join(map(str, counts))} does not fit. Give {count(pp, 'number')}, "
            f"as --pp is {pp}, that add up to the model's {count(layers, 'layer')} and are 1 or more."
        )
    return _runs(counts)


def table_of(model_type: object) -> ModelTable:
    if model_type not in MODEL_TABLES:
        raise ModelError(
            f"vLLM's keys are known for the types {', '.join(MODEL_TABLES)}, but not for '{model_type}'. "
            "Use `zero2hf convert`: vLLM shards a Hugging Face folder as it loads it."
        )
    return MODEL_TABLES[str(model_type)]


def _is_routed(entry: Entry) -> bool:
    return entry.is_stacked or any("{expert}" in part for part in entry.parts)


def known_names(config: Any) -> dict[str, bool]:
    """The Hugging Face tensors that vLLM's model of `config` is made from, and whether it holds each in float32."""
    table = table_of(config.model_type)
    experts = range(getattr(config, table.experts) if table.experts else 1)
    known = dict.fromkeys((table.embedding, HEAD, *table.others), False)
    for layer in range(config.num_hidden_layers):
        for entry in table.layer(config, layer).values():
            parts = {part.format(expert=expert) for part in entry.parts for expert in experts}
            known |= {f"{table.layers}.{layer}.{part}": entry.is_float32 for part in parts}
    return known


def _share(tensor: LazyTensor, axis: int, index: int, shares: int) -> LazyTensor:
    length = tensor.shape[axis] // shares
    return narrow(tensor, axis, index * length, length) if shares > 1 else tensor


class Sharding:
    """A model, cut for one layout.

    `tensors` have their on-disk names, with no tied head and no padding. `config` is transformers' object.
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
    ) -> None:
        self._table = table = table_of(config.model_type)
        self._config, self._tp, self._expert_parallel = config, tp, expert_parallel
        self._heads = config.num_attention_heads
        self._kv_heads = getattr(config, "num_key_value_heads", None) or self._heads
        self._experts = getattr(config, table.experts) if table.experts else 0
        if expert_parallel and not self._experts:
            raise UsageError("The model has no experts, so --ep must be 1.")
        self._require_known_settings()
        self._stages = [
            self._entries_of(layers, is_first=stage == 0, is_last=stage == pp - 1)
            for stage, layers in enumerate(self._lay_out(pp, layers_per_stage))
        ]
        self._tensors = self._matched(tensors)
        self._pad_vocabulary()
        self._require_fit()

    def tensors_of(self, tp_rank: int, stage: int) -> dict[str, LazyTensor]:
        """What that rank's `sharded_state` files hold."""
        return {key: self._made(entry, tp_rank) for key, entry in self._stages[stage].items()}

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """Each key, and the Hugging Face tensors that it is cut from."""
        return {key: tuple(self._names(entry)) for entries in self._stages for key, entry in entries.items()}

    @property
    def expert_width(self) -> int | None:
        """The intermediate size of a routed expert on one rank."""
        found = (entry for entry in self._entries() if _is_routed(entry) and entry.split == "columns")
        if entry := next(found, None):
            return self._length(entry) // (1 if self._expert_parallel else self._tp)
        return None

    def _entries(self) -> Iterable[Entry]:
        return (entry for entries in self._stages for entry in entries.values())

    def _names(self, entry: Entry) -> list[str]:
        experts = range(self._experts if _is_routed(entry) and not entry.is_stacked else 1)
        return [part.format(expert=expert) for expert in experts for part in entry.parts]

    def _require_known_settings(self) -> None:
        for name, value in {**self._table.assumed, **self._table.spelled_out}.items():
            if (found := getattr(self._config, name, value)) != value:
                raise ModelError(
                    f"The config's {name} is {found!r}, and vLLM {VERSION} and transformers build the same model "
                    f"only with {value!r}. Check --config, or keep this model in transformers."
                )

    def _lay_out(self, pp: int, counts: Sequence[int] | None) -> list[range]:
        stages = _layers_of_stages(self._config.num_hidden_layers, pp, counts)
        self.layers_per_stage = tuple(map(len, stages))
        for stage, layers in enumerate(stages if self._table.needs_experts_per_stage else ()):
            if not any(any(map(_is_routed, self._table.layer(self._config, n).values())) for n in layers):
                raise UsageError(
                    f"Stage {stage} would have only dense layers, which vLLM refuses for {self._config.model_type}. "
                    "Lower --pp, or pass --num-layers-per-pp-rank."
                )
        return stages

    def _entries_of(self, layers: range, is_first: bool, is_last: bool) -> Entries:
        table, tied = self._table, self._config.tie_word_embeddings
        is_first, is_last = is_first or table.ends_everywhere, is_last or table.ends_everywhere
        entries: Entries = {}
        if is_first and not (is_last and tied and table.shares_tied):
            entries[table.embedding_key or table.embedding] = Entry("rows", (table.embedding,), "padded vocabulary")
        for layer in layers:
            prefix = f"{table.layers}.{layer}."
            for key, entry in table.layer(self._config, layer).items():
                entries[prefix + key] = entry._replace(parts=tuple(prefix + part for part in entry.parts))
        if is_last:
            entries |= {name: Entry("copy", (name,)) for name in table.others}
            entries[HEAD] = Entry("rows", (table.embedding if tied else HEAD,), "padded vocabulary")
        return entries

    def _matched(self, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Every tensor that the entries name and no other, with outputs along the rows."""
        model = f"vLLM {VERSION}'s {self._config.model_type} model"
        needed = dict.fromkeys(name for entry in self._entries() for name in self._names(entry))
        if strays := [name for name in tensors if name not in needed]:
            raise ModelError(f"{model} has no place for {some(strays)}. Check --config, or keep it in transformers.")
        matched = dict(tensors)
        for name in needed:
            weight = tensors.get(name.removesuffix(".bias") + ".weight")
            if name not in tensors and name.endswith("_proj.bias") and weight is not None:
                matched[name] = Constant(weight.dtype, weight.shape[:1])  # vLLM builds it whatever the config says
            elif self._table.transposed and name in tensors and ".c_" in name and name.endswith(".weight"):
                matched[name] = permute(tensors[name], 1, 0)
        if lacking := [name for name in needed if name not in matched]:
            raise ModelError(f"There is nothing for {some(lacking)}, which {model} needs. Check --config.")
        wide = {name: FLOAT32 for entry in self._entries() if entry.is_float32 for name in entry.parts}
        return rounded(Tensors(matched, dtypes=wide))

    def _pad_vocabulary(self) -> None:
        tokens = self._config.vocab_size
        rows = -(-tokens // _VOCABULARY_STEP) * _VOCABULARY_STEP
        for name in self._tensors.keys() & {self._table.embedding, HEAD}:
            tensor = self._tensors[name]
            if tensor.shape[0] != tokens:
                raise ModelError(f"{name} has {tensor.shape[0]} rows, but vocab_size is {tokens}. Check --config.")
            self._tensors[name] = with_rows(tensor, rows)

    def _require_fit(self) -> None:
        widths = {"num_attention_heads": self._heads}
        given = getattr(self._config, "head_dim", None) if self._table.reads_head_dim else None
        head_dim = given or self._config.hidden_size // self._heads
        for entry in self._entries():
            if entry.split == "qkv":
                rows = sum(self._tensors[part].shape[0] for part in entry.parts)
                if rows != (expected := (self._heads + 2 * self._kv_heads) * head_dim):
                    raise ModelError(
                        f"{some(entry.parts)} have {rows} rows, but vLLM {VERSION} takes a head size of {head_dim} "
                        f"and expects {expected}. Check --config, or keep this model in transformers."
                    )
            elif entry.split in _AXES and not (self._expert_parallel and _is_routed(entry)):
                widths.setdefault(entry.width, self._length(entry))
        one_each = self._expert_parallel or self._table.needs_expert_per_rank
        groups = "num_key_value_heads", self._kv_heads
        require_divisor("--tp", self._tp, widths, groups=groups, experts=self._experts if one_each else None)

    def _made(self, entry: Entry, rank: int) -> LazyTensor:
        if entry.split == "one":
            return Constant(FLOAT32, (), 1)
        if entry.is_stacked:
            return self._cut_stacked(entry, rank)
        if not _is_routed(entry):
            return self._cut(entry, entry.parts, rank)
        experts = range(self._experts)
        if self._expert_parallel:
            entry, experts = entry._replace(split="copy"), _experts_of_ranks(self._experts, self._tp)[rank]
        return stack([self._cut(entry, [part.format(expert=n) for part in entry.parts], rank) for n in experts])

    def _cut_stacked(self, entry: Entry, rank: int) -> LazyTensor:
        tensor = self._tensors[entry.parts[0]]
        is_matrix = len(tensor.shape) == 3
        if self._expert_parallel:
            own = _experts_of_ranks(self._experts, self._tp)[rank]
            tensor = narrow(tensor, 0, own.start, len(own))
        elif entry.split == "first":
            tensor = Constant(tensor.dtype, tensor.shape) if rank else tensor
        else:
            tensor = _share(tensor, 2 if is_matrix and entry.split == "rows" else 1, rank, self._tp)
        # Expert by expert, so that no block of the result draws on the whole stack.
        return stack([permute(select(tensor, n), 1, 0) for n in range(tensor.shape[0])]) if is_matrix else tensor

    def _length(self, entry: Entry) -> int:
        """Of the axis along which an entry is cut."""
        shape = self._tensors[entry.parts[0].format(expert=0)].shape
        return shape[-1 - _AXES[entry.split]] if entry.is_stacked else shape[_AXES[entry.split]]

    def _cut(self, entry: Entry, names: Sequence[str], rank: int) -> LazyTensor:
        parts = [self._tensors[name] for name in names]
        if entry.split == "qkv":
            query, *others = parts if len(parts) == 3 else (_share(parts[0], 0, index, 3) for index in range(3))
            shares = min(self._tp, self._kv_heads)
            kv = [_share(part, 0, rank * shares // self._tp, shares) for part in others]
            return join([_share(query, 0, rank, self._tp), *kv])
        return join(
            [_share(part, _AXES[entry.split], rank, self._tp) if entry.split in _AXES else part for part in parts]
        )
