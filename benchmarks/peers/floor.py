"""The least I/O that a conversion to bf16 needs: read the masters, write half as many bytes.

usage: floor.py TAG_DIR OUTPUT_DIR [THREADS]

It writes as fast as any way that was tried: write-back starts at once, and written pages are given back.
"""

import os
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BLOCK = 4 << 20
BLOCKS_BETWEEN_SYNCS = 64


def masters_in(path: Path) -> zipfile.ZipInfo:
    """They are saved after the moments. The few bytes of the member's header make no difference."""
    with zipfile.ZipFile(path) as archive:
        return [member for member in archive.infolist() if "/data/" in member.filename][-1]


def main(tag: Path, folder: Path, threads: int) -> None:
    blocks = []
    for path in sorted(tag.glob("*_optim_states.pt")):
        source, masters = os.open(path, os.O_RDONLY), masters_in(path)
        start, stop = masters.header_offset, masters.header_offset + masters.file_size
        blocks += [(source, offset, min(BLOCK, stop - offset)) for offset in range(start, stop, BLOCK)]
    folder.mkdir()
    output, own = os.open(folder / "bytes", os.O_WRONLY | os.O_CREAT), threading.local()
    starts = [0]
    for _, _, nbytes in blocks:
        starts.append(starts[-1] + nbytes // 2)
    os.ftruncate(output, starts[-1])

    def move(number: int) -> None:
        source, offset, nbytes = blocks[number]
        if not hasattr(own, "buffer"):
            own.buffer = memoryview(bytearray(BLOCK))
        os.preadv(source, [own.buffer[:nbytes]], offset)
        os.pwrite(output, own.buffer[: nbytes // 2], starts[number])
        os.posix_fadvise(output, starts[number], nbytes // 2, os.POSIX_FADV_DONTNEED)
        if number and number % BLOCKS_BETWEEN_SYNCS == 0:
            os.fdatasync(output)
            os.posix_fadvise(output, 0, 0, os.POSIX_FADV_DONTNEED)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(move, range(len(blocks))))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else len(os.sched_getaffinity(0)) + 2)
