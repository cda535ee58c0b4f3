"""The `ls` command, and the formatting of status fields that other commands share."""

import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import typer

from runner.cli.options import Json, Runs
from runner.errors import UserError, suggest
from runner.launch.overview import Overview, overview_of
from runner.manifest.layers import display_path
from runner.runs.comparison import differing
from runner.runs.evaluations import Evaluation
from runner.runs.progress import loss_text
from runner.runs.run import Run
from runner.runs.store import Store

_MAX_SETTING_COLUMNS = 6
_PARALLEL_RUNS = 10
"""How many remote runs are read at a time. s3fs keeps this many connections."""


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
    found = sorted(_overviews(Store(store), prefix, metric), key=lambda overview: overview.status["created"])
    if metric:
        _sort_by_metric(found, metric, highest)
    statuses = [overview.status for overview in found]
    if as_json:
        print(json.dumps(statuses, indent=2))
        return
    columns = {"ID": [s["id"] for s in statuses], "STATE": list(map(state_of, statuses))}
    columns["STEP"] = list(map(steps_of, statuses))
    if metric:
        columns[metric] = ["" if s["value"] is None else f"{s['value']:.5g}" for s in statuses]
        columns |= _setting_columns(found)
    else:
        columns |= {"LOSS": list(map(loss_of, statuses)), "CREATED": [s["created"] for s in statuses]}
        columns["SIZE"] = [size_text(s["size"]) for s in statuses]
        if any(s["evaluations"] for s in statuses):
            columns["EVAL"] = [evaluation_text(s["evaluations"][-1]) if s["evaluations"] else "" for s in statuses]
    widths = [max(map(len, (title, *cells))) for title, cells in columns.items()]
    for row in (columns, *zip(*columns.values(), strict=True)):
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def _overviews(store: Store, prefix: str, metric: str | None) -> list[Overview]:
    """Return the overview of each run whose id starts with `prefix`, and report the runs that cannot be read."""

    def read(run: Run) -> Overview | None:
        try:
            return overview_of(run, metric)
        except UserError as error:
            sys.stderr.write(f"{run.id} cannot be read: {error}\n")
            return None

    with ThreadPoolExecutor(_PARALLEL_RUNS) as pool:
        return list(filter(None, (map if store.folder.is_local else pool.map)(read, store.candidates(prefix))))


def _sort_by_metric(found: list[Overview], metric: str, highest: bool) -> None:
    """Set `status["value"]` of every run to its latest value of `metric`, and sort by it. Runs without one go last."""
    known = {key for overview in found for key in overview.values}
    if known and metric not in known:
        raise UserError(f'No run has logged "{metric}". {suggest(metric, known)}')
    for overview in found:
        overview.status["value"] = overview.values.get(metric)
    found.sort(key=lambda each: math.inf if (value := each.status["value"]) is None else -value if highest else value)


def _setting_columns(found: list[Overview]) -> dict[str, list[str]]:
    """Return a column for each of the first settings that differ. It is blank for a run whose settings do not load."""
    manifests = {}
    for row, overview in enumerate(found):
        try:
            manifests[row] = overview.attempt.spec.manifest
        except UserError as error:
            print(f"{overview.status['id']}: {error}", file=sys.stderr)
    columns = {}
    # Scripts and recipes have different keys. Those that take several values say more than those that are only absent.
    settings = sorted(differing(list(manifests.values())).items(), key=lambda item: len(set(item[1]) - {""}) < 2)
    for key, values in settings[:_MAX_SETTING_COLUMNS]:
        by_row = dict(zip(manifests, values, strict=True))
        columns[key] = [by_row.get(row, "") for row in range(len(found))]
    return columns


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
