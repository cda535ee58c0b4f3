"""`launch` and `resume`."""

import sys
from typing import Annotated

import typer

from runner.cli.follow import conclude, follow
from runner.cli.options import Detach, ManifestPath, On, RunName, Runs, Set, SetAll
from runner.cli.plan import describe
from runner.launch.submit import Submission, plan_launch, plan_resume
from runner.manifest.resolve import resolve
from runner.processes import StopFlag
from runner.runs.store import Store


def launch(
    manifest: ManifestPath,
    sets: Set = None,
    set_all: SetAll = None,
    on: On = None,
    run_id: Annotated[str | None, typer.Option("--run-id", metavar="ID", help="Default: name and time.")] = None,
    detach: Detach = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print what would be submitted.")] = False,
    store: Runs = None,
) -> None:
    """Resolve, check, start and follow a run. Ctrl-C saves and stops it."""
    spec = resolve(manifest, _with_launcher(sets, on), set_all or [])
    submission = plan_launch(spec, Store(store), run_id)
    if dry_run:
        print(submission.render())
        return
    submission.notes += [line for stage in spec.stages() for line in describe(stage.manifest)]
    _start(submission, detach)


def resume(
    run: RunName,
    sets: Set = None,
    on: On = None,
    detach: Detach = False,
    allow_change: Annotated[
        bool, typer.Option("--allow-change", help="Accept changes to what the run learns: rate, batch, data.")
    ] = False,
    store: Runs = None,
) -> None:
    """Go on from the newest sound checkpoint. The manifest is not needed."""
    found = Store(store).find(run)
    submission = plan_resume(found, _with_launcher(sets, on), allow_change=allow_change)
    if submission:
        _start(submission, detach)
        return
    print(f"{found.id} has finished. To train on, raise its length: --set train.steps=N", file=sys.stderr)
    if detach:
        print(found.id)


def _with_launcher(sets: list[str] | None, on: str | None) -> list[str]:
    return [*(sets or []), *([f"launch.on={on}"] if on else [])]


def _start(submission: Submission, detach: bool) -> None:
    run = submission.run
    print(*submission.notes, f"Run {run.id}, in {run.folder}", sep="\n", file=sys.stderr if detach else sys.stdout)
    stop = StopFlag().listen()
    attempt = submission.submit(detach=detach)
    if detach:
        print(run.id)
        return
    follow(attempt, stop=stop, on_stop=lambda: submission.launcher.interrupt(attempt))
    raise typer.Exit(conclude(run))
