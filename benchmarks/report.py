"""The results as Markdown, and as JSON."""

import json
import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from .inputs import Llama
from .measure import Race

LIBRARIES = ("zero2hf", "torch", "transformers", "peft", "deepspeed", "safetensors")


def header(llama: Llama, repeat: int) -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    largest = max(parameter.numel() for parameter in llama.on_meta().parameters())
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES)
    return (
        f"- Model: Llama with {llama.parameters / 1e9:.2f}B parameters, {llama.layers} layers, vocabulary "
        f"{llama.vocabulary:,}; its largest tensor has {4 * largest / 1e6:,.0f} MB of fp32 masters.\n"
        f"- Machine: {len(os.sched_getaffinity(0))} cores of {processor}, "
        f"{memory / 2**30:.0f} GiB of RAM, {platform.system()} {platform.release()}.\n"
        f"- Versions: Python {platform.python_version()}, {libraries}.\n"
        f"- Method: whole processes, warm cache unless said, timed until the output is synced; median of {repeat}. "
        "Peak RSS counts mapped file pages, and child processes."
    )


def table(race: Race) -> str:
    if not race.peer:
        return f"### {race.title}"
    lines = [
        f"### {race.title}\n",
        "| | seconds | range | peak RSS, MB | time / peer's | RSS / peer's | cache misses, MB |",
        "| --- | ---: | ---: | ---: | ---: | ---: | ---: |",
    ]
    for contender in race.contenders:
        seconds = contender.median
        cells = (
            contender.name + " (peer)" * (contender is race.peer),
            f"{seconds:.2f}",
            f"{min(contender.seconds):.2f}-{max(contender.seconds):.2f}",
            f"{contender.peak_rss / 1e6:,.0f}",
            f"{seconds / race.peer.median:.2f}",
            f"{contender.peak_rss / race.peer.peak_rss:.2f}",
            f"{contender.disk_reads / 1e6:,.0f}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def record(race: Race) -> str:
    rows = [{"name": each.name, "seconds": each.median, "peak_rss": each.peak_rss} for each in race.contenders]
    return json.dumps({"title": race.title, "contenders": rows})
