import pytest

from tests.hooks.runs import Run


@pytest.fixture
def run(corpus_root, tmp_path):
    return Run(corpus_root, tmp_path / "run")
