"""`sample`, `export` and `eval`."""

import json
import os
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from runner.cli.options import Json, RunName, Runs, Step
from runner.credentials import redact
from runner.errors import UserError
from runner.launch import scoring
from runner.launch.tasks import run_task
from runner.manifest.kinds import ExporterSpec
from runner.manifest.layers import shown
from runner.manifest.resolve import resolve_sampler
from runner.runs.checkpoints import Checkpoint
from runner.runs.outputs import Output
from runner.runs.run import Run
from runner.runs.store import Store
from runner.storage import Location

_DTYPES = {"fp32": "fp32", "float32": "fp32", "bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}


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
    if folder.is_local and os.path.exists(folder.uri) and not os.path.isdir(folder.uri):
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
    dtype: Annotated[
        str | None, typer.Option("--dtype", metavar="fp32|bf16|fp16", help="Default: fp32, and bf16 for kohya.")
    ] = None,
) -> None:
    """Write the model's weights for other tools."""
    ExporterSpec.concrete({"type": exporter})
    if dtype is not None and dtype.lower() not in _DTYPES:
        raise UserError(f'--dtype: found "{dtype}". Choose from: fp32, bf16, fp16.')
    found = Store(store).find(run)
    ExporterSpec.of(exporter).require_fit(found.latest().spec.manifest)
    checkpoint, output = _checkpoint(found, step, best), Output.at(out, found.cache)
    arguments: dict[str, Any] = {"run": found.folder.uri, "step": checkpoint.step, "exporter": exporter}
    arguments |= {"weights": weights or "auto", "dtype": dtype and _DTYPES[dtype.lower()]}
    if output.is_stream:
        # /dev/stdout and /dev/fd/N would mean something else in the worker.
        with output.writing() as stream:
            result = run_task("export", descriptors=[stream.fileno()], out=f"/dev/fd/{stream.fileno()}", **arguments)
    else:
        result = run_task("export", out=output.uri, **arguments)
    wrote = f"Wrote the {result['weights']} weights of step {checkpoint.step}, {result['tensors']} tensors"
    print(f"{wrote}, to {redact(out)}", file=sys.stderr if output.is_stream else sys.stdout)


def evaluate(
    run: RunName,
    step: Step = None,
    data: Annotated[str | None, typer.Option("--data", metavar="URI", help="Score all of its rows instead.")] = None,
    weights: Weights = None,
    best: Best = False,
    sets: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="For this score alone.")] = None,
    as_json: Json = False,
    store: Runs = None,
) -> None:
    """Score a checkpoint on the held-out rows or other data, without training. The result is stored with the run."""
    found = Store(store).find(run)
    result = scoring.evaluate(found, _checkpoint(found, step, best).step, data=data, sets=sets or [], weights=weights)
    if as_json:
        print(json.dumps({key: result[key] for key in ("step", "weights", "rows")} | result["metrics"], indent=2))
        return
    print(f"The {result['weights']} weights of step {result['step']}, on {result['rows']} rows:")
    for name, value in result["metrics"].items():
        print(f"  {name:{max(map(len, result['metrics']))}}  {'not finite' if value is None else f'{value:.6g}'}")
