"""A short fault-injection campaign, and in-process tests of faults that real launches would take minutes to show."""

import os
import shutil
import time

import pytest
from helpers import cli, train, unavailable

from benchmarks.faults.campaign import campaign
from benchmarks.faults.kinds import FAULTS
from runner import remote
from runner.activity import Activity
from runner.agent.hangs import HangDetector
from runner.runs.attempt import Superseded
from runner.runs.scratch import Scratch
from runner.storage import Location

SHORT_CAMPAIGN = {
    "a second SIGTERM in a save": "stopped",
    "SIGKILL to the group in pruning": "lost",
    "out of memory in a step": "failed",
    "a hang in data loading": "finished",
    "a full disk in a save": "failed",
    "S3 gives errors in a save": "finished",
    "divergence at a learning rate of 30": "finished",
    "a rollback is killed as it removes checkpoints": "lost",
    "gc beside a save": "finished",
}
"""Each fault, and the state in which it leaves the run."""


@pytest.mark.long
@pytest.mark.full
def test_a_short_campaign_loses_nothing():
    if os.geteuid() or not shutil.which("minio"):
        unavailable("the campaign needs minio, and root to mount a small disk")
    by_name = {fault.name: fault for fault in FAULTS}
    faults = [by_name[name]._replace(layouts=("one rank",)) for name in SHORT_CAMPAIGN]
    results = campaign(faults, seed=0, lanes=1)
    assert [result.problem for result in results if result.problem] == []
    assert {result.fault.name: result.state for result in results[: len(faults)]} == SHORT_CAMPAIGN


def test_only_a_busy_rank_without_progress_counts_as_hanging(tmp_path):
    scratch = Scratch(tmp_path)
    ranks, detector = [scratch.register_rank(rank) for rank in range(3)], HangDetector(scratch, 0.05 / 60)

    def hangs(meanwhile=lambda: None):
        detector.timed_out(range(3))
        time.sleep(0.06)
        meanwhile()
        return detector.timed_out(range(3))

    assert not hangs()
    for rank in ranks:
        rank.begin(Activity.SAMPLING, 7)
    assert not hangs(ranks[1].pulse)
    with ranks[0].patiently(), ranks[2].patiently():
        with ranks[1].patiently():
            assert not hangs()
        assert (
            hangs()
            and "Rank 1 hangs" in detector.diagnose({}).cause
            and "sampling at step 7" in detector.diagnose({}).cause
        )
    for rank in ranks[:2]:
        rank.begin(Activity.WAITING)
    assert hangs() and detector.diagnose({}).rank == 2


def test_a_store_is_retried_only_after_it_has_responded_once_and_not_forever(monkeypatch):
    class Lost(Exception):
        pass

    def call(*outcomes):
        left = iter(outcomes)

        def request():
            if isinstance(outcome := next(left), Exception):
                raise outcome
            return outcome

        return bucket.call(request)

    bucket = remote._Bucket("s3://b")
    with pytest.raises(remote.StoreError, match="s3://b failed: no route"):
        call(Lost("no route"), 1)
    assert call(1) == 1 and call(Lost(), OSError(5, "busy"), 2) == 2
    for answer in (FileNotFoundError(), PermissionError(), OSError(22, "exists")):
        with pytest.raises(type(answer)):
            call(answer, 1)
    monkeypatch.setattr(remote, "RETRY_SECONDS", 0.1)
    with pytest.raises(remote.StoreError):
        call(Lost(), Lost(), 1)


def test_an_attempt_superseded_during_a_commit_keeps_its_successors_checkpoint(store, toy, monkeypatch):
    run = train(store, toy, stop_after=2)
    old, checkpoint, create = run.latest(), run.checkpoints.at(3), Location.create_json
    stale = dict([checkpoint.write(old, "state", ".json", b'{"by": 1}')])

    def taken_over_meanwhile(file, value):
        monkeypatch.undo()
        new = old.hand_on()
        checkpoint.commit(new, dict([checkpoint.write(new, "state", ".json", b'{"by": 2}')]))
        return create(file, value)

    monkeypatch.setattr(Location, "create_json", taken_over_meanwhile)
    with pytest.raises(Superseded):
        checkpoint.commit(old, stale)
    assert run.checkpoint(3).state() == {"by": 2}


def test_rm_does_not_follow_links_out_of_its_run(store, toy, tmp_path):
    run = train(store, toy)
    for link in ("data", "checkpoints/data"):
        os.symlink(tmp_path / "numbers", (run.folder / link).uri)
    assert cli("rm", run.id).code == 0 and not run.folder.exists() and (tmp_path / "numbers/metadata.csv").exists()
