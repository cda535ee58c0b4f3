"""Scripts under the real torchrun, on this machine."""

import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
from helpers import STAGE1, advised, all_gone, cli, files_in, finish, log_of, options, reaches, spawn, until
from script_jobs import AWKWARD, EXAMPLES, seen, write_probe

from runner import api
from runner.agent.script.ending import combined, rank_outcome
from runner.agent.script.metrics import MetricsRelay
from runner.errors import Exit
from runner.launch.submit import amended, plan_launch, plan_resume
from runner.runs.attempt import Health
from runner.runs.store import Store


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A run on three ranks that fails, restarts, is stopped, and is resumed after its folder is gone."""
    folder = tmp_path_factory.mktemp("script $HOME %j")
    manifest = write_probe(folder / "code", "wait/fail/wait wait/die/exit slow/litter/finish")
    (folder / "code/.env").write_text("A=1")
    settings = ["parallel.processes_per_node=3", "launch.max_restarts=1", 'launch.secrets=["MY_SECRET"]']
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MY_SECRET", "s3cr3t-value")
        handle = api.launch(api.resolve(manifest, settings), runs=folder / "runs", run_id="r")
        run = Store(folder / "runs").run("r")
        until(lambda: seen(run, 2, 0) and seen(run, 2, 1) and (run.output / "exiting").exists())
        stopped = cli("stop", run.folder)
        status = handle.status()
        shutil.rmtree(manifest.parent)
        resumed = cli(*advised(stopped.out, "resume"))
    return run, status, stopped, resumed


def test_arguments_arrive_as_text_and_secrets_are_passed_but_not_stored(history):
    run, *_ = history
    assert [seen(run, attempt, rank)["args"] for attempt in (1, 3) for rank in (0, 1)] == [AWKWARD] * 4
    assert "started 1-0 with [secret]" in log_of(run) and ".env" not in seen(run, 1)["files"]
    assert not any(b"s3cr3t" in data for data in files_in(run.folder).values())


def test_a_failure_ends_the_other_ranks_and_restarts_as_a_new_attempt(history):
    run, status, *_ = history
    assert "Rank 1 of the script ended with code 3" in log_of(run) and (run.output / "saved-1-0").exists()
    assert (status["attempt"], status["restarts"]) == (2, 1)


def test_a_rank_can_save_after_sigterm_has_killed_its_peer(history):
    run, status, stopped, _ = history
    assert (status["state"], status["exit_code"]) == ("stopped", 75) and (run.output / "saved-2-0").exists()
    assert "did not handle SIGTERM" in stopped.out and "Exact resume is up to the script" in stopped.out


def test_a_rank_that_is_already_exiting_is_not_killed_by_a_late_sigterm(history):
    assert (history[0].output / "exited").exists()


def test_a_resume_runs_the_stored_copy_and_waits_for_the_slowest_rank(history):
    run, *_, resumed = history
    assert resumed.code == 0 and "uses its stored copy" in resumed.out and "up to the script" in resumed.out
    assert (run.output / "late").exists() and "has finished" in cli("resume", run.folder).err


def test_files_written_beside_the_code_are_kept_with_a_warning(history):
    run, *_, resumed = history
    assert "wrote result.txt in its working directory" in resumed.out
    assert files_in(run.latest().folder / "working-directory") == {"0/result.txt": b"beside the code"}


def test_the_commands_that_watch_a_run_work(history, tmp_path):
    run, store = history[0], ("--runs", history[0].folder.parent)
    assert [record["score"] for record in api.find(run.folder.uri).metrics()] == [0.1, 0.2, 0.3]
    assert "0.3" in cli("ls", "--metric", "score", *store).out and "finished" in cli("ls", *store).out
    assert run.output.name in cli("status", "r", *store).out and cli("wait", "r", *store).code == 0
    assert cli("report", "r", "--out", tmp_path / "report.html", *store).code == 0
    assert all(words in (tmp_path / "report.html").read_text() for words in ("score", "ended with code 3"))
    before = files_in(run.folder)
    assert cli("gc", *store).out == "Freed 0 B.\n" and files_in(run.folder) == before
    assert cli("download", "r", "--out", tmp_path / "copy", *store).code == 0
    assert files_in(tmp_path / "copy") == files_in(run.output)
    assert "not a new or empty folder" in cli("download", "r", "--out", tmp_path / "copy", *store).err


@pytest.mark.parametrize(
    "command",
    [
        *(("eval",), ("fork",), ("resume", "--step", "1"), ("export", "--out", "x")),
        ("sample", "--prompt", "a", "--out", "x"),
    ],
)
def test_commands_that_need_a_checkpoint_refuse_a_script_run(history, command):
    result = cli(command[0], history[0].folder, *command[1:])
    assert result.code == 2 and "is a script run" in result.err and "runner download" in result.err


def test_a_script_cannot_be_a_parent_and_has_no_model_or_data(history, store, tmp_path):
    manifest = write_probe(tmp_path / "code")
    for command, words in (
        (("launch", STAGE1, "--set", f"init.from={history[0].folder}"), "is a script run"),
        (("check", STAGE1, "--set", f"init.from={manifest}"), "cannot be an earlier stage"),
        (("check", manifest, "--model"), "remove --model"),
        (("prepare", manifest), "nothing to prepare"),
        (("sample", manifest, "--prompt", "a", "--out", tmp_path / "x"), "has a [script]"),
        (("new", "script", tmp_path / "x"), "[script]"),
        (("resume", history[0].folder, "--set", "train.steps=5"), "no effect on a [script]"),
    ):
        result = cli(*command)
        assert result.code == 2 and words in result.err, result.err


@pytest.fixture
def stopped_run(store, tmp_path):
    attempt = plan_launch(api.resolve(write_probe(tmp_path / "code")), store, "r").open_attempt(None)
    attempt.report(Health("stopped"))
    return store.run("r")


def test_changed_code_needs_upgrade_and_changed_arguments_need_allow_change(stopped_run, tmp_path):
    def plan(*settings, **flags):
        return plan_resume(stopped_run, amended(stopped_run, settings), **flags)

    (tmp_path / "code/helper.py").write_text("VERSION = 22\n")
    assert plan().folder is None and "has changed, but the run uses its stored copy" in plan().notes[0]
    assert b"VERSION = 22" in plan(upgrade=True).folder.archive
    with pytest.raises(api.UserError, match="Add --upgrade"):
        plan('script.exclude=["a"]')
    assert plan("script.options.lr=1")
    (stopped_run.output / "checkpoint").write(b"")
    with pytest.raises(api.UserError, match="Add --allow-change"):
        plan("script.options.lr=1")
    assert "Changed script.options.lr" in plan("script.options.lr=1", allow_change=True).notes[0]
    assert cli("rm", "r").code == 0 and not stopped_run.folder.exists()


def test_metrics_after_a_checkpoint_are_superseded_and_bad_lines_are_reported(stopped_run, tmp_path):
    said, file = [], tmp_path / "metrics"
    relay = MetricsRelay(stopped_run.latest(), file, said.append)
    lines = [{"step": 1, "a": 1}, {"step": 2, "a": 2}, {"step": 3, "a": 3}, "text", {"step": 2, "a": float("nan")}]
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"step": 9')
    relay.poll()
    assert stopped_run.metrics() == [{"step": 1, "a": 1}, {"step": 2, "a": None}]
    assert stopped_run.status()["step"] == 2 and len(said) == 1
    with file.open("a") as unfinished:
        unfinished.write(', "a": 9}')
    relay.poll(exited=True)
    assert stopped_run.metrics()[-1] == {"step": 9, "a": 9}


@pytest.mark.parametrize(
    ("ranks", "code", "words"),
    [
        ([(0, None), (0, None)], Exit.FINISHED, ""),
        ([(0, None), (0, "stop")], Exit.STOPPED, ""),
        ([(75, "stop"), (143, "stop")], Exit.STOPPED, ""),
        ([(1, "stop"), (-15, "stop")], Exit.STOPPED, "did not handle SIGTERM"),
        ([(0, "stop"), (1, "stop")], Exit.FAILED, "After SIGTERM, rank 1"),
        ([(0, "failure"), (-15, None)], Exit.FAILED, "Rank 1 of the script was killed by signal 15"),
        ([(75, None)], Exit.FAILED, "code 75"),
    ],
)
def test_what_the_ranks_exit_codes_mean(ranks, code, words):
    outcome = combined(rank_outcome(rank, exit_code, rank, reason) for rank, (exit_code, reason) in enumerate(ranks))
    assert outcome.exit_code == code and words in outcome.cause


def test_a_script_does_not_outlive_a_killed_agent(store, tmp_path):
    api.launch(api.resolve(write_probe(tmp_path / "code", "wait")), run_id="r")
    script = psutil.Process(until(lambda: seen(store.run("r"), 1))["pid"])
    os.kill(store.run("r").latest().read("status")["supervisor"]["pid"], signal.SIGKILL)
    assert all_gone([script]) and "was lost" in cli("wait", "r").err


@pytest.mark.full
@pytest.mark.parametrize("example", ["torch", "accelerate"])
def test_the_example_trains_on_two_processes(store, example):
    output = finish(spawn("launch", EXAMPLES / example / f"{example}.toml", "--run-id", "r"))
    assert float(output.partition("Saved step 200, with loss ")[2].split(".\n")[0]) < 1e-6
    assert {"checkpoint.pt", "step-200/random_states_1.pkl"} & files_in(store.run("r").output).keys()


@pytest.mark.full
def test_the_trainer_example_saves_on_ctrl_c_and_resumes(store):
    settings = options("--set", ["script.options.max_steps=100000", "script.options.logging_steps=1"])
    process, run = spawn("launch", EXAMPLES / "trainer/trainer.toml", "--run-id", "r", *settings), store.run("r")
    reaches(run, 1)
    process.send_signal(signal.SIGINT)
    finish(process, code=75)
    step = run.status()["step"]
    output = finish(spawn("resume", "r", "--set", f"script.options.max_steps={step + 3}", "--allow-change"))
    assert f"Resuming from checkpoint-{step}." in output and Path(run.output.uri, "final/model.safetensors").exists()
    assert [record["step"] for record in run.metrics()] == list(range(1, step + 4))
