"""The hooks beside a trainer that deletes steps, and when things go wrong. None of it may reach training."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import zero2hf
from tests.support import load_strictly
from tests.training_runs import RAW, REPOSITORY, statuses, wait_until
from zero2hf.hooks import ConvertCallback, convert_in_background, wait_for_conversions


def test_a_killed_process_is_reported_and_replaced(run, tmp_path, caplog):
    pid_file = tmp_path / "pid"
    options = RAW | {"then": ["sh", "-c", 'if [ {step} = 1 ]; then echo $PPID >"$0"; kill -9 $PPID; fi', pid_file]}
    convert_in_background(run.save(1).step(1), **options)
    pid = int(wait_until(lambda: pid_file.exists() and pid_file.read_text()))
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    run.save(2, 3).optimizer_file(3).unlink()
    convert_in_background(run.step(2), **options)
    convert_in_background(run.step(3), **options)

    result = wait_for_conversions()
    assert not result.ok and [step.status for step in result.steps] == ["failed", "converted", "failed"]
    assert f"status {-signal.SIGKILL}" in result.steps[2].error
    assert result.steps[0].error in caplog.text and "lacks rank 0" in caplog.text
    run.assert_exported(2)


def test_wrong_calls_are_logged_not_raised(run, tmp_path, caplog):
    convert_in_background(tmp_path / "nowhere")
    convert_in_background(run.save(1).step(1), dtype="int4")
    assert "nowhere cannot be read" in caplog.text and "--dtype cannot be" in caplog.text
    assert statuses(wait_for_conversions()) == [(None, "failed")] * 2


def test_a_callback_refuses_wrong_options_before_training():
    with pytest.raises(zero2hf.UsageError, match="same folder for every step"):
        ConvertCallback(Path("one"))
    with pytest.raises(zero2hf.UsageError, match="is a URL"):
        ConvertCallback("hdfs://node/{step}")


class Gate:
    """A command for `then` that keeps the background process waiting until it is opened."""

    def __init__(self, folder):
        self.reached, self.opened = folder / "reached", folder / "opened"
        script = 'touch "$0"; for i in $(seq 3000); do [ -e "$1" ] && exit; sleep 0.05; done; exit 1'
        self.command = ["sh", "-c", script, self.reached, self.opened]


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path)
    yield gate
    gate.opened.touch()
    wait_for_conversions()


def train(run, numbers, *arguments, **options):
    """As a Trainer with `save_total_limit=1`."""
    for number in numbers:
        run.save(number)
        shutil.rmtree(run.step(number - 1), ignore_errors=True)
        convert_in_background(run.step(number), *arguments, **options, **RAW)


def test_two_deleted_steps_are_held_and_a_third_is_missed(run, out, gate):
    train(run, [1], out / "{step}", then=gate.command)
    wait_until(gate.reached.exists)
    train(run, [2, 3, 4, 5], out / "{step}", then=gate.command)
    assert len(list(run.folder.rglob("global_step*"))) == 4  # the newest is there twice
    gate.opened.touch()

    result = wait_for_conversions()
    assert not result.ok and [step.step for step in result.steps if step.error] == [4]
    assert sorted(os.listdir(out)) == ["1", "2", "3", "5"]
    for number in (1, 2, 3, 5):
        run.assert_exported(number, out / str(number))
    assert list(run.folder.rglob("global_step*")) == [run.step(5) / "global_step5"]


def test_a_step_that_is_half_deleted_is_converted_from_its_links(run, out, gate):
    train(run, [1], out / "{step}", then=gate.command)
    wait_until(gate.reached.exists)
    train(run, [2], out / "{step}", then=gate.command)
    os.unlink(next(run.step(2).rglob("*model_states.pt")))
    gate.opened.touch()
    assert wait_for_conversions().ok
    run.assert_exported(2, out / "2")


def test_the_last_step_is_held_when_the_trainer_keeps_only_its_best(run, out):
    train(run, [1, 2, 3], out, only_last=True)
    shutil.rmtree(run.step(3))
    assert len(list(run.folder.rglob("global_step*"))) == 1
    assert statuses(wait_for_conversions()) == [(3, "converted")]
    run.assert_exported(3, out)


@pytest.fixture(params=["with hard links", "without"])
def any_file_system(request, tmp_path, monkeypatch):
    if request.param == "without":
        (tmp_path / "site").mkdir()
        refusal = "import os\ndef link(*_, **__): raise PermissionError\nos.link = link\n"
        (tmp_path / "site/sitecustomize.py").write_text(refusal)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))


@pytest.mark.usefixtures("any_file_system")
def test_without_an_output_exports_go_with_their_steps_and_the_last_stays(run, tmp_path):
    log = tmp_path / "log"
    log.touch()
    for number in (1, 2, 3):
        train(run, [number], then=["sh", "-c", 'echo "$1" >>"$0"', log, "{output}"])
        wait_until(lambda done=number: len(log.read_text().splitlines()) == done)
        assert [path.parent for path in run.folder.rglob("*.safetensors")] == [run.step(number) / "hf"]
        run.assert_exported(number, log.read_text().splitlines()[-1])  # a job that the command queues will find it

    result = wait_for_conversions()
    assert result.ok and [step.output_dir for step in result.steps] == [run.folder / "hf/checkpoint-3", None, None]
    run.assert_exported(3, run.step(3) / "hf")
    shutil.rmtree(run.step(3))
    run.assert_exported(3)


def test_an_export_that_someone_else_made_or_counts_on_stays(run):
    zero2hf.convert(run.save(1).step(1), **RAW)
    convert_in_background(run.step(1), **RAW)
    convert_in_background(run.save(2).step(2), then="rm -r {checkpoint}", **RAW)
    wait_until(lambda: not run.step(2).exists())
    shutil.rmtree(run.step(1))
    assert wait_for_conversions().ok
    run.assert_exported(1)
    run.assert_exported(2)


def test_a_command_that_publishes_ends_on_the_newest_and_a_sweep_retries_it(run, tmp_path):
    published, obstacle = tmp_path / "published", tmp_path / "obstacle"
    script = 'case "$1" in *checkpoint-2*) [ ! -e "$3" ] || exit; esac; cp -rT "$1" "$2"; echo >>"$2.log"'
    then = ["sh", "-c", script, "sh", "{output}", published, obstacle]
    obstacle.touch()
    for number in (1, 2, 3, 4):
        convert_in_background(run.save(number).step(number), then=then, **RAW)
    assert [step.step for step in wait_for_conversions().steps if step.error] == [2]
    run.assert_exported(4, published)
    obstacle.unlink()
    assert zero2hf.sweep(run.folder, then=then, **RAW).ok
    run.assert_exported(4, published)
    assert published.with_suffix(".log").read_text() == "\n" * 5


def test_a_sweep_lets_go_of_what_a_killed_training_held(run, out):
    code = (
        "import os, sys; from zero2hf.hooks import convert_in_background;"
        "convert_in_background(*sys.argv[1:], only_last=True, raw=True); os.killpg(0, 9)"
    )
    subprocess.run([sys.executable, "-c", code, run.save(1).step(1), out], cwd=REPOSITORY, start_new_session=True)
    assert len(list(run.folder.rglob("global_step1"))) == 2
    assert zero2hf.sweep(run.folder, **RAW).ok
    assert len(list(run.folder.rglob("global_step1"))) == 1


@pytest.fixture
def hub(corpus_root, tmp_path, monkeypatch):
    """Serves one config under any model's name."""
    config, commit = (corpus_root / "z2-bf16-w2/base/config.json").read_bytes(), "a" * 40
    listing = [{"type": "file", "path": "config.json", "rfilename": "config.json", "size": len(config), "oid": commit}]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = listing if "/tree/" in self.path else {"id": "org/base", "sha": commit, "siblings": listing}
            body = json.dumps(answer).encode() if self.path.startswith("/api/") else config
            self.send_response(200)
            for name, value in {"Content-Length": len(body), "ETag": commit, "X-Repo-Commit": commit}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


@pytest.mark.usefixtures("hub")
def test_a_download_draws_no_bars_in_the_training_log(run, out, capfd):
    convert_in_background(run.save(1).step(1), out / "{step}", config="org/base")
    assert wait_for_conversions().ok
    assert not re.search(r"\r|%\|", capfd.readouterr().err)
    load_strictly(out / "1")
