"""Short jobs that need torch, run for the control half in a process of their own.

The request is JSON on standard input. The answer is JSON in the file that the one argument names, since libraries
print what they like.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import torch

from runner.data.features import LeftOut
from runner.errors import RunnerError
from runner.manifest.kinds import MAIN, ExporterSpec, SamplerSpec
from runner.manifest.runspec import RunSpec
from runner.parallel.world import choose_device
from runner.processes import die_with_parent
from runner.runs.run import Run
from runner.storage import Location
from runner.train.networks import build_network
from runner.train.optimizer import parameter_groups
from runner.train.precision import Formats
from runner.train.sampling import requests
from runner.train.weights import main_weights


def sample(run: str, step: int, sampler: dict[str, Any], out: str) -> dict[str, Any]:
    stored, spec = Run(Location.of(run)), SamplerSpec.model_validate(sampler)
    manifest, checkpoint = stored.latest().spec.manifest, stored.checkpoint(step)
    device = choose_device("auto")
    # The machine that samples need not have what the one that trained had.
    formats = Formats.choose(type(manifest.precision)(), device)
    todo = requests(spec, [(prompt, {}) for prompt in spec.prompts], manifest, checkpoint.state()["assets"], device)
    weights, which = main_weights(checkpoint, spec.weights)
    network = build_network(manifest, MAIN)
    network.load_state_dict(weights)
    network.to(device).eval()
    return {"weights": which, "files": [request.write(network, formats, Location.of(out)) for request in todo]}


def export(run: str, step: int, exporter: str, weights: str, out: str) -> dict[str, Any]:
    stored = Run(Location.of(run))
    checkpoint = stored.checkpoint(step)
    tensors, which = main_weights(checkpoint, weights)
    ExporterSpec.of(exporter).write(
        tensors, stored.latest().spec.manifest, checkpoint.state()["assets"], Location.of(out)
    )
    return {"weights": which, "tensors": len(tensors)}


def check_model(spec: dict[str, Any]) -> list[dict[str, dict[str, int]]]:
    """For each stage and network, the parameters of each top-level part. Nothing is allocated."""
    stages = []
    for stage in RunSpec.load(spec).stages():
        counts: dict[str, dict[str, int]] = {}
        for name, settings in stage.manifest.trained_networks().items():
            with torch.device("meta"):
                network = build_network(stage.manifest, name)
            parameter_groups(name, network, settings.optimizer)
            parts = counts.setdefault(name, {})
            for path, parameter in network.named_parameters():
                part = path.partition(".")[0]
                parts[part] = parts.get(part, 0) + parameter.numel()
        stages.append(counts)
    return stages


def check_data(spec: dict[str, Any]) -> list[list[str]]:
    """For each stage, what encoding every row showed. Nothing is stored."""
    stages = []
    for stage in RunSpec.load(spec).stages():
        manifest, left_out = stage.manifest, LeftOut()
        index = manifest.data.index(manifest.model.columns())
        encoder = manifest.model.row_encoder({}, choose_device("auto"))
        for number in range(len(index.rows)):
            left_out.encode(index, encoder, number)
        usable = left_out.usable(index, manifest.data.max_unreadable)
        stages.append([f"{len(usable)} of {len(index.rows)} rows are usable.", *left_out.notes(index)])
    return stages


def main(answer_file: str) -> None:
    die_with_parent()
    request = json.load(sys.stdin)
    task: Any = {task.__name__: task for task in (sample, export, check_model, check_data)}[request.pop("task")]
    try:
        answer = {"result": task(**request)}
    except (RunnerError, OSError) as error:
        answer = {"error": str(error), "exit_code": getattr(error, "exit_code", 2)}
    Path(answer_file).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
