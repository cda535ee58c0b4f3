"""`report`, `schema` and `doctor`."""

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
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Several are laid over each other.")],
    out: Annotated[str, typer.Option("--out", metavar="FILE")],
    store: Runs = None,
) -> None:
    """Write one HTML page, which needs no other file: curves, samples, attempts and settings."""
    from runner.report.page import MAX_RUNS, render

    found, file = {run.folder: run for run in map(Store(store).find, runs)}, Location.of(out)
    if len(found) > MAX_RUNS:
        raise UserError(f"A report holds up to {MAX_RUNS} runs. Find the best with: runner ls --metric loss")
    if file.is_local and os.path.isdir(file.uri):
        raise UserError(f"{out} is a folder. Name a file such as report.html.")
    output = Output.at(out, next(iter(found.values())).cache)
    output.write(render(list(found.values())).encode(errors="replace"))
    print(f"Wrote {redact(out)}", file=sys.stderr if output.is_stream else sys.stdout)


def schema() -> None:
    """Print the manifests' JSON Schema, with the installed plugins, for completion in editors."""
    from runner.manifest.reference import json_schema

    print(json.dumps(json_schema(), indent=1))


def doctor(
    store: Runs = None,
    train: Annotated[
        bool, typer.Option("--train", help="Also train for a few minutes on all devices, and check the results.")
    ] = False,
) -> None:
    """Check the devices, the run store and each launcher. Exits 1 if no run could work."""
    from runner.launch.doctor import check_training, examine

    findings = examine(Store(store))
    for topic, fine, text, needed_for in findings:
        verdict = "ok" if fine else "absent" if needed_for else "BROKEN"
        print(f"{verdict:7} {topic:11} {text}{f' Needed only for {needed_for}.' if needed_for and not fine else ''}")
    usable = all(found.fine or found.needed_for for found in findings)
    if train and next(found.fine for found in findings if found.topic == "devices"):
        usable &= check_training()
    raise typer.Exit(Exit.FINISHED if usable else Exit.FAILED)
