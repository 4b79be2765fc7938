"""The model card: the step's own, or one that is written from what the export and the log tell."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from zero2hf.core.model import Document
from zero2hf.core.results import ANY_FOLDER, Exported
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, is_file, read_line
from zero2hf.push.privacy import PLACEHOLDER, Scrubber
from zero2hf.push.repository import MAIN
from zero2hf.runs.history import Logged
from zero2hf.text import printable

NAME = "README.md"

_SEAL = "<!-- zero2hf rewrites this card until its text is edited. {:08x} -->\n"
_LIBRARIES = ("peft", "sentence_transformers", "diffusers", "transformers", "safetensors.torch", "torch", "pathlib")
_TASKS = {"CausalLM": "text-generation", "LMHeadModel": "text-generation", "MaskedLM": "fill-mask"}
_QUOTED_FOLDER = re.compile(rf'"{re.escape(ANY_FOLDER)}([^"]*)"')
_OWN_METADATA = ("library_name", "base_model", "base_model_relation")


def _sealed(text: str) -> str:
    return text + _SEAL.format(zlib_ng.crc32(text.encode()))


@dataclass(frozen=True)
class Card:
    metadata: Document
    text: str

    @staticmethod
    def parse(content: str) -> Card:
        """Raises `ValueError` if its metadata is no YAML mapping."""
        import yaml  # type: ignore[import-untyped, unused-ignore]
        from huggingface_hub.repocard import REGEX_YAML_BLOCK

        content = content.replace("\r\n", "\n").strip() + "\n"
        if not (block := REGEX_YAML_BLOCK.search(content)):
            return Card({}, content)
        try:
            metadata = yaml.safe_load(block[2]) or {}
        except yaml.YAMLError:
            metadata = None
        if not isinstance(metadata, dict):
            raise ValueError("its metadata is no YAML mapping")
        return Card({str(key): value for key, value in metadata.items()}, content[block.end() :])

    @staticmethod
    def in_folder(folder: Path) -> Card | None:
        if not is_file(path := folder / NAME):
            return None
        with blaming(path):
            return Card.parse(read_line(path))

    @property
    def is_generated(self) -> bool:
        """Whether it is still as zero2hf wrote it."""
        return self.text == _sealed(self.text.rpartition("<!--")[0])

    @property
    def is_written(self) -> bool:
        """Whether someone has written it. PEFT saves the Hub's empty form with every adapter."""
        from huggingface_hub import ModelCard, ModelCardData

        if self.is_generated or not self.text.strip():
            return False
        form: str = ModelCard.from_template(ModelCardData()).text
        return self.text.partition("### Framework versions")[0].split() != form.split()

    def scrubbed(self, scrubber: Scrubber) -> Card:
        """The Hub refuses a card with an empty entry, as a path leaves one."""
        scrubber.settings(self.metadata)  # to learn the paths that its tags repeat
        return Card(_without_gaps(scrubber.settings(self.metadata)), scrubber.text(self.text))

    def over(self, earlier: Card) -> Card:
        """With what others have set in the metadata of the card that it replaces, such as a licence."""
        replaced = _OWN_METADATA if earlier.is_generated else ()
        kept = {key: value for key, value in earlier.metadata.items() if key not in replaced}
        return Card(self.metadata | kept | {k: v for k, v in self.metadata.items() if k in _OWN_METADATA}, self.text)

    def __str__(self) -> str:
        from huggingface_hub import CardData

        return f"---\n{CardData(**self.metadata).to_yaml()}\n---\n{self.text}" if self.metadata else self.text


def _without_gaps(value: Any) -> Any:
    if isinstance(value, dict):
        items = ((key, _without_gaps(item)) for key, item in value.items())
        return {key: item for key, item in items if item not in (None, [])}
    if isinstance(value, list):
        return [_without_gaps(item) for item in value if item is not None and not str(item).endswith(PLACEHOLDER)]
    return value


def is_generated_in(folder: Path) -> bool:
    with suppress(CheckpointError):
        return bool((card := Card.in_folder(folder)) and card.is_generated)
    return False


def base_in_card(folder: Path) -> object:
    """The base model that a trainer's card in `folder` names."""
    with suppress(CheckpointError):
        if card := Card.in_folder(folder):
            return card.metadata.get("base_model")
    return None


