"""The `check` command."""

import json
import sys
from typing import Annotated

import typer

from runner.cli.options import Json, ManifestPath, Runs, Set, SetAll
from runner.cli.plan import describe
from runner.credentials import redact
from runner.errors import UserError
from runner.launch.adapter_settings import completed_from_file
from runner.launch.script_folder import pack
from runner.launch.secrets import exported, withhold
from runner.launch.tasks import run_task
from runner.manifest.resolve import resolve_sweep
from runner.manifest.runspec import RunSpec
from runner.manifest.sweep import distinct
from runner.runs.comparison import differing
from runner.runs.store import Store


def check(
    manifest: ManifestPath,
    sets: Set = None,
    set_all: SetAll = None,
    data: Annotated[bool, typer.Option("--data", help="Also decode every row and count rows per bucket.")] = False,
    model: Annotated[bool, typer.Option("--model", help="Also count parameters and estimate memory.")] = False,
    as_json: Json = False,
    store: Runs = None,
) -> None:
    """Validate a manifest and print its training plan.

    All errors are reported together. With --json, print the resolved manifest, including all defaults.
    """
    specs = resolve_sweep(manifest, sets or [], set_all or [])
    notes: list[str] = []
    if specs[0].script and (data or model):
        raise UserError(f"A script loads its own data and model, so remove {'--data' if data else '--model'}.")
    for script in filter(None, (spec.script for spec in specs)):
        notes += [note for note in pack(script, Store(store).folder).notes if note not in notes]
    for number, spec in enumerate(specs if model else ()):
        with exported(spec.manifest.launch.env):
            specs[number], found = completed_from_file(spec)
        notes += [note for note in found if note not in notes]
    # The runs of a sweep need separate checks only if they differ in these tables.
    relevant_tables = ("model", "data", "train", "lora", "precision", "parallel") if model or data else ()
    lines = [
        line for spec in distinct(specs, relevant_tables) for line in _plan_and_checks(spec, model=model, data=data)
    ]
    if len(specs) > 1:
        lines.append(f"A sweep of {len(specs)} runs, over {', '.join(differing([s.manifest for s in specs]))}.")

    unchecked = _unchecked(specs[0], model=model, data=data)
    summary = f"No errors found. Not checked: {', '.join([*unchecked, 'devices'])}."
    print(*notes, *lines, summary, sep="\n", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        resolved = [redact(withhold(spec)[0].manifest.dump()) for spec in specs]
        print(json.dumps(resolved if len(specs) > 1 else resolved[0], indent=2))


def _unchecked(spec: RunSpec, *, model: bool, data: bool) -> list[str]:
    if spec.script:
        return ["the script's code and arguments"]
    unchecked = [
        *([] if data else ["the data (--data)"]),
        *([] if model else ["the model and its memory use (--model)"]),
    ]
    first_stage = spec.stages()[0].manifest
    if first_stage.model.is_pretrained:
        unchecked.append("the pretrained weights")
    if first_stage.init:
        unchecked.append("the weights of init.from")
    return unchecked


def _plan_and_checks(spec: RunSpec, *, model: bool, data: bool) -> list[str]:
    """Return the plan of every stage, followed by the results of the requested model and data checks."""
    stages = [describe(stage.manifest) for stage in spec.stages()]
    reports = [run_task("check_model", spec=spec.dump())] if model else []
    reports += [run_task("prepare", spec=spec.dump(), cache=None, processes=None)] if data else []
    for report in reports:
        for lines, notes in zip(stages, report, strict=True):
            lines += [f"  {note}" for note in notes]
    return [line for lines in stages for line in lines]
