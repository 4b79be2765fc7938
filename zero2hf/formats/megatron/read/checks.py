"""The checks that need no family: copies on several ranks are equal, and no tensor is missing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product

from zero2hf.engine.blocks import known_crc, storages_of
from zero2hf.engine.compare import compare
from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import RESTORE
from zero2hf.formats.megatron import cuts, names
from zero2hf.formats.megatron.checkpoint import Copy, MegatronCheckpoint
from zero2hf.text import some


def _disagreement(copy: Copy) -> CheckpointError:
    used, other = (storages_of([tensor])[0].file.path for tensor in (copy.used, copy.other))
    return CheckpointError(
        f"{copy.name} in {other} differs from the copy in {used}, so the files are damaged or of different saves. "
        f"{RESTORE}"
    )


def _have_equal_crcs(copy: Copy) -> bool:
    crc = known_crc(copy.used)
    return crc is not None and crc == known_crc(copy.other)


def check_copies(copies: Sequence[Copy], threads: int) -> None:
    for copy in copies:
        if (copy.used.shape, copy.used.dtype) != (copy.other.shape, copy.other.dtype):
            raise _disagreement(copy)
    if unproven := [copy for copy in copies if not _have_equal_crcs(copy)]:
        with Reader(threads, checksums=False) as reader:
            gaps = compare([(copy.used, copy.other) for copy in unproven], reader, lambda _: None)
        for copy, gap in zip(unproven, gaps, strict=True):
            if gap.elements:
                raise _disagreement(copy)


# With these, a layer may lack attention or an MLP altogether.
_HYBRID = ("heterogeneous_layers_config_path", "hybrid_override_pattern", "hybrid_layer_pattern")
_BLOCK_OF_NORM = {"input_layernorm": "self_attention", "pre_mlp_layernorm": "mlp"}
_PARTNERS = {"linear_qkv": "linear_proj", "linear_fc1": "linear_fc2", "linear_fc2": "linear_fc1"}
_FINAL_NORMS = ("decoder.final_layernorm.weight", "decoder.final_norm.weight")
_BODY = ("embedding.", "decoder.", "mtp.", *names.VISION)


def _called_for(held: set[str], experts: int) -> set[str]:
    """`held`, with each linear module's partner, and with the same tensors for every expert."""
    expected = set(held)
    for module, partner in _PARTNERS.items():
        ending = f".{module}.weight"
        expected.update(f"{name.removesuffix(ending)}.{partner}.weight" for name in held if name.endswith(ending))
    parts = {(expert[1], expert[3]) for expert in map(names.EXPERT.fullmatch, expected) if expert}
    return expected | {names.of_expert(block, number, rest) for block, rest in parts for number in range(experts)}


def _lacking_in_layers(checkpoint: MegatronCheckpoint) -> Iterator[str]:
    """A layer's attention or MLP is compared with those of its own kind: dense, of experts, or unknown."""
    blocks: dict[tuple[str, int], set[str]] = {}
    unknown: set[tuple[str, int]] = set()
    for layer in filter(None, map(names.LAYER.fullmatch, checkpoint.state_dict)):
        module = layer[2].partition(".")[0]
        key = _BLOCK_OF_NORM.get(module, module), int(layer[1])
        held = blocks.setdefault(key, set())
        if cuts.rule_of(layer[0], checkpoint.state_dict):
            held.add(layer[2])
        else:
            unknown.add(key)
    if not unknown and not any(map(checkpoint.args.get, _HYBRID)):
        for key in product(_BLOCK_OF_NORM.values(), names.layers_in(checkpoint.state_dict)):
            blocks.setdefault(key, set())

    alike: dict[tuple[str, bool, bool], dict[int, set[str]]] = {}
    for (block, number), held in blocks.items():
        kind = block, any(map(names.EXPERT.fullmatch, held)), (block, number) in unknown
        alike.setdefault(kind, {})[number] = held
    experts = checkpoint.args.get("num_experts")
    experts = experts if isinstance(experts, int) and experts <= len(checkpoint.state_dict) else 0
    for (block, _, is_unknown), layers in alike.items():
        if not is_unknown:
            expected = _called_for(set().union(*layers.values()), experts) or {block}
            for number, held in layers.items():
                yield from (names.in_layer(number, name) for name in sorted(expected - held))


def require_no_gaps(checkpoint: MegatronCheckpoint) -> None:
    tensors = checkpoint.state_dict
    lacking = [] if names.EMBEDDING in tensors else [names.EMBEDDING]
    lacking += _lacking_in_layers(checkpoint)
    if not any(name in tensors for name in _FINAL_NORMS):
        lacking.append(_FINAL_NORMS[0])
    has_head = any(not name.startswith(_BODY) for name in tensors)  # a critic's may go by any name
    if checkpoint.args.get("untie_embeddings_and_output_weights") and not has_head:
        lacking.append(names.OUTPUT)
    if lacking:
        raise CheckpointError(
            f"{checkpoint.location.tag} has no {some(lacking)}, which its arguments and its other layers call for. "
            "Use another step: Megatron's trainer may load per-rank files all the same, and leave it random."
        )
