"""Draw the chart of docs/performance.md from what `python -m benchmarks --record FILE` wrote.

usage: python -m benchmarks.chart FILE > docs/performance.svg
"""

import json
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

WIDTH, LABELS, LONGEST_BAR, ROW = 760, 190, 430, 22
OURS, OTHERS, INK = "#1f6fb2", "#a3a9b0", "#24292f"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw(races: list[dict]) -> Iterator[str]:
    scale = LONGEST_BAR / max(row["seconds"] for race in races for row in race["contenders"])
    height = 44 + sum(ROW * len(race["contenders"]) + 36 for race in races)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">'
    yield f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
    yield f'<g font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}">'
    heading = "Seconds until the bf16 model is on disk, and peak memory"
    yield text(16, 26, heading, 'font-size="16" font-weight="bold"')
    y = 36
    for race in races:
        stage, ranks, size = race["title"].partition(": ")[2].split(", ")
        yield text(16, y + 22, f"{size} parameters, ZeRO {stage}, {ranks}", 'font-weight="bold"')
        y += 32
        for row in race["contenders"]:
            length, colour = row["seconds"] * scale, OURS if row["name"].startswith("zero2hf") else OTHERS
            yield text(LABELS - 8, y + 13, row["name"], 'text-anchor="end"')
            yield f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="{ROW - 5}" fill="{colour}"/>'
            yield text(LABELS + length + 6, y + 13, f"{row['seconds']:.1f} s, {row['peak_rss'] / 1e6:,.0f} MB")
            y += ROW
        y += 4
    yield "</g></svg>"


def main(record: Path) -> None:
    latest = {race["title"]: race for race in map(json.loads, record.read_text().splitlines())}
    if not (races := [race for title, race in sorted(latest.items()) if title.startswith("convert:")]):
        sys.exit(f"{record} holds no race of `convert`")
    print(*draw(races), sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
