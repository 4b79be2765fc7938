import shutil

import pytest

from tests.formats.vllm.support import ARCHIVE
from tests.support import Case


@pytest.fixture(scope="session")
def vllm_corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("vllm_corpus")
    shutil.unpack_archive(ARCHIVE, root, filter="data")
    return root


@pytest.fixture
def saved(vllm_corpus, tmp_path):
    """A private copy of what vLLM saved, with the model that it had loaded."""
    return lambda name: Case.copy_of(vllm_corpus / name, tmp_path / name)
