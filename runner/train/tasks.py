"""Short jobs that need torch, which the command line runs in a subprocess so that it never imports torch itself.

The request is JSON on standard input. The result is written as JSON to the file that the only argument names, because
libraries print to standard output.
"""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.imported_adapter import ImportedAdapter
from runner.checkpoint.init_weights import (
    all_weights,
    choose_ema_or_live,
    inherited_base,
    open_on_each_node,
    trained_weights,
)
from runner.checkpoint.names import of_main
from runner.credentials import redact
from runner.distributed.world import World
from runner.errors import RunnerError, UserError, exit_code_of
from runner.hub.weights import DTYPES, CastWeights
from runner.manifest.runspec import RunSpec
from runner.plugin import ExporterSpec, SamplerSpec
from runner.processes import die_with_parent
from runner.runs.outputs import Output
from runner.runs.run import Run
from runner.storage import Location
from runner.streams import ignore_closed_output
from runner.train.data import prepare
from runner.train.kernels import set_process_defaults
from runner.train.offline_sampling import from_checkpoint, from_manifest


def sample(run: str, step: int, sampler: dict[str, Any], out: str) -> dict[str, Any]:
    """Generate samples from a run's checkpoint."""
    return from_checkpoint(Run(Location.of(run)), step, SamplerSpec.model_validate(sampler), out)


def sample_published(
    spec: dict[str, Any], parent: dict[str, Any] | None, sampler: dict[str, Any], out: str, cache: str
) -> dict[str, Any]:
    """Generate samples from a manifest's initial weights, without a run."""
    folder = Output.at(out, Location.of(cache))
    return from_manifest(RunSpec.load(spec).manifest, parent, SamplerSpec.model_validate(sampler), folder)


def export(run: str, step: int, exporter: str, weights: str, out: str, dtype: str | None = None) -> dict[str, Any]:
    """Write a checkpoint's main network in an exporter's format."""
    stored = Run(Location.of(run))
    checkpoint = stored.checkpoint(step)
    which = choose_ema_or_live(checkpoint, weights)
    spec, manifest = ExporterSpec.of(exporter), stored.latest().spec.manifest
    if spec.takes_adapters(manifest):
        source = of_main(trained_weights(stored, checkpoint, which))
        if base := inherited_base(stored):
            print(
                f"Warning: this adapter was trained on top of the weights of {redact(base)}, and does not contain "
                "them. Apply it to those, or export the whole network with --format safetensors.",
                file=sys.stderr,
            )
    else:
        source = of_main(all_weights(stored, checkpoint, which, lora=None))
    if dtype:
        source = CastWeights(source, DTYPES[dtype])
    spec.write(source, manifest, checkpoint.state()["assets"], Output.at(out, stored.cache))
    return {"weights": which, "tensors": len(source.meta_tensors)}


def adapter_settings(spec: dict[str, Any]) -> dict[str, Any] | None:
    """Return the values of the spec's open `[lora]` keys from the file in `init.from`. None if it holds no adapter."""
    stage = RunSpec.load(spec)
    assert stage.manifest.init
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        try:
            source, world = Location.of(stage.manifest.init.source), World(torch.device("cpu"))
            adapter = ImportedAdapter.read(
                open_on_each_node(source, Path(scratch, "copy"), world), stage.manifest.model
            )
            return adapter.settings(stage.manifest, stage.open_lora_keys) if adapter else None
        except UserError as error:
            raise UserError(f"init.from: {error}") from error


def check_model(spec: dict[str, Any]) -> list[list[str]]:
    """Return lines that give each stage's parameter counts and estimated memory. No weights are allocated."""
    from runner.train.memory.report import describe

    return [describe(stage) for stage in RunSpec.load(spec).stages()]


def score(**arguments: Any) -> dict[str, Any]:
    """Evaluate a checkpoint. See `offline_evaluation.score`."""
    from runner.train import offline_evaluation

    return offline_evaluation.score(**arguments)


def main(answer_file: str) -> None:
    die_with_parent()
    ignore_closed_output()
    set_process_defaults()
    request = json.load(sys.stdin)
    tasks = (sample, sample_published, export, score, adapter_settings, check_model, prepare)
    task: Any = {task.__name__: task for task in tasks}[request.pop("task")]
    try:
        answer = {"result": task(**request)}
    except (RunnerError, OSError) as error:
        answer = {"error": str(error), "exit_code": exit_code_of(error)}
    Path(answer_file).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
