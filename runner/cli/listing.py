"""The `ls` command, and the formatting of status fields that other commands share."""

import json
import math
import sys
from typing import Annotated, Any

import typer

from runner.cli.options import Json, Runs
from runner.errors import UserError, suggest
from runner.launch import observe
from runner.manifest.layers import display_path
from runner.runs.comparison import differing
from runner.runs.evaluations import Evaluation, as_metrics, stored_evaluations
from runner.runs.progress import loss_text
from runner.runs.run import Run
from runner.runs.store import Store

_MAX_SETTING_COLUMNS = 6


def ls(
    prefix: Annotated[str, typer.Argument(metavar="[PREFIX]", help="List only runs whose ids start with this.")] = "",
    metric: Annotated[
        str | None,
        typer.Option(
            "--metric", metavar="KEY", help="Sort by this metric's latest value, and show the settings that differ."
        ),
    ] = None,
    highest: Annotated[bool, typer.Option("--highest", help="With --metric, sort in descending order.")] = False,
    as_json: Json = False,
    store: Runs = None,
) -> None:
    """List runs, or compare them by a metric.

    Without --metric, the oldest run comes first.
    """
    if highest and not metric:
        raise UserError("--highest needs --metric.")
    found: list[tuple[Run, dict[str, Any]]] = []
    for run in Store(store).runs():
        try:
            if run.id.startswith(prefix):
                stored = {"size": sum(run.folder.sizes().values()), "evaluations": stored_evaluations(run)}
                found.append((run, observe.status_of(run) | stored))
        except UserError as error:
            print(f"{run.id} cannot be read: {error}", file=sys.stderr)
    found.sort(key=lambda pair: pair[1]["created"])
    if metric:
        _add_metric(found, metric)
        found.sort(key=lambda pair: math.inf if (value := pair[1]["value"]) is None else -value if highest else value)
    statuses = [status for _, status in found]
    if as_json:
        print(json.dumps(statuses, indent=2))
        return
    columns = {"ID": [s["id"] for s in statuses], "STATE": list(map(state_of, statuses))}
    columns["STEP"] = list(map(steps_of, statuses))
    if metric:
        columns[metric] = ["" if s["value"] is None else f"{s['value']:.5g}" for s in statuses]
        columns |= dict([*differing([run.latest().spec.manifest for run, _ in found]).items()][:_MAX_SETTING_COLUMNS])
    else:
        columns |= {"LOSS": list(map(loss_of, statuses)), "CREATED": [s["created"] for s in statuses]}
        columns["SIZE"] = [size_text(s["size"]) for s in statuses]
        if any(s["evaluations"] for s in statuses):
            columns["EVAL"] = [evaluation_text(s["evaluations"][-1]) if s["evaluations"] else "" for s in statuses]
    widths = [max(map(len, (title, *cells))) for title, cells in columns.items()]
    for row in (columns, *zip(*columns.values(), strict=True)):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _add_metric(found: list[tuple[Run, dict[str, Any]]], metric: str) -> None:
    """Set `status["value"]` of every run to its latest value of `metric`, or to None if it never logged one."""
    known: set[str] = set()
    for run, status in found:
        records = sorted([*run.metrics(), *map(as_metrics, status["evaluations"])], key=lambda record: record["step"])
        last = {key: value for record in records for key, value in record.items()}
        status["value"], known = last.get(metric), known | last.keys()
    if known and metric not in known:
        raise UserError(f'No run has logged "{metric}". {suggest(metric, known)}')


def steps_of(status: dict[str, Any]) -> str:
    """Format a run's progress as "step/total", or return "" for a script that reports none."""
    if "script" in status and not status["metrics"]:
        return ""
    return f"{status['step']}/{status['steps'] or '?'}"


def loss_of(status: dict[str, Any]) -> str:
    """Format a run's latest loss, or return "" if it has none."""
    loss = status["metrics"].get("loss")
    return "" if loss is None else loss_text(loss)


def state_of(status: dict[str, Any]) -> str:
    """Return the state to display, which is "suspended" for a run whose processes are paused."""
    return "suspended" if status["suspended"] else status["state"]


def evaluation_text(evaluation: Evaluation) -> str:
    """Format an evaluation's loss, followed by its step, weights and overridden settings."""
    loss = "not finite" if evaluation["metrics"]["loss"] is None else loss_text(evaluation["metrics"]["loss"])
    changes = [display_path(change) if change.startswith("/") else change for change in evaluation["changes"]]
    return f"{loss} (step {evaluation['step']}, {', '.join([evaluation['weights'], *changes])})"


def size_text(size: float) -> str:
    """Format a number of bytes with a binary unit, as in "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
