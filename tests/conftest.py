import os
import shutil
import uuid
from pathlib import Path

import pytest

from benchmarks import minio
from tests import hub as hub_server
from tests import trainer_runs
from tests.bucket import Bucket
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


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("minio is not on the PATH; bin/test installs it where there is micromamba")
    pytest.importorskip("s3fs")
    with minio.serving(tmp_path_factory.mktemp("minio")) as port:
        relay = minio.Relay(port)
        yield minio.client(port), relay
        relay.close()


@pytest.fixture
def bucket(minio_server, monkeypatch):
    """An empty bucket, and the environment in which zero2hf and its child processes reach it."""
    s3, relay = minio_server
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("fsspec.config.conf", {})
    for name, value in minio.environment(relay.port).items():
        monkeypatch.setenv(name, value)
    s3.mkdir(name := f"b{uuid.uuid4().hex[:12]}")
    relay.reset()
    yield Bucket(name, s3, relay)
    relay.reset()


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """A Hub on the loopback interface, and the only one that this process and its children know."""
    with hub_server.serve(monkeypatch, tmp_path_factory.mktemp("hf-home")) as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def trainer_originals(tmp_path_factory):
    return trainer_runs.Originals(tmp_path_factory.mktemp("trainer"))


@pytest.fixture
def trainer_run(trainer_originals, tmp_path):
    """Gives a private copy of one of `trainer_runs.KINDS`."""
    return lambda kind="plain": shutil.copytree(trainer_originals.folder_of(kind), tmp_path / "alice" / kind)
