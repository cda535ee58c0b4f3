"""Exit codes are accurate, and the commands that error messages suggest work."""

import errno
import io
import os
import pty
import signal
import subprocess
from unittest import mock

import psutil
import pytest
from helpers import RUNNER, advised, cli, cli_with_workers, finish, reaches, spawn, train, until
from rich.console import Console

from runner.errors import Exit, UserError
from runner.runs import attempt as attempts


@pytest.mark.parametrize(
    ("call", "code", "phrases"),
    [
        ("os.link", errno.EPERM, ("cannot make hard links", "s3://")),
        ("os.replace", errno.ENOSYS, ("cannot rename", "s3://")),
        ("os.mkdir", errno.EROFS, ("Read-only", "--runs")),
    ],
)
def test_a_store_that_cannot_hold_runs_is_refused_at_launch_and_in_doctor(store, toy, call, code, phrases):
    from runner.launch import doctor

    with mock.patch(call, side_effect=OSError(code, os.strerror(code))):
        result = cli("launch", toy, "--detach")
        with pytest.raises(UserError) as refusal:
            doctor._store(store)
    assert result.code == 2 and all(text in result.err and text in str(refusal.value) for text in phrases)
    assert store.folder.names() == []


@pytest.mark.long
def test_a_closed_pipe_leaves_the_exit_code_alone(store, toy):
    process = subprocess.Popen([*RUNNER, "launch", toy, "--run-id=r"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(300) == 0 and store.find("r").status()["state"] == "finished"


@pytest.mark.long
@pytest.mark.full
def test_a_closed_terminal_stops_the_run_with_75(store, toy):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *RUNNER, "launch", toy, "--run-id=r", "--set=train.steps=99999"]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    reaches(store.run("r"), 1)
    os.close(ours)
    assert process.wait(300) == Exit.STOPPED and store.find("r").status()["checkpoints"]


@pytest.mark.long
@pytest.mark.full
def test_a_suspended_run_says_so_and_keeps_its_unsaved_steps(store, toy, monkeypatch):
    process, run = (
        spawn("launch", toy, "--run-id=r", "--set=train.steps=99999", "--set=unset=checkpoint"),
        store.run("r"),
    )
    reaches(run, 2)
    for member in (launcher := psutil.Process(process.pid), *launcher.children(recursive=True)):
        member.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patched:
            patched.setattr(attempts, "STALE_SECONDS", -1)
            until(lambda: "suspended" in cli("status", "r").out, 10)
            refused = cli("resume", "r")
            assert "suspended" in cli("ls").out and refused.code == 2 and "kill -CONT" in refused.err
        step = run.status()["step"]
        assert cli(*advised(refused.err, "stop")).code == 0 and run.status()["checkpoints"][-1] >= step
        launcher.resume()
        finish(process, Exit.STOPPED)
    finally:
        process.kill()


def test_a_wrong_structural_setting_at_step_0_is_fixed_by_the_resume_that_is_advised(store, toy, tmp_path):
    train(store, toy, run_id="parent")
    elsewhere = ("--runs", tmp_path / "my runs", "--set", f"init.from={store.folder}/parent")
    failed = cli_with_workers("launch", toy, *elsewhere, "--set", "model.width=9")
    assert failed.code == 2 and "--set may change any setting" in failed.err
    assert cli_with_workers(*advised(failed.err, "resume"), "--set", "model.width=8").code == 0


@pytest.mark.parametrize("columns", [40, 60, 80, 200])
def test_the_progress_bar_never_truncates_the_step_count(store, toy, columns, monkeypatch):
    from runner.cli import follow

    attempt = train(store, toy, "name=a-name-of-the-usual-length", "train.steps=1").latest()
    attempt.write("progress", attempt.read("progress") | {"step": 1200, "steps": 120000})
    monkeypatch.setattr("rich._console", Console(file=(shown := io.StringIO()), width=columns))
    bar = follow._ProgressDisplay()
    bar.progress(attempt)
    bar.close()
    (line,) = shown.getvalue().splitlines()
    assert "1200/120000" in line and "loss" in line and len(line) <= columns
