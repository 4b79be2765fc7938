"""Whatever happens at whichever request, a folder holds one whole model or none, and no earlier file is lost.

With ZERO2HF_EVERY_REQUEST=1, the tests that take a sample of the requests take all of them.
"""

import json
import multiprocessing
import os
import re
import threading
import time
from contextlib import contextmanager
from itertools import count

import pytest
from safetensors.torch import load

import zero2hf
from benchmarks.minio import Relay
from tests.support import bits
from tests.training_runs import RAW, wait_until
from zero2hf.filesystems import leases
from zero2hf.filesystems.files import absolute

STRIDE = 1 if os.environ.get("ZERO2HF_EVERY_REQUEST") else 29
SHARDED, SINGLE = RAW | {"max_shard_size": "10kB"}, RAW
COMPLETION = r"^POST .*\?uploadId"
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied.</Message></Error>"
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


def answer(status, body):
    return b"HTTP/1.1 %d Error\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (status, len(body), body)


def model_in(files):
    """What transformers would load: the bits of the tensors, and the config. `None` if it would fail."""
    names = ["model.safetensors"]
    if names[0] not in files and "model.safetensors.index.json" in files:
        names = set(json.loads(files["model.safetensors.index.json"])["weight_map"].values())
    if not files.keys() >= set(names):
        return None
    return {key: bits(each) for name in names for key, each in load(files[name]).items()}, files.get("config.json")


class Replacing:
    """The export of an earlier step in `out`, and a later step that is to replace it."""

    def __init__(self, bucket, steps, before, after):
        self.bucket, self.steps, self.options = bucket, steps, (before, after)
        self._contents = {}
        self.convert(1)
        self.new = self.files()
        self.convert(0)
        self.old = self.files()
        self.models = [model_in(self.old), model_in(self.new)]
        assert ("model.safetensors" in self.new) == ("max_shard_size" not in after)
        assert None not in self.models and self.models[0] != self.models[1]
        bucket.relay.reset()

    def convert(self, which=1):
        return zero2hf.convert(self.steps[which], self.bucket.url("out"), force=True, **self.options[which])

    def files(self):
        versions = self.bucket.versions("out")
        for name, version in versions.items():
            if version not in self._contents:
                self._contents[version] = self.bucket.read(f"out/{name}")
        return {name: self._contents[version] for name, version in versions.items()}

    def restore(self):
        self.bucket.relay.reset()
        self.bucket.s3.rm([self.bucket.url(f"out/{name}") for name in self.bucket.versions("out")])
        self.bucket.s3.pipe({self.bucket.url(f"out/{name}"): data for name, data in self.old.items()})

    def requests(self):
        """Those of one replacement."""
        self.convert()
        requests = self.bucket.relay.requests
        self.restore()
        return requests

    def at_request(self, moment, happen, kind=""):
        """`happen(n)` is called for each request of a `kind` from number `moment` on, where `n` is 0."""
        numbers = count(-moment)
        self.bucket.relay.on_request = lambda request: (
            happen(n) if re.search(kind, request) and (n := next(numbers)) >= 0 else None
        )

    @contextmanager
    def stalled_at(self, moment, kind=""):
        """Gives a writer's process, whose requests hang from that one on. They are delivered afterwards."""
        arrived, resumed = threading.Event(), threading.Event()
        self.at_request(moment, lambda n: arrived.set() or (resumed.wait() and None), kind)
        child = multiprocessing.get_context("fork").Process(target=self.convert)
        child.start()
        while child.is_alive() and not arrived.wait(0.02):
            pass
        self.bucket.relay.reset()
        try:
            yield child
        finally:
            resumed.set()
            wait_until(lambda: not child.is_alive())

    def kill_at(self, moment, kind=""):
        with self.stalled_at(moment, kind) as child:
            child.kill()

    def assert_nothing_is_lost(self, may_not_load=False):
        files = self.files()
        model = model_in(files)
        assert model in self.models or (may_not_load and model is None)
        if model != self.models[1]:
            assert set(self.old.values()) <= set(files.values())


@pytest.fixture
def replacing(bucket, run):
    run.save(1, 2)
    return lambda before=SHARDED, after=SHARDED: Replacing(bucket, (run.step(1), run.step(2)), before, after)


@pytest.fixture
def with_other_config(bucket, case):
    steps = case("trainer-z2").checkpoint, case("trainer-z3").checkpoint
    (steps[1] / "config.json").write_text((steps[1] / "config.json").read_text().replace("{", '{"other": 1,', 1))
    return Replacing(bucket, steps, *[{"max_shard_size": "4kB"}] * 2)


def look_before_each_request(replacing, may_not_load):
    """What a kill would leave, for all requests in one run. They are let through one at a time."""
    turn, seen = threading.Lock(), []

    def look(request):
        with turn:
            time.sleep(0.002)
            try:
                replacing.assert_nothing_is_lost(may_not_load)
                seen.append(None)
            except FileNotFoundError:  # an earlier request has just deleted what was listed
                pass
            except AssertionError:
                seen.append(request)

    replacing.bucket.relay.on_request = look
    replacing.convert()
    assert len(seen) > 20 and set(seen) == {None}
    assert replacing.files() == replacing.new


