"""Collects the metrics, samples, attempts and settings of runs, and renders the report from them."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import jinja2

from runner.credentials import redact
from runner.launch import observe
from runner.plugin.tracker import MEDIA_TYPES, kind_of
from runner.report import charts
from runner.report.curves import series_of
from runner.runs.attempt import Attempt
from runner.runs.checkpoints import step_of
from runner.runs.comparison import differing, flat_settings
from runner.runs.evaluations import stored_evaluations
from runner.runs.run import Run, sample_index
from runner.storage import Location

MAX_RUNS = 10
MAX_SAMPLE_BYTES = 100 << 20
_MIN_SECRET_LENGTH = 6
_THROUGHPUT = ("samples_per_second", "tokens_per_second", "mfu", "data_wait", "memory_gib")


class DisplayedSample(NamedTuple):
    """A generated sample, as the template displays it."""

    prompt: str
    note: str
    kind: str
    source: str
    """A data URI for media, the text of a text sample, or the file name if browsers cannot display the type."""


def render(runs: Sequence[Run]) -> str:
    """Return the report on these runs as HTML."""
    manifests = [run.latest().spec.manifest for run in runs]
    curves = {key: charts.chart(key, by_run) for key, by_run in series_of([run.metric_log() for run in runs]).items()}
    samples, omitted = _samples(runs)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("runner.report", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("page.html").render(
        runs=[observe.status_of(run) for run in runs],
        sections={
            "Curves": [curves[key] for key in sorted(curves, key=_chart_order) if key not in _THROUGHPUT],
            "Throughput": [curves[key] for key in _THROUGHPUT if key in curves],
        },
        evaluations=[stored_evaluations(run) for run in runs],
        samples=samples,
        omitted=omitted,
        attempts=[_attempts(run) for run in runs],
        differing=differing(manifests),
        settings=flat_settings(manifests[0]),
        size=charts,
    )


def _chart_order(key: str) -> tuple[bool, bool]:
    """Return a sort key that puts the total losses first, and training metrics before evaluation metrics."""
    return key not in ("loss", "eval/loss"), key.startswith("eval/")


def _samples(runs: Sequence[Run]) -> tuple[list[dict[str, list[DisplayedSample]]], int]:
    """Return each run's samples by title, newest first, and the number of sample folders that exceed the size limit."""
    found: list[dict[str, list[DisplayedSample]]] = [{} for _ in runs]
    remaining_bytes, omitted = MAX_SAMPLE_BYTES, 0
    for names in itertools.zip_longest(*(reversed(run.samples.names()) for run in runs)):
        for by_title, run, name in zip(found, runs, names, strict=True):
            if name is None:
                continue
            files = (run.samples / name).entries()
            if (size := sum(file["size"] for file in files.values())) > remaining_bytes:
                omitted += 1
                continue
            remaining_bytes -= size
            title = name.replace("-", " ") if (step := step_of(name)) is None else f"step {step}"
            index = sample_index(run.samples / name)
            title += f", {index[0]['weights']} weights" if index and "weights" in index[0] else ""
            by_title[title] = [
                _displayed_sample(run.samples / name, entry) for entry in index if entry["file"] in files
            ]
    return found, omitted


def _displayed_sample(folder: Location, entry: dict[str, str]) -> DisplayedSample:
    source, kind = entry["file"], kind_of(entry["file"])
    if kind == "text":
        source = (folder / source).read().decode(errors="replace")
    elif kind != "file":
        data = base64.b64encode((folder / source).read()).decode()
        source = f"data:{MEDIA_TYPES[source.rpartition('.')[2]]};base64,{data}"
    return DisplayedSample(entry["prompt"], entry["note"], kind, source)


def _without_secrets(message: str, attempt: Attempt) -> str:
    """Redact environment values and URL credentials from a message. Earlier releases stored them unredacted."""
    for value in attempt.record["spec"]["manifest"]["launch"]["env"].values():
        message = message.replace(value, "(not shown)") if len(value) >= _MIN_SECRET_LENGTH else message
    return redact(message)


def _attempts(run: Run) -> list[dict[str, Any]]:
    """Return one row of the attempts table for each attempt."""
    rows, attempts = [], run.attempts()
    for attempt in attempts:
        superseded = attempt is not attempts[-1]
        health, choices = attempt.health() if superseded else observe.health_of(attempt), attempt.read("choices")
        state, message = health.state, health.message
        if superseded and not attempt.has_concluded():
            evicted = attempt.read("status").get("interrupted")
            state, message = (
                ("stopped", "The scheduler stopped it.")
                if evicted
                else ("lost", "It ended without reporting a status.")
            )
            if attempt.is_script and not evicted and (cause := attempt.read("status").get("message")):
                state, message = "failed", cause
        started = datetime.fromtimestamp(attempt.record["created"], UTC).strftime("%Y-%m-%d %H:%M UTC")
        layout = [choices["choices"][key] for key in ("processes", "device", "strategy", "compute")] if choices else []
        rows.append(
            {
                "started": started,
                "on": (attempt.record["job"] or {}).get("on", "in a later stage's job"),
                "layout": "{} on {}, {}, {}".format(*layout) if layout else "",
                "step": attempt.read("progress").get("step", ""),
                "state": state,
                "message": _without_secrets(message, attempt),
            }
        )
    return rows
