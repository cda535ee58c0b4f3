"""The `launch`, `resume`, `fork`, `job` and `image` commands."""

import os
import secrets
import sys
from typing import Annotated

import typer

from runner.agent.join import enter
from runner.agent.node import Node
from runner.cli.options import Detach, ManifestPath, On, RunName, Runs, Set, SetAll, Step
from runner.cli.plan import describe
from runner.cli.starting import print_dry_run, start, start_sweep
from runner.errors import UserError
from runner.launch.image import in_engine, in_registry, wanted_image
from runner.launch.resuming import length_key
from runner.launch.submit import amended, plan_fork, plan_launch, plan_resume
from runner.manifest.resolve import resolve, resolve_launch, resolve_sweep
from runner.processes import StopFlag
from runner.runs.store import Store

RunId = Annotated[
    str | None,
    typer.Option(
        "--run-id", metavar="ID", help="The new run's id. Default: the manifest's name, the time and a random suffix."
    ),
]
Upgrade = Annotated[
    bool,
    typer.Option(
        "--upgrade", help="Switch to a container image with the current code, and to a script's current folder."
    ),
]


def launch(
    manifest: ManifestPath,
    sets: Set = None,
    set_all: SetAll = None,
    on: On = None,
    run_id: RunId = None,
    detach: Detach = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job without submitting it.")] = False,
    store: Runs = None,
) -> None:
    """Start a run, or a sweep, from a manifest.

    The manifest is validated first, and the run's output is shown until it ends. Ctrl-C saves a checkpoint and stops
    the run.
    """
    spec, *others = specs = resolve_sweep(manifest, _with_launcher(sets, on), set_all or [])
    if others:
        raise typer.Exit(start_sweep(specs, Store(store), run_id, detach=detach, dry_run=dry_run))
    submission = plan_launch(spec, Store(store), run_id)
    if dry_run:
        print_dry_run([submission])
        return
    submission.notes += [line for stage in spec.stages() for line in describe(stage.manifest)]
    raise typer.Exit(start(submission, detach))


def resume(
    run: RunName,
    sets: Set = None,
    set_all: SetAll = None,
    on: On = None,
    detach: Detach = False,
    allow_change: Annotated[
        bool,
        typer.Option(
            "--allow-change", help="Allow changes that affect the result, such as learning rate, batch size or data."
        ),
    ] = False,
    upgrade: Upgrade = False,
    step: Annotated[int | None, typer.Option("--step", help="Roll back to the checkpoint of this step first.")] = None,
    store: Runs = None,
) -> None:
    """Resume a run from its latest valid checkpoint.

    With --step, roll back to an earlier checkpoint. The run stores its settings, so the manifest is not needed.

    A script is started again on the same output folder, from the run's copy of its code. Whether it resumes exactly is
    up to the script.
    """
    found = Store(store).find(run)
    spec = amended(found, _with_launcher(sets, on), set_all or [])
    submission = plan_resume(found, spec, allow_change=allow_change, upgrade=upgrade, step=step)
    if submission:
        raise typer.Exit(start(submission, detach))
    if spec.script:
        hint = "To run it again on the same output folder, add --upgrade, or other arguments and --allow-change."
    else:
        hint = f"To train longer, add: --set {length_key(found)}=N"
    print(f"{found.id} has finished. {hint}", file=sys.stderr)
    if detach:
        print(found.id)


def fork(
    run: RunName,
    step: Step = None,
    sets: Set = None,
    run_id: RunId = None,
    on: On = None,
    detach: Detach = False,
    upgrade: Upgrade = False,
    store: Runs = None,
) -> None:
    """Start a new run from another run's checkpoint.

    The new run keeps the optimizer state and the step count. The parent run is not modified.
    """
    parent = Store(store).find(run)
    parent.require_not_script("runner fork")
    parent.checkpoint(step)
    spec = amended(parent, _with_launcher(sets, on))
    raise typer.Exit(start(plan_fork(parent, spec, Store(store), run_id, step=step, upgrade=upgrade), detach))


def job(
    manifest: ManifestPath,
    run_id: Annotated[str, typer.Option("--run-id", metavar="ID", help="The run to create or resume.")],
    sets: Set = None,
    set_all: SetAll = None,
    store: Runs = None,
) -> None:
    """Run one node inside a container that you started.

    Creates the run if it does not exist, and resumes it otherwise.
    """
    stop, node = StopFlag().listen(), Node.from_environment()
    spec = resolve(manifest, _with_launcher(sets, "external"), set_all or [])
    job_id = os.environ.get("RUNNER_JOB_ID")
    needs_rendezvous = node.replaced or any(stage.manifest.parallel.nodes > 1 for stage in spec.stages())
    if needs_rendezvous and not (job_id and os.environ.get("RUNNER_MASTER_ADDR")):
        raise UserError("Nodes need RUNNER_JOB_ID and RUNNER_MASTER_ADDR to find each other. See k8s/example.yaml.")
    raise typer.Exit(enter(spec, Store(store), run_id, job_id or secrets.token_hex(8), node, stop))


def image(
    manifest: Annotated[
        str | None, typer.Argument(metavar="[MANIFEST]", help="A manifest whose [launch] table configures the image.")
    ] = None,
    sets: Set = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the image's name without building it.")] = False,
) -> None:
    """Build the container image and print its name.

    An image that already exists is not rebuilt. If launch.registry is set, the image is pushed there.
    """
    settings = resolve_sweep(manifest, sets or [])[0].manifest.launch if manifest else resolve_launch(sets or [])
    if dry_run:
        print(wanted_image(settings).name)
    else:
        print(in_registry(settings).for_pods if settings.registry else in_engine(settings).name)


def _with_launcher(sets: list[str] | None, on: str | None) -> list[str]:
    """Return the `--set` options, with `--on` appended as `launch.on`."""
    return [*(sets or []), *([f"launch.on={on}"] if on else [])]
