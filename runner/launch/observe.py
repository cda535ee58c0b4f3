"""A run's state as the run store and its engine tell it together, and the verbs that need both."""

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

_PROMPT_SECONDS = 3 * HEARTBEAT_SECONDS


def _launcher(attempt: Attempt) -> Launcher | None:
    """An earlier stage has none: it runs inside the job of another run."""
    job = attempt.record["job"]
    return registry.lookup("launcher", job["on"])().build() if job else None


def health_of(attempt: Attempt) -> Health:
    """A job that waits in a queue sends no heartbeat, and one that was killed could not say why."""
    status, health = attempt.read("status"), attempt.health()
    prompt = bool(status) and time.time() - status["heartbeat"] < _PROMPT_SECONDS
    if attempt.has_concluded() or (health.state == "running" and prompt) or not (launcher := _launcher(attempt)):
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
        # It has ended properly meanwhile, or its submitter is only now creating the job.
        return attempt.health()
    if attempt.read("status").get("interrupted"):
        health = Health("stopped", job.reason, Exit.STOPPED)
    else:
        health = Health("failed" if job.exists else "lost", job.reason or "Its job ended without a word.", Exit.FAILED)
    # The engine will forget why. A reader without the right to write still gets the answer.
    with contextlib.suppress(OSError):
        attempt.report(health)
    return health


def status_of(run: Run) -> dict[str, Any]:
    attempt = run.latest()
    return run.status(attempt, health_of(attempt))


def require_ended(run: Run, attempt: Attempt) -> None:
    run.require_not_live(health_of(attempt))


def ask_to_stop(run: Run) -> None:
    """Safe to repeat. A job with no supervisor to hear it, such as one that is still queued, is removed.

    A suspended one is woken, so that it can save.
    """
    attempt = run.latest()
    if not attempt.stop_requested():
        attempt.request_stop()
    if (health := attempt.health()).suspended:
        for pid in suspended_family(attempt.read("status")["supervisor"]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
    unheard = not attempt.read("status") or health.state == "lost" or health.interrupted
    if unheard and not attempt.has_concluded() and (launcher := _launcher(attempt)):
        launcher.remove(attempt.record["job"])
        if not attempt.has_concluded():
            attempt.report(Health("stopped", exit_code=Exit.STOPPED))


def wait_for_end(run: Run, *, stopping: bool = False) -> None:
    while health_of(attempt := run.latest()).live or not attempt.owns_run():
        if stopping:
            ask_to_stop(run)
        time.sleep(poll_seconds(attempt))


def poll_seconds(attempt: Attempt) -> float:
    if attempt.record["image"] or not attempt.folder.is_local:
        return 0.7
    # Someone is waiting for a start. Later on, looking only takes time from the workers.
    return 0.1 if time.time() - attempt.record["created"] < 10 else 0.4


def clean_up(attempt: Attempt, *, entirely: bool) -> str | None:
    """Release or remove the job of an attempt that has ended. Says why, if that could not be done."""
    try:
        if launcher := _launcher(attempt):
            (launcher.remove if entirely else launcher.release)(attempt.record["job"])
    except UserError as error:
        return f"Note: the job {attempt.record['job']['id']} was left in its engine. {error}"
    return None
