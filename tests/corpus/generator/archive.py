"""Pack a folder of cases: `python -m tests.corpus.generator.archive FOLDER ARCHIVE`."""

from __future__ import annotations

import argparse
import lzma
import tarfile
from pathlib import Path


def pack(folder: Path, archive: Path) -> None:
    """The same files give the same bytes: members are sorted, and have no times or owners."""
    with (
        lzma.open(archive, "wb", preset=9 | lzma.PRESET_EXTREME) as stream,
        tarfile.open(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        for path in sorted(folder.rglob("*")):
            member = tarfile.TarInfo(path.relative_to(folder).as_posix())
            if path.is_dir():
                member.type, member.mode = tarfile.DIRTYPE, 0o755
                tar.addfile(member)
                continue
            member.size, member.mode = path.stat().st_size, 0o644
            with path.open("rb") as content:
                tar.addfile(member, content)


def main() -> None:
    parser = argparse.ArgumentParser(description="Pack a folder of cases into a reproducible xz archive.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("archive", type=Path)
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    pack(options.folder, options.archive)


if __name__ == "__main__":
    main()
