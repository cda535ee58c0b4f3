"""Joins this node to its job, as the supervisor or as a follower. The node may be replacing an evicted or lost one."""

from __future__ import annotations

import os
import time
from dataclasses import replace

from runner.agent.follower import Follower
from runner.agent.node import Node
from runner.agent.supervisor import Supervisor
from runner.errors import Exit, UserError
from runner.launch.adapter_settings import completed_like
from runner.launch.secrets import withhold
from runner.launch.submit import plan_launch, plan_resume
from runner.manifest.changes import differences, refuse_unless_allowed, with_kept_settings
from runner.manifest.runspec import RunSpec
from runner.processes import StopFlag
from runner.runs.attempt import Attempt, Health
from runner.runs.probe import require_usable
from runner.runs.run import Run
from runner.runs.store import Store


def join_job(submitted: Attempt, node: Node, stop: StopFlag) -> int:
    """Run this node's part of a submitted job, and return the process's exit code."""
    run = Run(submitted.run_folder)
    while (attempt := run.latest()).in_job_of(submitted):
        if node.rank:
            return Follower(attempt, node, stop).follow()
        health = _supervise(attempt, node, stop)
        # A script restarts as a new attempt, just as if node 0 had been replaced.
        if health and (not health.live or (stop.requested and health.interrupted)):
            return node.exit_code(health)
    print(f"Another job has taken over {run.id}.")
    return Exit.FINISHED


def _supervise(attempt: Attempt, node: Node, stop: StopFlag) -> Health | None:
    """Supervise this attempt, or the next one if it was claimed. Return None if another process opened the next one."""
    restarts = 0
    while not attempt.claim():
        if attempt.has_concluded():
            return attempt.health()
        # An earlier node 0 claimed this attempt. Opening a new attempt fences it off, in case it is still alive.
        status = attempt.read("status")
        restarts = status.get("restarts", 0) + (not status.get("interrupted"))
        if attempt.stop_requested():
            attempt.report(Health("stopped", exit_code=Exit.STOPPED))
        elif restarts > (allowed := attempt.spec.manifest.launch.restarts):
            attempt.report(Health("failed", f"Node 0 was lost, and launch.max_restarts is {allowed}.", Exit.FAILED))
        elif successor := attempt.hand_on():
            attempt = successor
        else:
            return None
    return Supervisor(attempt, stop, node, restarts=restarts).supervise()


def enter(spec: RunSpec, store: Store, run_id: str, job_id: str, node: Node, stop: StopFlag) -> int:
    """Like `join_job`, for nodes started outside runner with `runner job`. Node 0 creates or resumes the run."""
    run = store.run(run_id)
    # There is no launcher to forward the secrets, so each node exports those in its own copy of the manifest.
    os.environ.update(withhold(spec)[1])
    if node.rank == 0:
        require_usable(store.folder)
    deadline = time.monotonic() + 60 * spec.manifest.launch.join_minutes
    while not (run.attempts() and (run.latest().record["job"] or {}).get("id") == job_id):
        if run.attempts() and run.latest().health().state == "finished" and not _changes_run_length(run, spec):
            print(f"{run.id} has finished.")
            return Exit.FINISHED
        if node.rank == 0:
            _open_attempt(spec, store, run, job_id)
        elif stop.requested:
            return Exit.STOPPED
        elif time.monotonic() > deadline:
            raise UserError(f"Node 0 never joined in launch.join_minutes = {spec.manifest.launch.join_minutes:g}.")
        else:
            time.sleep(1)
    return join_job(run.latest(), node, stop)


def _for_resume(run: Run, spec: RunSpec) -> RunSpec:
    """Return `spec` with the run's own values for the keys that the manifest leaves open and that a run keeps."""
    stored = run.latest().spec
    kept = with_kept_settings(spec.manifest, stored.manifest, unless_stated=True)
    return completed_like(replace(spec, manifest=kept), stored)


def _changes_run_length(run: Run, spec: RunSpec) -> bool:
    """Return whether `spec` changes the number of steps or epochs. Raise if it changes a setting that must not."""
    old, new = run.latest().spec.manifest, _for_resume(run, spec).manifest
    refuse_unless_allowed(differences(old, new), run.id, allow_change=False)
    return not spec.script and (old.train.steps, old.train.epochs) != (new.train.steps, new.train.epochs)


def _open_attempt(spec: RunSpec, store: Store, run: Run, job_id: str) -> None:
    plan = plan_resume(run, _for_resume(run, spec)) if run.attempts() else plan_launch(spec, store, run.id)
    assert plan
    print(*plan.notes, sep="\n")
    plan.open_attempt({"on": "external", "id": job_id})
