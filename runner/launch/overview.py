"""Collects what `runner ls` shows of each run, with few requests to an object store."""

from __future__ import annotations

import contextlib
import threading
from dataclasses import dataclass
from typing import Any

from runner.errors import UserError
from runner.launch import observe
from runner.launch.secrets import secrets_in
from runner.runs.attempt import Attempt, Health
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
            attempts = (snapshot := Snapshot(run)).run.attempts()
            return _from_snapshot(snapshot, attempts[-1], _health(attempts[-1]), metric) if attempts else None
    if not (attempts := run.attempts()):
        return None
    health = _health(attempts[-1])
    return _overview(run, attempts[-1], health, run.metric_log().latest_values(metric) if metric else None)


def summarize(attempt: Attempt) -> None:
    """Write a remote run's summary, as its attempt starts to train or ends. If that fails, `runner ls` writes it."""
    if not attempt.folder.is_local:
        with contextlib.suppress(OSError, UserError, ValueError, Outdated):
            snapshot = Snapshot(Run(attempt.run_folder))
            # A later attempt may have taken over, and a node cannot ask the launcher about that one.
            if (latest := snapshot.run.latest()).number == attempt.number:
                if latest.has_concluded():
                    snapshot.latest_values(None)
                _from_snapshot(snapshot, latest, latest.health(), None)


def _health(attempt: Attempt) -> Health:
    with contextlib.nullcontext() if attempt.has_concluded() else _launcher_lock:
        return observe.health_of(attempt)


def _from_snapshot(snapshot: Snapshot, latest: Attempt, health: Health, metric: str | None) -> Overview:
    if health.live:
        snapshot.use_heartbeat(latest)
    logged = _latest_values(snapshot, latest, health, metric) if metric else None
    overview = _overview(snapshot.run, latest, health, logged)
    if health.state == "lost" and not latest.has_concluded():
        snapshot.confirm_lost(latest)
    # Earlier releases stored secrets in the attempt records. They must not spread to another file.
    if not any(_holds_secrets(attempt.record["spec"]) for attempt in (snapshot.run.attempts()[0], latest)):
        snapshot.save(live=latest if health.live else None)
    return overview


def _latest_values(snapshot: Snapshot, latest: Attempt, health: Health, metric: str) -> LatestValues:
    """Return values that include `metric`. A live run's progress has its last training metrics, at no request."""
    # A script's progress can still hold values that its journal has superseded.
    last_line = latest.read("progress").get("metrics", {}) if health.live and not latest.is_script else {}
    return LatestValues([last_line], complete=False) if metric in last_line else snapshot.latest_values(metric)


def _holds_secrets(spec: dict[str, Any] | None) -> bool:
    return spec is not None and (bool(secrets_in(spec["manifest"])) or _holds_secrets(spec["parent"]))


def _overview(run: Run, attempt: Attempt, health: Health, logged: LatestValues | None) -> Overview:
    status, evaluations = run.status(attempt, health), stored_evaluations(run)
    status |= {"size": sum(run.folder.sizes().values()), "evaluations": evaluations}
    records = sorted([*(logged.records if logged else ()), *map(as_metrics, evaluations)], key=lambda r: r["step"])
    # Refer to the store itself, so that the snapshots of all runs are not kept in memory together.
    latest = Attempt(Location(run.folder.uri), attempt.number)
    latest.record = attempt.record
    return Overview(latest, status, {key: value for record in records for key, value in record.items()})
