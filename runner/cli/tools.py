"""The `report`, `schema` and `doctor` commands."""

import json
import os
import sys
from typing import Annotated

import typer

from runner.cli.options import Runs
from runner.credentials import redact
from runner.errors import Exit, UserError
from runner.runs.outputs import Output
from runner.runs.store import Store
from runner.storage import Location


def report(
    runs: Annotated[
        list[str], typer.Argument(metavar="RUN...", help="The runs to report on. Their curves are overlaid.")
    ],
    out: Annotated[str, typer.Option("--out", metavar="FILE", help="The HTML file to write.")],
    store: Runs = None,
) -> None:
    """Write a self-contained HTML report.

    It shows the curves, samples, attempts and settings of one or more runs.
    """
    from runner.report.page import MAX_RUNS, render

    found, file = {run.folder: run for run in map(Store(store).find, runs)}, Location.of(out)
    if len(found) > MAX_RUNS:
        raise UserError(f"A report can show at most {MAX_RUNS} runs. Find the best with: runner ls --metric loss")
    if file.is_local and os.path.isdir(file.uri):
        raise UserError(f"{out} is a folder. Name a file such as report.html.")
    output = Output.at(out, next(iter(found.values())).cache)
    output.write(render(list(found.values())).encode(errors="replace"))
    print(f"Wrote {redact(out)}", file=sys.stderr if output.is_stream else sys.stdout)


def schema() -> None:
    """Print the JSON Schema for manifests.

    It covers the installed plugins. Editors can use it for completion.
    """
    from runner.manifest.reference import json_schema

    print(json.dumps(json_schema(), indent=1))


def doctor(
    store: Runs = None,
    train: Annotated[
        bool, typer.Option("--train", help="Also train for a few minutes on all devices and check the results.")
    ] = False,
) -> None:
    """Check the devices, the run store and the launchers.

    Exits with 1 if a problem would keep every run from working.
    """
    from runner.launch.doctor import check_training, examine

    findings = examine(Store(store))
    for topic, passed, text, needed_for in findings:
        label = "ok" if passed else "absent" if needed_for else "BROKEN"
        print(f"{label:7} {topic:11} {text}{f' Needed only for {needed_for}.' if needed_for and not passed else ''}")
    usable = all(found.fine or found.needed_for for found in findings)
    if train and next(found.fine for found in findings if found.topic == "devices"):
        usable &= check_training()
    raise typer.Exit(Exit.FINISHED if usable else Exit.FAILED)
