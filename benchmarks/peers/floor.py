"""The least I/O that a conversion to bf16 needs: read the masters, write half as many bytes.

usage: floor.py TAG_DIR OUTPUT_DIR PARAMETERS
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = 4 << 20


def move(source: Path, nbytes: int, output: int, start: int) -> None:
    # Any third of the file costs the same as the third that holds the masters.
    buffer = memoryview(bytearray(BLOCK))
    with source.open("rb", buffering=0) as file:
        for offset in range(0, nbytes, BLOCK):
            count = file.readinto(buffer[: nbytes - offset])
            os.pwrite(output, buffer[: count // 2], start + offset // 2)


def main(tag: Path, folder: Path, parameters: int) -> None:
    sources = sorted(tag.glob("*_optim_states.pt"))
    share = parameters // len(sources)
    folder.mkdir()
    with (folder / "bytes").open("wb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(move, s, 4 * share, file.fileno(), 2 * share * i) for i, s in enumerate(sources)]
        for job in jobs:
            job.result()


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
