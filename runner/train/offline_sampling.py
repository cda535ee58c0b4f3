"""`runner sample` in one process: from a run's checkpoint, or from the weights that a manifest starts from."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.init_weights import InitWeights, all_weights, chosen_weights, pretrained_beneath
from runner.distributed.devices import choose_device
from runner.distributed.world import World
from runner.errors import UserError
from runner.hub.assets import Assets, RunAssets
from runner.hub.lora import is_adapter
from runner.hub.weights import ChainedWeights, WeightSource
from runner.models.materialize import MaterializedModel
from runner.models.meta_model import MetaModel
from runner.models.random_init import RandomInit
from runner.parallel.ddp import DDPEngine
from runner.plugin import MAIN, Manifest, SamplerSpec
from runner.runs.outputs import Output
from runner.runs.run import Run
from runner.storage import Location
from runner.train.precision import PrecisionPolicy
from runner.train.sampling import Request, requests


class _Setup:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self.world = manifest, World(choose_device("auto"))
        # The machine that samples need not have what the one that trained had.
        self._formats = PrecisionPolicy.choose(type(manifest.precision)(), self.world.device)
        self.meta_model = MetaModel(manifest, MAIN, self._formats, self.world.sequence)

    def requests(self, spec: SamplerSpec, assets: Assets) -> list[Request]:
        return requests(spec, [(prompt, {}) for prompt in spec.prompts], self._manifest, assets, self.world.device)

    def write(self, todo: Sequence[Request], weights: WeightSource, out: Location) -> list[dict[str, Any]]:
        network: torch.nn.Module = self.meta_model.network.requires_grad_(False).eval()
        MaterializedModel(self.meta_model, DDPEngine(network, self.world), weights).load(weights)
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
    meta_model, world = setup.meta_model, setup.world
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        start = (
            InitWeights.of(parent, manifest.init, manifest, Path(scratch), world) if parent and manifest.init else None
        )
        if start and start.is_encoder:
            raise UserError(f"init.from gives only the {', '.join(start.encoders)}, and no weights to sample from.")
        pretrained, _ = pretrained_beneath(start, [meta_model], manifest, world)
        given = ChainedWeights(*((start.ema, start.weights) if start else ()), pretrained)
        own, buffers = meta_model.changing | meta_model.frozen, meta_model.buffers()
        fresh = {key: meta for key, meta in own.items() if key not in given.meta_tensors and key not in buffers}
        if untrained := [key.partition("/")[2] for key in fresh if not is_adapter(key)]:
            print(f"Note: {len(untrained)} tensors have their initial values, such as {untrained[0]}.")
        todo = setup.requests(spec, start.assets if start else {})
        return {"files": setup.write(todo, ChainedWeights(given, RandomInit(manifest, fresh)), out)}
