"""`sample` and `export`."""

import os
from enum import StrEnum
from typing import Annotated

import typer

from runner.cli.options import RunName, Runs, Step
from runner.errors import UserError
from runner.launch.tasks import run_task
from runner.manifest.kinds import ExporterSpec
from runner.manifest.layers import shown
from runner.manifest.resolve import resolve_sampler
from runner.runs.checkpoints import Checkpoint
from runner.runs.run import Run
from runner.runs.store import Store
from runner.storage import Location


class Which(StrEnum):
    EMA = "ema"
    LIVE = "live"


Weights = Annotated[Which | None, typer.Option("--weights", help="Default: the EMA, where the run has one.")]
Best = Annotated[bool, typer.Option("--best", help="Use the checkpoint that checkpoint.best chose.")]


def _checkpoint(run: Run, step: int | None, best: bool) -> Checkpoint:
    if best and step is not None:
        raise UserError("Give --step or --best, not both.")
    if best and (step := run.best().step) is None:
        raise UserError(f"{run.id} has no best checkpoint. That takes checkpoint.best, and an evaluation.")
    return run.checkpoint(step)


def sample(
    run: RunName,
    prompts: Annotated[list[str], typer.Option("--prompt", metavar="TEXT", help="Once for each sample.")],
    out: Annotated[str, typer.Option("--out", metavar="DIR", help="Gets 0.wav, 1.wav, ... or .mp4 or .png.")],
    inputs: Annotated[
        list[str] | None, typer.Option("--input", metavar="KEY=VALUE", help="The recipe's, such as speaker=theo.")
    ] = None,
    seed: Annotated[int, typer.Option("--seed", min=0, max=2**63 - 1)] = 0,
    step: Step = None,
    weights: Weights = None,
    store: Runs = None,
    best: Best = False,
) -> None:
    """Write one sample for each prompt."""
    found, folder = Store(store).find(run), Location.of(out)
    checkpoint = _checkpoint(found, step, best)
    if folder.is_local and os.path.isfile(folder.uri):
        raise UserError(f"--out names a folder, but {out} is a file.")
    sampler = resolve_sampler(found.latest().spec.manifest, inputs or []).dump()
    sampler |= {"prompts": prompts, "seed": seed, "weights": weights or "auto"}
    result = run_task("sample", run=found.folder.uri, step=checkpoint.step, sampler=sampler, out=folder.uri)
    print(f"From the {result['weights']} weights of step {checkpoint.step}:")
    for entry in result["files"]:
        note = f" ({entry['note']})" if entry["note"] else ""
        print(f"{shown((folder / entry['file']).uri)}  {entry['prompt']!r}{note}")


def export(
    run: RunName,
    out: Annotated[str, typer.Option("--out", metavar="PATH")],
    exporter: Annotated[str, typer.Option("--format", metavar="FORMAT")] = "safetensors",
    weights: Weights = None,
    step: Step = None,
    store: Runs = None,
    best: Best = False,
) -> None:
    """Write the model's weights for other tools."""
    ExporterSpec.concrete({"type": exporter})
    found = Store(store).find(run)
    ExporterSpec.of(exporter).require_fit(found.latest().spec.manifest)
    checkpoint = _checkpoint(found, step, best)
    arguments = {"exporter": exporter, "weights": weights or "auto", "out": Location.of(out).uri}
    result = run_task("export", run=found.folder.uri, step=checkpoint.step, **arguments)
    print(f"Wrote the {result['weights']} weights of step {checkpoint.step}, {result['tensors']} tensors, to {out}")
