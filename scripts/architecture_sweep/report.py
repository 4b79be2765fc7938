"""The sweep's results as Markdown."""

from collections import Counter

import transformers

from .outcome import Outcome, Verdict


def summary(outcomes: dict[str, Outcome]) -> str:
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    parts = ", ".join(f"{counts[verdict]} {verdict.value}" for verdict in Verdict if counts[verdict])
    text = f"{len(outcomes)} model types of transformers {transformers.__version__}: {parts}."
    if converted := len(outcomes) - counts[Verdict.NOT_BUILT] - counts[Verdict.BUILT]:
        text += f" {counts[Verdict.MATCH] / converted:.1%} of those built match."
    return text


def table(outcomes: dict[str, Outcome]) -> str:
    lines = ["| model type | class | verdict | detail |", "| --- | --- | --- | --- |"]
    for model_type, outcome in sorted(outcomes.items()):
        detail = outcome.detail.replace("|", r"\|")
        lines.append(f"| {model_type} | {outcome.architecture} | {outcome.verdict.value} | {detail} |")
    return "\n".join(lines)
