"""Where a node's process enters its job, also when it replaces one that was evicted or lost."""

from __future__ import annotations

import os
import time

from runner.agent.follower import Follower
from runner.agent.node import Node
from runner.agent.supervisor import Supervisor
from runner.errors import Exit, UserError
from runner.launch.secrets import withhold
from runner.launch.submit import plan_launch, plan_resume
from runner.manifest.changes import differences, refuse_unless_allowed
from runner.manifest.runspec import RunSpec
from runner.processes import StopFlag
from runner.runs.attempt import Attempt, Health
from runner.runs.probe import require_usable
from runner.runs.run import Run
from runner.runs.store import Store


def take_part(submitted: Attempt, node: Node, stop: StopFlag) -> int:
    """Gives the process's exit code."""
    run = Run(submitted.run_folder)
    attempt = run.latest()
    if not attempt.in_job_of(submitted):
        print(f"Another job has taken {run.id} over.")
        return Exit.FINISHED
    if node.rank:
        return Follower(attempt, node, stop).follow()

    restarts = 0
    while not attempt.claim():
        if attempt.has_concluded():
            return node.exit_code(attempt.health())
        # An earlier node 0 was here. A new attempt fences it off, should it still be alive somewhere.
        status = attempt.read("status")
        restarts = status.get("restarts", 0) + (not status.get("interrupted"))
        if attempt.stop_requested():
            attempt.report(Health("stopped", exit_code=Exit.STOPPED))
        elif restarts > (allowed := attempt.spec.manifest.launch.restarts):
            attempt.report(Health("failed", f"Node 0 was lost, and launch.max_restarts is {allowed}.", Exit.FAILED))
        elif successor := attempt.hand_on():
            attempt = successor
        else:
            return take_part(submitted, node, stop)
    return node.exit_code(Supervisor(attempt, stop, node, restarts=restarts).supervise())


def enter(spec: RunSpec, store: Store, run_id: str, job_id: str, node: Node, stop: StopFlag) -> int:
    """The same, for a job that nobody submitted: node 0 creates the run, or goes on with it."""
    run = store.run(run_id)
    # No launcher passes these on: each node has read them in the manifest.
    os.environ.update(withhold(spec)[1])
    if node.rank == 0:
        require_usable(store.folder)
    deadline = time.monotonic() + 60 * spec.manifest.launch.join_minutes
    while not (run.attempts() and (run.latest().record["job"] or {}).get("id") == job_id):
        if run.attempts() and run.latest().health().state == "finished" and not _asks_for_more(run, spec):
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
    return take_part(run.latest(), node, stop)


def _asks_for_more(run: Run, spec: RunSpec) -> bool:
    old, new = run.latest().spec.manifest, spec.manifest
    refuse_unless_allowed(differences(old, new), run.id, allow_change=False)
    return (old.train.steps, old.train.epochs) != (new.train.steps, new.train.epochs)


def _open_attempt(spec: RunSpec, store: Store, run: Run, job_id: str) -> None:
    plan = plan_resume(run, spec) if run.attempts() else plan_launch(spec, store, run.id)
    assert plan
    print(*plan.notes, sep="\n")
    plan.open_attempt({"on": "external", "id": job_id})
