"""`runner sample` in one process: from a run's checkpoint, or from the weights that a manifest starts from."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from runner.data.interfaces import Assets
from runner.errors import UserError
from runner.manifest.kinds import MAIN, SamplerSpec
from runner.manifest.schema import Manifest
from runner.parallel.ddp import DDPEngine
from runner.parallel.devices import choose_device
from runner.parallel.world import World
from runner.runs.outputs import Output
from runner.runs.run import Run
from runner.storage import Location
from runner.train.networks.adapters import is_adapter
from runner.train.networks.blueprint import Blueprint
from runner.train.networks.placed import Placed
from runner.train.precision import Formats
from runner.train.sampling import Request, requests
from runner.train.weights.fresh import Fresh
from runner.train.weights.kept import RunAssets
from runner.train.weights.sources import Layered, Source
from runner.train.weights.start import Start, all_weights, chosen_weights, pretrained_beneath


class _Setup:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self.world = manifest, World(choose_device("auto"))
        # The machine that samples need not have what the one that trained had.
        self._formats = Formats.choose(type(manifest.precision)(), self.world.device)
        self.blueprint = Blueprint(manifest, MAIN, self._formats, self.world.sequence)

    def requests(self, spec: SamplerSpec, assets: Assets) -> list[Request]:
        return requests(spec, [(prompt, {}) for prompt in spec.prompts], self._manifest, assets, self.world.device)

    def write(self, todo: Sequence[Request], weights: Source, out: Location) -> list[dict[str, Any]]:
        network: torch.nn.Module = self.blueprint.network.requires_grad_(False).eval()
        Placed(self.blueprint, DDPEngine(network, self.world), weights).load(weights)
        return [request.write(request.generate(network, self._formats), out) for request in todo]


def from_checkpoint(run: Run, step: int, spec: SamplerSpec, out: str) -> dict[str, Any]:
    manifest, checkpoint = run.latest().spec.manifest, run.checkpoint(step)
    setup, which = _Setup(manifest), chosen_weights(checkpoint, spec.weights)
    todo = setup.requests(spec, RunAssets(checkpoint.state()["assets"], run.folder))
    weights = all_weights(run, checkpoint, which, manifest.lora)
    return {"weights": which, "files": setup.write(todo, weights, Output.at(out, run.cache))}


def from_manifest(manifest: Manifest, parent: dict[str, Any] | None, spec: SamplerSpec, out: Output) -> dict[str, Any]:
    """From `init.from` over the pretrained weights: what a run of this manifest has at step 0. No data is read."""
    setup = _Setup(manifest)
    blueprint, world = setup.blueprint, setup.world
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        start = Start.of(parent, manifest.init, manifest, Path(scratch), world) if parent and manifest.init else None
        if start and start.is_encoder:
            raise UserError(f"init.from gives only the {', '.join(start.encoders)}, and no weights to sample from.")
        pretrained, _ = pretrained_beneath(start, [blueprint], manifest, world)
        given = Layered(*((start.ema, start.weights) if start else ()), pretrained)
        own, buffers = blueprint.changing | blueprint.frozen, blueprint.buffers()
        fresh = {key: meta for key, meta in own.items() if key not in given.outlines and key not in buffers}
        if untrained := [key.partition("/")[2] for key in fresh if not is_adapter(key)]:
            print(f"Note: {len(untrained)} tensors have their initial values, such as {untrained[0]}.")
        todo = setup.requests(spec, start.assets if start else {})
        return {"files": setup.write(todo, Layered(given, Fresh(manifest, fresh)), out)}
