"""`ls`."""

import json
import math
import sys
from typing import Annotated, Any

import typer

from runner.cli.options import Json, Runs
from runner.errors import UserError, suggest
from runner.launch import observe
from runner.runs.comparison import differing
from runner.runs.run import Run
from runner.runs.store import Store

_MOST_SETTINGS = 6


def ls(
    prefix: Annotated[str, typer.Argument(metavar="[PREFIX]", help="Only the runs whose ids begin so.")] = "",
    metric: Annotated[
        str | None, typer.Option("--metric", metavar="KEY", help="Sort by its last value, and show what differs.")
    ] = None,
    highest: Annotated[bool, typer.Option("--highest", help="Put the highest value first.")] = False,
    as_json: Json = False,
    store: Runs = None,
) -> None:
    """List the runs, oldest first, or compare them by a metric."""
    if highest and not metric:
        raise UserError("--highest needs --metric.")
    found = []
    for run in Store(store).runs():
        try:
            found += [(run, observe.status_of(run))] if run.id.startswith(prefix) else []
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
    columns = {"ID": [s["id"] for s in statuses], "STATE": [s["state"] for s in statuses]}
    columns["STEP"] = list(map(steps_of, statuses))
    if metric:
        columns[metric] = ["" if s["value"] is None else f"{s['value']:.5g}" for s in statuses]
        columns |= dict([*differing([run.latest().spec.manifest for run, _ in found]).items()][:_MOST_SETTINGS])
    else:
        columns |= {"LOSS": list(map(loss_of, statuses)), "CREATED": [s["created"] for s in statuses]}
    widths = [max(map(len, (title, *cells))) for title, cells in columns.items()]
    for row in (columns, *zip(*columns.values(), strict=True)):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _add_metric(found: list[tuple[Run, dict[str, Any]]], metric: str) -> None:
    known: set[str] = set()
    for run, status in found:
        last = {key: value for record in run.metrics() for key, value in record.items()}
        status["value"], known = last.get(metric), known | last.keys()
    if known and metric not in known:
        raise UserError(f'No run has logged "{metric}". {suggest(metric, known)}')


def steps_of(status: dict[str, Any]) -> str:
    return f"{status['step']}/{status['steps'] or '?'}"


def loss_of(status: dict[str, Any]) -> str:
    loss = status["metrics"].get("loss")
    return "" if loss is None else f"{loss:.4f}"
