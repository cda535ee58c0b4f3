"""`runner ls` on MinIO: how many requests it sends, and that a run's summary never changes its answer."""

import contextlib
import json
import time
from unittest import mock

import pytest
from helpers import ROOT, cli, files_in, resume, train, until

from benchmarks.s3_server import Relay
from runner import storage
from runner.launch import observe
from runner.launch.local import LocalLauncher
from runner.launch.overview import overview_of
from runner.plugin import JobState
from runner.runs import attempt as attempts
from runner.runs import snapshot as snapshots
from runner.runs.attempt import Health
from runner.runs.evaluations import as_metrics, store_evaluation, stored_evaluations
from runner.runs.run import SUMMARY
from runner.runs.snapshot import Snapshot
from runner.runs.store import Store
from runner.storage import Location

ELSEWHERE = {"machine": "elsewhere", "pid": 1, "started": 0}


@pytest.fixture(scope="module")
def server(bucket):
    import s3fs

    with contextlib.closing(Relay()) as relay, mock.patch.dict("os.environ", AWS_ENDPOINT_URL=relay.url):
        s3fs.S3FileSystem.clear_instance_cache()
        yield bucket, relay


@pytest.fixture
def remote(server, tmp_path):
    return Store(f"{server[0]}/{tmp_path.name}")


@pytest.fixture
def requests(server):
    return server[1].requests


@pytest.fixture
def run(remote):
    """A stopped run that an earlier release wrote."""
    run = remote.run("old")
    for path, data in files_in(ROOT / "tests/stored/format-1").items():
        (run.folder / path).write(data)
    return run


def listed(run, metric="loss"):
    """Return the run's row in `ls`, after checking it against the run's own files."""
    result = cli("ls", run.id, "--json", "--metric", metric, "--runs", run.folder.parent)
    (row,), evaluations = json.loads(result.out), stored_evaluations(run)
    records = sorted([*run.metrics(), *map(as_metrics, evaluations)], key=lambda record: record["step"])
    sizes = run.folder.sizes()
    expected = {"size": sum(sizes.values()) - sizes.get(SUMMARY, 0), "evaluations": evaluations}
    expected["value"] = [record[metric] for record in records if metric in record][-1]
    assert row == observe.status_of(run) | expected
    return row


def methods_sent(requests, run, metric="loss"):
    requests.clear()
    state = overview_of(run, metric).status["state"]
    return state, [request.split()[0] for request in requests]


def set_status(run, **entries):
    run.latest().write("status", run.latest().read("status") | entries)


def test_requests_for_a_run_that_has_ended_is_live_or_is_lost(run, requests, monkeypatch):
    listed(run)
    assert methods_sent(requests, run) == ("stopped", ["GET"] * 2)
    overview_of(run, "never logged")
    assert methods_sent(requests, run, "never logged") == ("stopped", ["GET"] * 2)

    set_status(run, state="running", supervisor=ELSEWHERE, heartbeat=time.time())
    assert listed(run)["state"] == "running"
    set_status(run, heartbeat=time.time())
    assert methods_sent(requests, run, None) == ("running", ["GET"] * 4)

    monkeypatch.setattr(attempts, "STALE_SECONDS", -5)
    monkeypatch.setattr(attempts, "HEARTBEAT_SECONDS", 600)
    overview_of(run, "loss")
    assert methods_sent(requests, run) == ("lost", ["GET"] * 2)
    run.latest().report(Health("finished", exit_code=0))
    assert listed(run)["state"] == "finished"


def test_a_live_run_is_listed_from_its_heartbeat_unless_that_is_late(run, requests, monkeypatch):
    second = run.attempt_after(run.latest())
    second.create(run.latest().spec)
    second.report(Health("pending"))
    overview_of(run)
    assert methods_sent(requests, run, None) == ("pending", ["GET"] * 3)

    second.write("progress", {"step": 3, "steps": 4, "metrics": {"step": 3, "loss": 0.5}})
    second.report(Health("running"))
    second.write("progress", {"step": 4, "steps": 4, "metrics": {"step": 4, "loss": 0.25}})
    assert methods_sent(requests, run, None) == methods_sent(requests, run, "loss") == ("running", ["GET"] * 3)
    assert (row := overview_of(run, "loss")).status["step"] == 3 and row.values["loss"] == 0.5
    with mock.patch.object(snapshots, "_MAX_PROGRESS_LAG", -1):
        assert overview_of(run).status["step"] == 4

    set_status(run, supervisor=ELSEWHERE)
    monkeypatch.setattr(attempts, "STALE_SECONDS", -5)
    assert [(status := overview_of(run).status)["state"], status["step"]] == ["lost", 4]


