from pathlib import Path

import pytest

from tests.support import ARCHIVES, Case, unpack
from tests.training_runs import Run


@pytest.fixture(scope="session")
def corpus_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    for archive in ARCHIVES:
        unpack(archive, root)
    return root


@pytest.fixture
def case(corpus_root, tmp_path):
    """Gives a private copy of a corpus case, which a test may damage."""
    return lambda name: Case.copy_of(corpus_root / name, Path(tmp_path, name))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(corpus_root, tmp_path):
    return Run(corpus_root, tmp_path / "run")
