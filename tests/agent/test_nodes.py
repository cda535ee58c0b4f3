"""Multi-node jobs as several `runner job` processes on this machine. The test acts as the scheduler."""

import json
import os
import re
import signal
from dataclasses import asdict

import psutil
import pytest
from helpers import all_gone, cli, column, finish, log_of, options, spawn, train, trains_after_resumes, until

from benchmarks.faults.launches import HERE, Gate

SETTINGS = ("train.steps=100", "objective.pause=0.02", "model.dropout=0.2")


@pytest.fixture
def node(store, toy):
    def start(rank, *settings):
        variables = {"RUNNER_MASTER_ADDR": "127.0.0.1", "RUNNER_JOB_ID": "one", "RUNNER_REPLACED": "1"}
        variables |= {"RUNNER_NODE_RANK": str(rank)}
        arguments = options("--set", [*SETTINGS, "parallel.nodes=2", *settings])
        return spawn("job", toy, "--run-id", "r", *arguments, env=os.environ | variables)

    return start


@pytest.mark.long
@pytest.mark.full
def test_a_run_survives_the_eviction_and_the_loss_of_each_node(node, store, toy):
    run, nodes = store.run("r"), [node(0, "launch.max_restarts=2"), node(1)]
    faults = ((1, signal.SIGTERM), (0, signal.SIGTERM), (1, signal.SIGKILL), (0, signal.SIGKILL))
    for number, (rank, how) in enumerate(faults):
        trains_after_resumes(run, number)
        workers = psutil.Process(nodes[rank].pid).children(recursive=True)
        nodes[rank].send_signal(how)
        finish(nodes[rank], 75 if how == signal.SIGTERM else -how)
        all_gone(workers)
        step = run.status()["step"]
        if how == signal.SIGTERM:
            assert run.checkpoint().step == step and run.status()["restarts"] == 0
            until(lambda: run.status()["state"] == "pending")
        nodes[rank] = node(rank)
    for process in nodes:
        finish(process)
    assert (run.status()["state"], run.status()["restarts"]) == ("finished", 2)
    uninterrupted = train(store, toy, *SETTINGS, "objective.pause=0")
    assert column(run, "loss") == pytest.approx(column(uninterrupted, "loss"), rel=1e-4)


@pytest.mark.full
def test_another_nodes_failure_is_named_and_ends_all_nodes(node, store):
    nodes = [node(rank, "objective.crash_step=3", "launch.max_restarts=0") for rank in (0, 1)]
    for process in nodes:
        finish(process, 1)
    assert store.run("r").status()["message"] == "Rank 1 failed: ZeroDivisionError: the toy broke"
    assert "toy.py" in log_of(store.run("r"))


@pytest.mark.full
def test_a_hang_on_another_node_is_named(node, store, tmp_path, monkeypatch):
    gate = Gate("runner.train.loader", "Loader._micro_batches", call=20, rank=1)
    (tmp_path / "gate.json").write_text(json.dumps(asdict(gate)))
    monkeypatch.setenv("FAULT_GATE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(HERE / "gate"), prepend=os.pathsep)
    for process in [node(rank, "parallel.timeout_minutes=0.15", "launch.max_restarts=0") for rank in (0, 1)]:
        finish(process, 1)
    assert re.match(r"Rank 1 hangs: .* loading the data of step", store.run("r").status()["message"])


def test_a_node_that_never_joins_fails_the_run_and_a_stopped_run_stays_stopped(node, store):
    assert "Node 1 never joined" in finish(node(0, "launch.join_minutes=0.02"), 1)
    assert cli("rm", "r").code == 0

    process = node(0)
    until(lambda: "Waiting for node 1" in cli("status", "r").out)
    assert cli("stop", "r").code == 0
    # They must exit with 0, or the scheduler would restart them.
    for each in (process, node(0), node(1)):
        finish(each, 0)
    assert store.run("r").status()["state"] == "stopped" and len(store.run("r").attempts()) == 1
