"""Copy the same fraction of every file in a folder, NBYTES in all, inside the kernel as `cp` does.

usage: copy_bytes.py TAG_DIR OUTPUT_DIR NBYTES
"""

import os
import sys
from pathlib import Path


def main(tag: Path, folder: Path, nbytes: int) -> None:
    sizes = {path: path.stat().st_size for path in tag.iterdir()}
    folder.mkdir()
    for path, size in sizes.items():
        left = min(size, size * nbytes // sum(sizes.values()))
        with path.open("rb") as source, (folder / path.name).open("wb") as target:
            while left:  # not copy_file_range, which may share blocks instead of copying them
                left -= os.sendfile(target.fileno(), source.fileno(), None, left)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
