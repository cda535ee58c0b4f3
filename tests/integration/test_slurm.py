"""Tests against a real Slurm cluster. Start it with: eval "$(.ci/test-slurm up)"."""

import os
import subprocess

import pytest
from helpers import cli, log_of, options, reaches, results, status_of, train, unavailable, until
from script_jobs import AWKWARD, seen, write_probe


@pytest.fixture
def submit(store, toy):
    if "TEST_SLURM" not in os.environ:
        unavailable('there is no Slurm: eval "$(.ci/test-slurm up)" starts one')

    def launch(run_id, *settings, manifest=toy):
        result = cli("launch", manifest, "--on", "slurm", "--detach", "--run-id", run_id, *options("--set", settings))
        assert (result.code, result.out) == (0, f"{run_id}\n"), result.err
        return store.run(run_id)

    yield launch
    subprocess.run(["scancel", f"--user={os.getuid()}"], check=True)


@pytest.mark.slurm
def test_two_nodes_that_reach_their_time_limit_are_requeued_and_end_as_an_unbroken_run(submit, store, toy):
    unbroken = train(store, toy, "train.steps=130", "parallel.processes_per_node=2", "parallel.threads=1")
    limit = ("launch.slurm.minutes=2", "launch.grace_seconds=20", "launch.max_restarts=0", "parallel.threads=1")
    # The signal comes within 70 seconds, and these steps take longer.
    run = submit("long", "train.steps=130", "objective.pause=0.27", "parallel.nodes=2", *limit)
    until(lambda: status_of(run)["state"] not in ("pending", "running"), timeout=900)
    assert status_of(run)["state"] == "finished" and len(run.attempts()) > 1, log_of(run)
    assert "Resuming from step" in log_of(run) and status_of(run)["restarts"] == 0 and results(run) == results(unbroken)


@pytest.mark.slurm
def test_stop_resume_and_rm_work_and_status_gives_the_reason(submit, store, toy, tmp_path, monkeypatch):
    refused = cli("launch", toy, "--on", "slurm", "--set", "launch.slurm.partition=none")
    assert refused.code == 2 and "partition" in refused.err and not store.runs()

    monkeypatch.setenv("RUNNER_RUNS", str(tmp_path / "100%j $(x) 'runs'"))
    run = type(store)().run(submit("queued", "launch.slurm.partition=closed", "train.steps=100000").id)
    until(lambda: "is queued (PartitionDown)" in status_of(run)["message"])
    assert cli("rm", "queued").code == cli("resume", "queued").code == 2
    assert cli("stop", "queued").code == 0 and status_of(run)["state"] == "stopped"

    assert cli("resume", "queued", "--detach", "--set", "launch.slurm.partition=main").code == 0
    reaches(run, 2)
    subprocess.run(["scancel", "--name", status_of(run)["job"]["id"]], check=True)
    until(lambda: status_of(run)["state"] == "stopped")
    assert "cancelled" in status_of(run)["message"] and run.checkpoint().step == status_of(run)["step"]
    assert (run.latest().folder / "slurm.log").exists()

    assert cli("resume", "queued", "--detach").code == 0
    reaches(run, run.checkpoint().step + 2)
    assert cli("stop", "queued").code == 0 and run.checkpoint().step == status_of(run)["step"]
    until(lambda: not subprocess.check_output(["squeue", "--noheader"]))
    assert cli("rm", "queued").code == 0


@pytest.mark.slurm
def test_a_script_on_two_nodes_gets_its_arguments_and_saves_on_a_stop(submit, tmp_path):
    run = submit("script", "parallel.nodes=2", manifest=write_probe(tmp_path / "code", "wait/wait"))
    until(lambda: seen(run, 1, 0) and seen(run, 1, 1))
    assert cli("stop", "script").code == 0 and status_of(run)["state"] == "stopped", log_of(run)
    assert seen(run, 1, 1)["args"] == AWKWARD and {"saved-1-0", "saved-1-1"} <= set(run.output.names())


def test_the_batch_job_reserves_the_resources_and_holds_no_secret(store, toy, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hidden-value")
    settings = ("parallel={nodes=2, processes_per_node=4, device='cuda'}", "data.workers=2", "resources.memory=64Gi")
    settings += ('launch.secrets=["HUB_TOKEN"]', 'launch.slurm={minutes=60, options=["--comment=a b"]}')
    out = cli("launch", toy, "--on", "slurm", "--dry-run", *options("--set", settings)).out
    assert "--nodes=2 --ntasks-per-node=1 --cpus-per-task=12 --gpus-per-node=4 --mem=65536M --time=60" in out
    assert "--signal=TERM@330" in out and "'--comment=a b'" in out and "hidden-value" not in out
    assert "leaves no time" in cli("launch", toy, "--on", "slurm", "--set", "launch.slurm.minutes=5").err
    monkeypatch.setenv("PATH", "")
    assert "Slurm is not installed" in cli("launch", toy, "--on", "slurm").err
