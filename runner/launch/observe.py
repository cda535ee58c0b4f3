"""Determines a run's state from both the run store and its launcher, and stops, waits for and cleans up its job."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import replace
from typing import Any

from runner.errors import Exit, UserError
from runner.launch.docker import Unreachable
from runner.plugin import Launcher
from runner.plugin.config import registry
from runner.processes import suspended_family
from runner.runs.attempt import HEARTBEAT_SECONDS, Attempt, Health
from runner.runs.run import Run

_RECENT_SECONDS = 3 * HEARTBEAT_SECONDS


def _launcher(attempt: Attempt) -> Launcher | None:
    """Return the attempt's launcher. An earlier stage has none, because it runs inside another run's job."""
    job = attempt.record["job"]
    return registry.lookup("launcher", job["on"])().build() if job else None


def health_of(attempt: Attempt) -> Health:
    """Return the attempt's state, asking its launcher if the run store has no recent heartbeat.

    The store alone is not enough: a queued job writes no heartbeat, and a killed job cannot record why it died.
    """
    status, health = attempt.read("status"), attempt.health()
    recent = bool(status) and time.time() - status["heartbeat"] < _RECENT_SECONDS
    if attempt.has_concluded() or (health.state == "running" and recent) or not (launcher := _launcher(attempt)):
        return attempt.health()
    try:
        job = launcher.inspect(attempt.record["job"])
    except Unreachable as error:
        return replace(health, message=f"{health.message} Its engine could not be asked: {error}".strip())
    if job is None:
        return health
    if job.alive and health.state == "lost":
        return Health("pending", job.reason or "Waiting for node 0 to start.", restarts=health.restarts)
    if job.alive:
        return replace(health, message=f"{health.message} {job.reason}".strip())
    if attempt.has_concluded() or not attempt.owns_run() or (not job.exists and not status and health.live):
        # The attempt has ended normally in the meantime, or its submitter is still creating the job.
        return attempt.health()
    if attempt.read("status").get("interrupted"):
        health = Health("stopped", job.reason, Exit.STOPPED)
    else:
        health = Health(
            "failed" if job.exists else "lost", job.reason or "Its job exited without reporting a reason.", Exit.FAILED
        )
    # Store the reason, because the scheduler will forget it. A user with read-only access still gets the answer.
    with contextlib.suppress(OSError):
        attempt.report(health)
    return health


def status_of(run: Run) -> dict[str, Any]:
    """Return the run's status, with its state from `health_of`."""
    attempt = run.latest()
    return run.status(attempt, health_of(attempt))


def require_ended(run: Run, attempt: Attempt) -> None:
    run.require_not_live(health_of(attempt))


def ask_to_stop(run: Run) -> None:
    """Ask the run to save and stop, without waiting. This is safe to repeat.

    A suspended job is continued so that it can save. A job with no supervisor to receive the request, such as one that
    is still queued, is removed.
    """
    attempt = run.latest()
    if not attempt.stop_requested():
        attempt.request_stop()
    if (health := attempt.health()).suspended:
        for pid in suspended_family(attempt.read("status")["supervisor"]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
    no_listener = not attempt.read("status") or health.state == "lost" or health.interrupted
    if no_listener and not attempt.has_concluded() and (launcher := _launcher(attempt)):
        launcher.remove(attempt.record["job"])
        if not attempt.has_concluded():
            attempt.report(Health("stopped", exit_code=Exit.STOPPED))


def wait_for_end(run: Run, *, stopping: bool = False) -> None:
    """Block until the run's latest attempt has ended. With `stopping`, repeat the stop request meanwhile."""
    while health_of(attempt := run.latest()).live or not attempt.owns_run():
        if stopping:
            ask_to_stop(run)
        time.sleep(poll_seconds(attempt))


def poll_seconds(attempt: Attempt) -> float:
    """Return how long to wait between polls of this attempt."""
    if attempt.record["image"] or not attempt.folder.is_local:
        return 0.7
    # Poll often during startup, when the user is waiting. Later, polling only takes CPU time from the workers.
    return 0.1 if time.time() - attempt.record["created"] < 10 else 0.4


def clean_up(attempt: Attempt, *, entirely: bool) -> str | None:
    """Release the job of an attempt that has ended, or remove it if `entirely`. Return a note if that fails."""
    try:
        if launcher := _launcher(attempt):
            (launcher.remove if entirely else launcher.release)(attempt.record["job"])
    except UserError as error:
        return f"Note: the job {attempt.record['job']['id']} was left in its engine. {error}"
    return None
