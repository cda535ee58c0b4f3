"""Real launches: the command, the supervisor, torchrun and its workers."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess

import psutil
import pytest
from helpers import (
    RUNNER,
    STAGE1,
    STAGE2,
    all_gone,
    cli,
    column,
    finish,
    log_of,
    options,
    reaches,
    results,
    spawn,
    train,
    until,
)

from runner.runs.store import Store

SLOW_TOY = ("train.steps=5000", "objective.pause=0.02", "model.dropout=0.2")
"""A run that cannot finish before its test stops it."""


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def ranks(process):
    """Return the worker processes by rank, without their data loader processes."""
    workers = [p for p in descendants(process) if "runner.train.worker" in p.cmdline()[:4]]
    return {int(p.environ()["RANK"]): p for p in workers if p.parent() not in workers}


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    """TTS stage 2 with its critic, which has dropout. A step has 4 micro-batches, so 2 of 3 ranks also run a filler."""
    store = Store(tmp_path_factory.mktemp("runs"))
    parent = train(store, STAGE1, "train.steps=10", "unset=sample")
    settings = [f"init.from={parent.id}", "train.steps=24", "train.global_batch=8", "train.micro_batch=2"]
    settings += ["schedule.warmup_steps=4", "log.every=1", "checkpoint.every=6", "data.held_out=0.02"]
    settings += ["eval.every=8", "sample.every=8", "sample.count=4", "sample.steps=2"]

    def launch(run_id, *more):
        arguments = options("--set", [*settings, *more])
        return spawn("launch", STAGE2, "--runs", store.folder, "--run-id", run_id, *arguments)

    return store, settings, launch


@pytest.mark.long
@pytest.mark.full
def test_resume_is_exact_and_the_number_of_processes_changes_only_rounding(speech):
    store, settings, launch = speech
    three = ("parallel.processes_per_node=3", "data.workers=2")
    finish(launch("unbroken", *three))

    run, process = store.run("broken"), launch("broken", *three)
    reaches(run, 3)
    everyone = descendants(process)
    assert len(everyone) == 2 + 3 + 3 * 2
    process.terminate()
    assert "runner resume broken" in finish(process, 75)
    stopped = run.status()
    assert stopped["state"] == "stopped" and 3 <= stopped["step"] < 16
    assert stopped["checkpoints"][-1] == stopped["step"] == column(run, "step")[-1]
    all_gone(everyone)

    process = spawn("resume", run.folder)
    reaches(run, 19)
    everyone, saver = descendants(process), ranks(process)[0]
    # If rank 0 outlived another rank it would save, and no step would be lost.
    saver.suspend()
    os.killpg(process.pid, signal.SIGKILL)
    saver.kill()
    finish(process, -signal.SIGKILL)
    all_gone(everyone)
    lost = run.status()
    assert lost["state"] == "lost" and lost["checkpoints"][-1] < column(run, "step")[-1]

    finish(spawn("resume", run.folder))
    unbroken = store.run("unbroken")
    assert results(run) == results(unbroken)
    assert column(run, "step") == list(range(1, 25))
    for name in ("step-00000008/3.wav", "step-00000024/0.wav"):
        assert (run.samples / name).read() == (unbroken.samples / name).read()

    for other in (train(store, STAGE2, *settings, f"parallel.processes_per_node={count}") for count in (1, 2)):
        for key in ("loss", "loss/critic", "grad_norm"):
            assert column(other, key) == pytest.approx(column(unbroken, key), rel=1e-3 if "norm" in key else 1e-4)
        for key in ("lr", "lr/speaker", "lr/critic"):
            assert column(other, key) == column(unbroken, key)
        assert other.metrics()[-1]["eval/loss"] == pytest.approx(unbroken.metrics()[-1]["eval/loss"], rel=1e-4)


def test_a_failure_shows_the_failing_ranks_cause_first(store, toy, monkeypatch):
    monkeypatch.setenv("MY_LOGIN", "hunter2")
    settings = ["parallel.processes_per_node=2", "objective.crash_step=6", "objective.nonfinite_steps=[2]"]
    settings += ['launch.secrets=["MY_LOGIN"]', "objective.say=MY_LOGIN"]
    output = finish(spawn("launch", toy, "--run-id", "r", *options("--set", settings)), 1)
    cause = "Rank 1 failed: ZeroDivisionError: the toy broke"
    assert output.index(cause) < output.index("Traceback") and output.count("Traceback") == 1
    assert "ChildFailedError" not in output and "Connection" not in output
    status = store.run("r").status()
    assert (status["state"], status["message"], status["checkpoints"]) == ("failed", cause, [4])
    # Only rank 1 saw the NaN of step 2.
    assert column(store.run("r"), "skipped_steps") == [0, 1, 1, 1, 1]
    assert "said [secret]" in output
    assert not any(b"hunter2" in store.folder.fs.cat_file(file) for file in store.folder.fs.find(store.folder.uri))


@pytest.mark.full
def test_a_lost_worker_restarts_all_and_a_signal_to_one_rank_stops_all(store, toy):
    settings = [*SLOW_TOY, "parallel.processes_per_node=2", "launch.max_restarts=1", "data.workers=1"]
    run, process = store.run("r"), spawn("launch", toy, "--run-id", "r", *options("--set", settings))
    reaches(run, 6)
    ranks(process)[1].kill()
    until(lambda: "Resuming from step" in log_of(run))
    reaches(run, run.status()["step"] + 5)
    os.killpg(ranks(process)[1].pid, signal.SIGTERM)
    output = finish(process, 75)
    assert "Rank 1 was killed by signal 9" in output and "restart 1 of 1" in output
    step = run.status()["step"]
    assert run.checkpoint().step == step
    uninterrupted = train(store, toy, *SLOW_TOY, "objective.pause=0", stop_after=step)
    assert column(run, "loss") == pytest.approx(column(uninterrupted, "loss"), rel=1e-4)


def test_a_detached_run_is_stopped_and_resumed(store, toy):
    command = [*RUNNER, "launch", toy, "--detach", *options("--set", SLOW_TOY)]
    run = store.find(subprocess.run(command, capture_output=True, text=True, check=True).stdout.removesuffix("\n"))
    try:
        assert cli("resume", run.id).code == 2
        # The first stop comes during start-up.
        assert cli("stop", run.id).code == 0 and (run.status()["state"], run.status()["step"]) == ("stopped", 0)
        assert cli("resume", run.id, "--detach").out == f"{run.id}\n"
        reaches(run, 2)
        assert cli("stop", run.id).code == 0 and cli("wait", run.id).code == 75
        assert 2 <= run.checkpoint().step == run.status()["step"]
    finally:
        cli("stop", run.id)


def test_a_terminal_gets_a_progress_bar_and_ctrl_c_saves(store, toy):
    terminal, device = pty.openpty()
    command = [*RUNNER, "launch", toy, "--run-id", "r", *options("--set", [*SLOW_TOY, "name=[red]x"])]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(command, stdout=device, stderr=device, env=environment, start_new_session=True)
    os.close(device)
    shown, interrupted = b"", False
    with contextlib.suppress(OSError):
        while chunk := os.read(terminal, 1 << 16):
            shown += chunk
            if b"steps/s" in shown and not interrupted:
                interrupted = True
                os.killpg(process.pid, signal.SIGINT)
    os.close(terminal)
    assert process.wait(60) == 75
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", shown.decode())
    assert re.search(r"\[red\]x ━\S+ +\d+/5000 loss [\d.]+  lr 1.00e-02  [\d.]+ steps/s  \d:\d\d:\d\d left", text), text
    assert "step 1/5000" not in text
    status = json.loads(cli("status", "r", "--json").out)
    assert status["checkpoints"][-1] == status["step"] > 0


def test_a_config_error_that_only_a_worker_finds_is_bad_input_and_is_not_retried(store, toy):
    settings = ['optimizer.groups.a.match=["nothing"]', "launch.max_restarts=3", "parallel.processes_per_node=2"]
    output = finish(spawn("launch", toy, *options("--set", settings)), 2)
    assert "matches no trained parameter" in output and "Traceback" not in output and "restart 1" not in output
