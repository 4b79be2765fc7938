"""What the hooks do when things go wrong. None of it may reach training."""

import os
import signal
from pathlib import Path

import pytest

import zero2hf
from tests.training_runs import RAW, statuses, wait_until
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
