"""Collects what `runner ls` shows of each run, with few requests to an object store."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

from runner.errors import UserError
from runner.launch import observe
from runner.launch.secrets import secrets_in
from runner.runs.attempt import LIVE_STATES, Attempt
from runner.runs.evaluations import as_metrics, stored_evaluations
from runner.runs.metrics import LatestValues
from runner.runs.run import Run
from runner.runs.snapshot import Outdated, Snapshot
from runner.storage import Location

_launcher_lock = threading.Lock()
"""Runs may be read in parallel, but launchers need not be thread-safe."""


@dataclass(frozen=True)
class Overview:
    """One row of `runner ls`."""

    attempt: Attempt
    """The latest attempt."""
    status: dict[str, Any]
    """The run's status, with its `size` and `evaluations`."""
    values: dict[str, Any]
    """The latest values of the metrics. They include the requested one, or else all that the run has ever logged."""


def overview_of(run: Run, metric: str | None = None) -> Overview | None:
    """Return the overview of a run, or None if its folder is not a run. This updates the summary of a remote run."""
    if not run.folder.is_local:
        with contextlib.suppress(Outdated):
            return _from_snapshot(Snapshot(run), metric)
    if not (attempts := run.attempts()):
        return None
    return _overview(run, attempts[-1], run.metric_log().latest_values(metric) if metric else None)


def summarize(run: Run) -> None:
    """Write the summary of a remote run that has just ended. If that fails, the next `runner ls` writes it."""
    if not run.folder.is_local:
        with contextlib.suppress(OSError, UserError, ValueError, Outdated):
            snapshot = Snapshot(run)
            # A later attempt may have taken over, and a node cannot ask the launcher about that one.
            if snapshot.run.latest().has_concluded():
                snapshot.latest_values(None)
                _from_snapshot(snapshot, None)


def _from_snapshot(snapshot: Snapshot, metric: str | None) -> Overview | None:
    if not (attempts := snapshot.run.attempts()):
        return None
    latest = attempts[-1]
    overview = _overview(snapshot.run, latest, snapshot.latest_values(metric) if metric else None)
    if overview.status["state"] == "lost" and not latest.has_concluded():
        snapshot.confirm_lost(latest)
    # Earlier releases stored secrets in the attempt records. They must not spread to another file.
    if not any(_holds_secrets(attempt.record["spec"]) for attempt in (attempts[0], latest)):
        snapshot.save(is_live=overview.status["state"] in LIVE_STATES)
    return overview


def _holds_secrets(spec: dict[str, Any] | None) -> bool:
    return spec is not None and (bool(secrets_in(spec["manifest"])) or _holds_secrets(spec["parent"]))


def _overview(run: Run, attempt: Attempt, logged: LatestValues | None) -> Overview:
    with contextlib.nullcontext() if attempt.has_concluded() else _launcher_lock:
        health = observe.health_of(attempt)
    status, evaluations = run.status(attempt, health), stored_evaluations(run)
    status |= {"size": sum(run.folder.sizes().values()), "evaluations": evaluations}
    records = sorted([*(logged.records if logged else ()), *map(as_metrics, evaluations)], key=lambda r: r["step"])
    # Refer to the store itself, so that the snapshots of all runs are not kept in memory together.
    latest = Attempt(Location(run.folder.uri), attempt.number)
    latest.record = attempt.record
    return Overview(latest, status, {key: value for record in records for key, value in record.items()})
