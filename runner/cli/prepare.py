"""The `prepare` command."""

from typing import Annotated

import typer

from runner.cli.options import ManifestPath, Runs, Set, SetAll
from runner.errors import UserError
from runner.launch.tasks import run_task
from runner.manifest.resolve import resolve_sweep
from runner.manifest.sweep import distinct
from runner.runs import leases
from runner.runs.probe import require_usable
from runner.runs.store import Store

Processes = Annotated[
    int | None,
    typer.Option(
        "--processes", min=1, max=256, help="Number of encoding processes. Default: one per GPU, or up to 8 on the CPU."
    ),
]


def prepare(
    manifest: ManifestPath, sets: Set = None, set_all: SetAll = None, processes: Processes = None, store: Runs = None
) -> None:
    """Index the data and fill the feature cache.

    Only missing features are encoded, so an interrupted command continues where it stopped. `runner launch` also does
    this before it trains.
    """
    cache, specs = Store(store).cache, resolve_sweep(manifest, sets or [], set_all or [])
    if specs[0].script:
        raise UserError("A script reads its own data, so there is nothing to prepare. Start it with runner launch.")
    require_usable(cache.parent)
    for spec in distinct(specs, ("model", "data")):
        with leases.using(cache):
            reports = run_task("prepare", spec=spec.dump(), cache=cache.uri, processes=processes)
        for stage, lines in zip(spec.stages(), reports, strict=True):
            print(f"{stage.manifest.name}:", *lines, sep="\n  ")
    print(f"The cache is in {cache}.")