def loading_lines(template: str, repository: str | None, revision: str) -> list[str]:
    """A script that loads the export from `repository`, or without one from the current folder."""
    in_branch = "" if revision == MAIN else f", revision={json.dumps(revision)}"
    lines, imports = [], [name for name in _LIBRARIES if re.search(rf"(?<![\w.]){re.escape(name)}\.", template)]
    is_direct = set(_QUOTED_FOLDER.findall(template)) == {""} and "pathlib" not in imports
    if repository is None:
        line = template.replace(ANY_FOLDER, ".")
    elif is_direct:
        line = _QUOTED_FOLDER.sub(lambda _: json.dumps(repository) + in_branch, template)
    else:
        imports.append("huggingface_hub")
        lines.append(f"folder = huggingface_hub.snapshot_download({json.dumps(repository)}{in_branch})")
        line = _QUOTED_FOLDER.sub(lambda path: f'folder + "{path[1]}"' if path[1] else "folder", template)
    return [*(f"import {name}" for name in sorted(imports)), "", *lines, printable(line)]


def _code(text: object) -> str:
    """In a table's cell, whatever it holds."""
    return f"`{printable(str(text)).replace('`', '').replace('|', ' ')}`"


def _table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        yield f"| {' | '.join(map(str, row))} |"
    yield ""


def _metrics(steps: Sequence[Logged]) -> Iterator[str]:
    if names := list(dict.fromkeys(name for step in steps for name in step.metrics)):
        yield "## Metrics\n"
        yield "As training logged them" + (", of each source. The mean was not evaluated.\n" if steps[1:] else ".\n")
        rows = (
            [_code(name), *(f"{s.metrics[name]:.6g}" if name in s.metrics else "" for s in steps)] for name in names
        )
        yield from _table([["metric", *("" if step.step is None else f"step {step.step}" for step in steps)], *rows])


def _library(result: Exported, names: Mapping[str, object]) -> str | None:
    if "modules.json" in names:
        return "sentence-transformers"
    if re.search(r"diffusers\.|load_lora", result.load_from_anywhere):
        return "diffusers"
    if result.model_dir is None:
        return "peft"
    return "transformers" if "config.json" in names else None


@dataclass(frozen=True)
class Facts:
    """What a generated card tells."""

    result: Exported
    names: Mapping[str, object]  # the export's files
    steps: Sequence[Logged]  # several, if it is their mean
    coefficients: Sequence[float]
    base: str | None

    def card(self, repository: str | None, revision: str, scrubber: Scrubber) -> Card:
        from huggingface_hub import ModelCard, ModelCardData

        result, base = self.result, self.base if self.base != repository else None
        relation = base and ("adapter" if result.model_dir is None else "finetune")
        task = next((task for end, task in _TASKS.items() if (result.model_class or "").endswith(end)), None)
        library = _library(result, self.names)
        data = ModelCardData(
            library_name=library,
            base_model=base,
            base_model_relation=relation,
            pipeline_tag=task if library in ("transformers", "peft") else None,
            tags=["zero2hf"],
        )
        numbers = ", ".join("unknown" if step.step is None else str(step.step) for step in self.steps)
        rows = {
            "class": result.model_class and _code(result.model_class),
            "base model": base and f"{_code(base)} ({relation})",
            "mean of steps" if self.steps[1:] else "step": any(step.step is not None for step in self.steps)
            and numbers,
            "coefficients": ", ".join(f"{each / sum(self.coefficients):.6g}" for each in self.coefficients),
            "dtype": result.dtype,
            "adapters": ", ".join(map(_code, result.adapters)),
        }
        lines = [
            f"\n# {repository.partition('/')[2] if repository else 'Model card'}\n",
            *_table([("", ""), *((label, value) for label, value in rows.items() if value)]),
            *_metrics(self.steps),
            "## Usage\n\n```python",
            *loading_lines(result.load_from_anywhere, repository, revision),
            "```\n\n",
        ]
        card = ModelCard.from_template(
            data, template_str="---\n{{ card_data }}\n---\n{{ text }}", text="\n".join(lines)
        )
        return Card(card.data.to_dict(), _sealed(scrubber.text(card.text)))
