"""`check`."""

import json
import sys
from typing import Annotated

import typer

from runner.cli.options import Json, ManifestPath, Runs, Set, SetAll
from runner.cli.plan import describe
from runner.launch.tasks import run_task
from runner.manifest.resolve import resolve


def check(
    manifest: ManifestPath,
    sets: Set = None,
    set_all: SetAll = None,
    data: Annotated[bool, typer.Option("--data", help="Also decode every row, and count the buckets.")] = False,
    model: Annotated[bool, typer.Option("--model", help="Also count parameters and estimate memory.")] = False,
    as_json: Json = False,
    store: Runs = None,
) -> None:
    """Report every mistake at once, then the plan. --json prints the resolved manifest with all defaults."""
    spec = resolve(manifest, sets or [], set_all or [])
    stages = [describe(stage.manifest) for stage in spec.stages()]
    if model:
        for lines, notes in zip(stages, run_task("check_model", spec=spec.dump()), strict=True):
            lines += [f"  {note}" for note in notes]
    if data:
        for lines, notes in zip(stages, run_task("prepare", spec=spec.dump(), cache=None, processes=None), strict=True):
            lines += [f"  {note}" for note in notes]

    unchecked = [*([] if data else ["the data (--data)"]), *([] if model else ["the networks and memory (--model)"])]
    if spec.stages()[0].manifest.init:
        unchecked.append("the weights of init.from")
    closing = f"No mistakes found. Not checked: {', '.join([*unchecked, 'devices'])}."
    print(*(line for lines in stages for line in lines), closing, sep="\n", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print(json.dumps(spec.manifest.dump(), indent=2))
