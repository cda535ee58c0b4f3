"""The `sample`, `export` and `eval` commands, which use a run's weights without training."""

import json
import os
import sys
from enum import StrEnum
from typing import Annotated, Any

import typer

from runner.cli.options import Json, RunName, Runs, Step
from runner.credentials import redact
from runner.errors import UserError
from runner.launch import sampling, scoring
from runner.launch.tasks import run_task
from runner.manifest.layers import display_path
from runner.manifest.resolve import resolve, resolve_sampler
from runner.plugin import ExporterSpec, Manifest
from runner.runs.checkpoints import Checkpoint
from runner.runs.outputs import Output
from runner.runs.run import Run
from runner.runs.store import Store
from runner.storage import Location

_DTYPES = {"fp32": "fp32", "float32": "fp32", "bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16"}


class WeightsKind(StrEnum):
    """The values of `--weights`: the exponential moving average, or the weights that the optimizer updates."""

    EMA = "ema"
    LIVE = "live"


Weights = Annotated[
    WeightsKind | None,
    typer.Option("--weights", help="Use the EMA or the live (trained) weights. Default: ema, if the run has an EMA."),
]
Best = Annotated[bool, typer.Option("--best", help="Use the best checkpoint, as ranked by checkpoint.best.")]


def _select_checkpoint(run: Run, step: int | None, best: bool) -> Checkpoint:
    """Return the checkpoint that `--step` or `--best` selects, or the latest one."""
    if best and step is not None:
        raise UserError("Give --step or --best, not both.")
    if best and (step := run.best().step) is None:
        raise UserError(f"{run.id} has no best checkpoint. That requires checkpoint.best and an evaluation.")
    return run.checkpoint(step)


def _output_folder(out: str) -> Location:
    if (folder := Location.of(out)).is_local and os.path.exists(folder.uri) and not os.path.isdir(folder.uri):
        raise UserError(f"--out names a folder, but {out} is a file.")
    return folder


def _modified(file: Location) -> float | None:
    return file.modified() if file.exists() else None


def _is_manifest(name: str, store: Store) -> bool:
    """Return whether `name` is a manifest rather than a run, whose id may also end in ".toml"."""
    return name.endswith(".toml") and not Run(Location.of(name) if "/" in name else store.folder / name).attempts()


def sample(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, or a manifest to sample from its initial weights.")],
    prompts: Annotated[
        list[str], typer.Option("--prompt", metavar="TEXT", help="A prompt. Repeat it for more samples.")
    ],
    out: Annotated[
        str, typer.Option("--out", metavar="DIR", help="Output folder for 0.wav, 1.wav, ... (or .mp4, .png).")
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="KEY=VALUE", help="A setting of the recipe's sampler, such as speaker=theo."),
    ] = None,
    seed: Annotated[int, typer.Option("--seed", min=0, max=2**63 - 1, help="Random seed for sampling.")] = 0,
    step: Step = None,
    weights: Weights = None,
    store: Runs = None,
    best: Best = False,
    sets: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, if RUN is a manifest.")
    ] = None,
    count: Annotated[int, typer.Option("--count", min=1, max=10_000, help="How many samples each prompt gets.")] = 1,
) -> None:
    """Generate samples from prompts.

    The weights come from a run's checkpoint, or are the pretrained weights that a manifest names.
    """
    folder, prompts = _output_folder(out), [prompt for prompt in prompts for _ in range(count)]

    def sampler(manifest: Manifest) -> dict[str, Any]:
        return resolve_sampler(manifest, inputs or [], prompts).dump() | {"seed": seed, "weights": weights or "auto"}

    if _is_manifest(run, Store(store)):
        if step is not None or best or weights:
            raise UserError("--step, --best and --weights choose among a run's checkpoints, but this is a manifest.")
        if (spec := resolve(run, sets or [])).script:
            raise UserError("runner sample needs a [model], but this manifest has a [script]. Sample in the script.")
        manifest = spec.manifest
        result = sampling.from_manifest(manifest, Store(store), sampler(manifest), folder)
        print(f"From the initial weights of {manifest.name}:")
    else:
        found = Store(store).find(run)
        found.require_not_script("runner sample")
        if sets:
            raise UserError("--set changes a manifest, but this is a run. Give the sampler's settings with --input.")
        step, settings = _select_checkpoint(found, step, best).step, sampler(found.latest().spec.manifest)
        result = run_task("sample", run=found.folder.uri, step=step, sampler=settings, out=folder.uri)
        print(f"From the {result['weights']} weights of step {step}:")
    for entry in result["files"]:
        note = f" ({entry['note']})" if entry["note"] else ""
        print(f"{display_path((folder / entry['file']).uri)}  {entry['prompt']!r}{note}")


