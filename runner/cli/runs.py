"""The `status`, `logs`, `stop`, `wait` and `metrics` commands."""

import json
import sys
from typing import Annotated

import typer

from runner.cli.follow import additional_advice, follow, output_text, report_outcome, skipped_text
from runner.cli.listing import evaluation_text, loss_of, state_of, steps_of
from runner.cli.options import Json, RunName, Runs
from runner.errors import Exit
from runner.launch import observe
from runner.manifest.layers import display_path
from runner.runs.evaluations import stored_evaluations
from runner.runs.journal import LogReader
from runner.runs.store import Store


def status(run: RunName, as_json: Json = False, store: Runs = None) -> None:
    """Show a run's state, step and checkpoints.

    For a run that has ended, also show why.
    """
    stored = Store(store).find(run)
    found = observe.status_of(stored)
    if stored.latest().record["spec"]["manifest"].get("checkpoint", {}).get("best"):
        best = stored.best()
        found |= {"best": best.step, "best_metric": best.spec.best, "best_value": best.value}
    found["evaluations"], fork = stored_evaluations(stored), found["forked_from"]
    if as_json:
        print(json.dumps(found, indent=2))
        return
    lines = {
        "id": found["id"],
        "state": state_of(found),
        "message": found["message"],
        "script": found.get("script"),
        "step": steps_of(found),
        "loss": loss_of(found),
        "skipped": found["skipped_steps"] and skipped_text(found),
        "diverged": "\n".join(additional_advice(stored, found)),
        "checkpoints": ", ".join(map(str, found["checkpoints"])),
        "best": found.get("best") and f"{found['best']}, with {found['best_metric']} {found['best_value']:.5g}",
        "evaluated": "\n".join(map(evaluation_text, found["evaluations"])),
        "forked from": fork and f"{display_path(fork['run'])}, step {fork['step']}",
        "trains with": ", ".join(f"{key} {str(value).lower()}" for key, value in found.get("choices", {}).items()),
        "output": "script" in found and output_text(stored),
        "job": found["job"] and f"{found['job']['id']} ({found['job']['on']})",
        "image": found["image"] and (found["image"]["digest"] or found["image"]["name"]),
        **{key: found[key] for key in ("attempt", "restarts", "samples", "created", "uri")},
    }
    for label, value in lines.items():
        if value:
            print(f"{label:12} {value}".replace("\n", "\n" + " " * 13))


def logs(
    run: RunName,
    keep_following: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the run ends.")] = False,
    store: Runs = None,
) -> None:
    """Print the logs of all attempts of a run."""
    attempts = Store(store).find(run).attempts()
    for attempt in attempts:
        if len(attempts) > 1:
            print(f"--- attempt {attempt.number} ---")
        if keep_following and attempt is attempts[-1]:
            follow(attempt, bar=False)
        else:
            for line in LogReader(attempt).new_lines():
                print(line)


def stop(run: RunName, store: Runs = None) -> None:
    """Save a checkpoint and stop a run.

    The run first finishes its current step, and this command waits for it. It stays stopped until `runner resume`.
    A script gets SIGTERM, and launch.grace_seconds to save and exit.
    """
    found = Store(store).find(run)
    if not (health := observe.health_of(found.latest())).live:
        print(f"{found.id} is not running: it is {health.state}.")
        return
    observe.wait_for_end(found, stopping=True)
    raise typer.Exit(0 if report_outcome(found) in (Exit.FINISHED, Exit.STOPPED) else Exit.FAILED)


def wait(run: RunName, store: Runs = None) -> None:
    """Wait for a run to end, and exit with its exit code.

    Ctrl-C ends only the wait, not the run.
    """
    found = Store(store).find(run)
    if sys.stdout.isatty() and observe.health_of(found.latest()).live:
        follow(found.latest())
    observe.wait_for_end(found)
    raise typer.Exit(report_outcome(found))


def metrics(run: RunName, store: Runs = None) -> None:
    """Print a run's metrics as JSON Lines.

    Each logged step appears once, even if it was repeated after a resume.
    """
    found, record = Store(store).find(run), None
    for record in found.metric_log():
        print(json.dumps(record))
    if record is None and found.latest().is_script:
        print(f"The script of {found.id} has written no metrics to $RUNNER_METRICS_FILE.", file=sys.stderr)