@pytest.mark.parametrize(("before", "after"), [(SHARDED, SHARDED), (SHARDED, SINGLE), (SINGLE, SHARDED)])
def test_new_weights_replace_old_ones_with_a_model_there_at_every_request(replacing, before, after):
    look_before_each_request(replacing(before, after), may_not_load=False)


def test_weights_never_meet_the_config_of_other_weights(with_other_config):
    look_before_each_request(with_other_config, may_not_load=True)


def test_a_kill_at_any_request_loses_nothing_and_a_rerun_clears_up(replacing):
    replacing = replacing()
    for moment in range(len(replacing.requests()) - 1, -1, -STRIDE):
        replacing.kill_at(moment)
        replacing.assert_nothing_is_lost()
        replacing.convert()
        assert replacing.files() == replacing.new, moment
        replacing.restore()


def test_the_parts_of_a_killed_writer_are_freed(replacing):
    replacing = replacing()
    replacing.kill_at(0, "partNumber")
    assert replacing.bucket.unfinished_uploads()
    replacing.convert()
    assert replacing.bucket.unfinished_uploads() == []


def test_one_refused_request_leaves_the_earlier_files_or_the_new(with_other_config):
    replacing, failures = with_other_config, 0
    for moment in range(len(replacing.requests()) - 12, -1, -STRIDE):
        replacing.at_request(moment, lambda n: None if n else answer(403, _DENIED))
        expected = replacing.new
        try:
            replacing.convert()
        except zero2hf.Error:
            expected, failures = replacing.old, failures + 1
        visible = {name: data for name, data in replacing.files().items() if not name.startswith(".")}
        assert visible == expected, moment
        replacing.restore()
    assert failures


def test_an_outage_leaves_a_whole_model(replacing, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    replacing = replacing()
    for moment in range(len(replacing.requests()) - 20, -1, -STRIDE):
        replacing.at_request(moment, lambda n: answer(503, b"<Error><Code>ServiceUnavailable</Code></Error>"))
        with pytest.raises(zero2hf.BucketError):
            replacing.convert()
        replacing.assert_nothing_is_lost()
        replacing.restore()


@pytest.mark.parametrize("mishap", [Relay.DROP, Relay.LOSE_ANSWER, Relay.CUT, answer(503, _SLOW_DOWN)], ids=range(4))
def test_the_driver_retries_each_kind_of_request(run, bucket, out, monkeypatch, mishap):
    monkeypatch.setattr("botocore.retryhandler.random.random", lambda: 0.01)  # its pauses
    url, spoiled = bucket.upload(run.save(1).step(1), "in"), set()

    def once_for_each_kind(request):
        if (kind := (request[:3], *re.findall(r"[?&]([\w-]+)", request), ".lock" in request)) not in spoiled:
            spoiled.add(kind)
            return mishap
        return None

    bucket.relay.on_request = once_for_each_kind
    zero2hf.convert(url, bucket.url("out"), **RAW)
    assert len(spoiled) >= 8 and sorted(bucket.versions("out")) == ["model.safetensors", "zero2hf.json"]
    run.assert_exported(1, bucket.download("out", out))


def test_a_second_writer_is_told_to_try_later(replacing):
    replacing = replacing()
    with replacing.stalled_at(2, COMPLETION) as first, pytest.raises(zero2hf.BusyError):
        replacing.convert(0)
    assert first.exitcode == 0 and replacing.files() == replacing.new


def test_a_stalled_writer_that_lost_its_lease_changes_nothing(replacing, monkeypatch):
    replacing = replacing()
    monkeypatch.setattr(leases, "_is_abandoned", lambda holder: True)
    completions = [request for request in replacing.requests() if re.search(COMPLETION, request)]
    for moment in range(0, len(completions), min(STRIDE, 4)):
        with replacing.stalled_at(moment, COMPLETION) as first:
            replacing.convert(0)
        assert first.exitcode == 1 and replacing.files() == replacing.old, moment
        replacing.restore()


def test_a_lease_is_renewed_and_else_expires(bucket, monkeypatch):
    lock = absolute(bucket.url("out/lock"))
    bucket.s3.pipe_file(str(lock), b"of another machine")
    with pytest.raises(zero2hf.BusyError), leases.Lease(lock, "busy"):
        pass
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.05)
    time.sleep(1.1)
    with leases.Lease(lock, "busy") as lease:
        first = bucket.versions("out")
        wait_until(lambda: bucket.versions("out") != first)
        lease.require_held()
    assert bucket.versions("out") == {}


def test_of_two_writers_that_both_find_no_lock_one_gets_it(bucket):
    lock = absolute(bucket.url("out/lock"))
    bucket.relay.on_request = lambda request: request[:3] == "PUT" and bucket.s3.pipe_file(str(lock), b"first") and None
    with pytest.raises(zero2hf.BusyError), leases.Lease(lock, "busy"):
        pass
    assert bucket.read("out/lock") == b"first"