@pytest.mark.full
def test_the_first_listing_of_a_run_that_trains_finds_a_summary(remote, toy, requests, monkeypatch):
    from runner.train.reporting import Reporter

    saved, listings = Reporter.saved, []

    def list_after_saving(reporter, step):
        saved(reporter, step)
        run = remote.run("live")
        until(lambda: (run.folder / SUMMARY).exists() and "progress" in run.latest().read("status"), 20)
        with mock.patch("runner.storage.download", wraps=storage.download) as download:
            state = overview_of(run, "loss").status["state"]
        listings.append((state, {call.args[0].rpartition("/")[2] for call in download.call_args_list}))

    monkeypatch.setattr("runner.agent.supervisor.HEARTBEAT_SECONDS", 0.2)
    monkeypatch.setattr(Reporter, "saved", list_after_saving)
    train(remote, toy, run_id="live", stop_after=4)
    # The supervisor's thread reads the progress meanwhile.
    assert listings[0][0] == "running" and listings[0][1] - {"progress.json"} == {SUMMARY, "status.json"}


def test_changes_that_ignore_the_summary_are_listed(run):
    before = listed(run)
    evaluation = {"step": 2, "weights": "ema", "rows": 1, "changes": []}
    for loss in (0.25, 0.75):
        store_evaluation(run, evaluation | {"metrics": {"loss": loss}})
        assert listed(run, "eval/loss")["value"] == loss
    second = run.attempt_after(run.latest())
    (second.folder / "attempt.json").write_json(run.latest().record)
    (second.folder / "metrics/00000001.jsonl").write(b'{"starts_after": 1}\n')
    second.report(Health("failed", "It broke.", 1))
    run.checkpoint().remove()
    assert (after := listed(run))["attempt"] == 2 and after["value"] != before["value"] and not after["checkpoints"]
    for unusable in (b"", b"{", b'{"format": 2}', b'{"files": 1}'):
        (run.folder / SUMMARY).write(unusable)
        assert overview_of(run).status["message"] == "It broke."


@pytest.mark.parametrize("job", [None, JobState(exists=False, alive=False)])
def test_a_run_that_finishes_while_it_is_listed_is_neither_lost_nor_overwritten(run, monkeypatch, job):
    set_status(run, state="running", supervisor=ELSEWHERE, heartbeat=0)
    run.latest().write("attempt", run.latest().record | {"job": {"on": "local", "id": "old"}})
    monkeypatch.setattr(attempts, "STALE_SECONDS", -5)
    monkeypatch.setattr(LocalLauncher, "inspect", lambda *_: run.latest().report(Health("finished")) or job)
    assert overview_of(run).status["state"] == run.latest().health().state == "finished"


def test_no_summary_is_left_with_a_secret_in_a_read_only_store_or_after_rm(run, remote, requests):
    with mock.patch.object(Location, "write", side_effect=PermissionError):
        assert listed(run)["state"] == "stopped"
    (snapshot := Snapshot(run)).run.status()

    record = run.latest().record
    record["spec"]["manifest"]["launch"]["env"] = {"PGPASSWORD": "made-up-for-this-test"}
    run.latest().write("attempt", record)
    assert overview_of(run) and SUMMARY not in run.folder.names()

    run.remove()
    snapshot.save(live=None)
    assert not run.folder.sizes()

    (remote.folder / "dataset/part/0.bin").write(b"x")
    requests.clear()
    assert cli("ls", "--json", "--runs", remote.folder).out == "[]\n"
    listings = [request for request in requests if "list-type" in request]
    assert listings and all("delimiter=%2F" in request for request in listings)


@pytest.mark.full
def test_a_run_is_summarized_when_it_ends_and_after_a_rollback(remote, toy, requests):
    run = train(remote, toy, "data.held_out=0.2", "eval.every=4", stop_after=9)
    assert methods_sent(requests, run, "eval/loss") == ("stopped", ["GET"] * 2)
    before = listed(run, "eval/loss")
    with mock.patch("runner.agent.supervisor.summarize"):
        resume(run, step=4, stop_after=6)
    assert (after := listed(run, "eval/loss"))["step"] == 6 and after["value"] != before["value"]
