import tarfile
from pathlib import Path

ARCHIVE = Path(__file__).parents[2] / "corpus" / "vllm.tar.xz"
with tarfile.open(ARCHIVE) as tar:
    CASES = [name for name in tar.getnames() if "/" not in name]


def model_of(case):
    return case.root / "expected" / "model"