def export(
    run: RunName,
    out: Annotated[str, typer.Option("--out", metavar="PATH", help="Where to write the weights.")],
    exporter: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help="The exporter to use, such as diffusers, comfyui or peft.")
    ] = "safetensors",
    weights: Weights = None,
    step: Step = None,
    store: Runs = None,
    best: Best = False,
    dtype: Annotated[
        str | None,
        typer.Option("--dtype", metavar="fp32|bf16|fp16", help="The dtype to write. Default: fp32, or bf16 for kohya."),
    ] = None,
) -> None:
    """Export the model's weights for other tools."""
    ExporterSpec.concrete({"type": exporter})
    if dtype is not None and dtype.lower() not in _DTYPES:
        raise UserError(f'--dtype: found "{dtype}". Choose from: fp32, bf16, fp16.')
    found = Store(store).find(run)
    found.require_not_script("runner export")
    ExporterSpec.of(exporter).require_fit(found.latest().spec.manifest)
    checkpoint, output = _select_checkpoint(found, step, best), Output.at(out, found.cache)
    arguments: dict[str, Any] = {"run": found.folder.uri, "step": checkpoint.step, "exporter": exporter}
    arguments |= {"weights": weights or "auto", "dtype": dtype and _DTYPES[dtype.lower()]}
    if output.is_stream:
        # In the worker process, /dev/stdout and /dev/fd/N would refer to other files, so pass it an open descriptor.
        with output.writing() as stream:
            result = run_task("export", descriptors=[stream.fileno()], out=f"/dev/fd/{stream.fileno()}", **arguments)
    else:
        before = _modified(output) if exporter == "comfyui" else None
        result = run_task("export", out=output.uri, **arguments)
        if exporter == "comfyui" and _modified(output) == before:
            # The worker has derived a file name for each of two experts, and printed it.
            out = "the files above"
    wrote = f"Wrote the {result['weights']} weights of step {checkpoint.step}, {result['tensors']} tensors"
    print(f"{wrote}, to {redact(out)}", file=sys.stderr if output.is_stream else sys.stdout)


def evaluate(
    run: RunName,
    step: Step = None,
    data: Annotated[
        str | None, typer.Option("--data", metavar="URI", help="Evaluate on all rows of this dataset instead.")
    ] = None,
    weights: Weights = None,
    best: Best = False,
    sets: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a setting for this evaluation only."),
    ] = None,
    as_json: Json = False,
    store: Runs = None,
    loss_only: Annotated[
        bool, typer.Option("--loss-only", help="Compute only the loss. Skip generation and the sample metrics.")
    ] = False,
    out: Annotated[
        str | None,
        typer.Option("--out", metavar="DIR", help="Output folder for the generated samples and their scores."),
    ] = None,
) -> None:
    """Evaluate a checkpoint without training.

    By default it uses the run's held-out rows. The result is stored with the run.
    """
    found = Store(store).find(run)
    found.require_not_script("runner eval")
    step, folder = _select_checkpoint(found, step, best).step, None if out is None else _output_folder(out)
    result = scoring.evaluate(found, step, data=data, sets=sets or [], weights=weights, loss_only=loss_only, out=folder)
    if as_json:
        summary = {key: result[key] for key in ("step", "weights", "rows", "samples") if key in result}
        print(json.dumps(summary | result["metrics"], indent=2))
        return
    generated = f" and {result['samples']} generated samples" if "samples" in result else ""
    print(f"The {result['weights']} weights of step {result['step']}, on {result['rows']} rows{generated}:")
    for name, value in result["metrics"].items():
        print(f"  {name:{max(map(len, result['metrics']))}}  {'not finite' if value is None else f'{value:.6g}'}")
