"""Runs `runner sample` in one process, from a run's checkpoint or from a manifest's initial weights."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.init_weights import InitWeights, all_weights, checked_pretrained_weights, choose_ema_or_live
from runner.distributed.devices import choose_device
from runner.distributed.world import World
from runner.errors import UserError
from runner.hub.assets import Assets, RunAssets
from runner.hub.lora import is_adapter
from runner.hub.weights import ChainedWeights, WeightSource
from runner.models.materialize import MaterializedModel
from runner.models.meta_model import MetaModel
from runner.models.precision import PrecisionPolicy
from runner.models.random_init import RandomInit
from runner.parallel.ddp import DDPEngine
from runner.plugin import MAIN, Manifest, SamplerSpec
from runner.runs.outputs import Output
from runner.runs.run import Run
from runner.storage import Location
from runner.train.sampling import SampleRequest, build_requests


class _OfflineSampler:
    """The main network on one device. It is allocated only after the prompts have been checked and encoded."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self.world = manifest, World(choose_device("auto"))
        # Use the default precision, since this machine may not support the one that the run trained in.
        self._precision = PrecisionPolicy.choose(type(manifest.precision)(), self.world.device)
        self.meta_model = MetaModel(manifest, MAIN, self._precision, self.world.sequence)

    def build_requests(self, spec: SamplerSpec, assets: Assets) -> list[SampleRequest]:
        return build_requests(
            spec, [(prompt, {}) for prompt in spec.prompts], self._manifest, assets, self.world.device
        )

    def write(self, requests: Sequence[SampleRequest], weights: WeightSource, out: Location) -> list[dict[str, Any]]:
        network: torch.nn.Module = self.meta_model.network.requires_grad_(False).eval()
        MaterializedModel(self.meta_model, DDPEngine(network, self.world), weights).load(weights)
        return [request.write(request.generate(network, self._precision), out) for request in requests]


def from_checkpoint(run: Run, step: int, spec: SamplerSpec, out: str) -> dict[str, Any]:
    """Write a sample for each prompt with a checkpoint's weights."""
    manifest, checkpoint = run.latest().spec.manifest, run.checkpoint(step)
    sampler, which = _OfflineSampler(manifest), choose_ema_or_live(checkpoint, spec.weights)
    requests = sampler.build_requests(spec, RunAssets(checkpoint.state()["assets"], run.folder))
    weights = all_weights(run, checkpoint, which, manifest.lora)
    return {"weights": which, "files": sampler.write(requests, weights, Output.at(out, run.cache))}


def from_manifest(manifest: Manifest, parent: dict[str, Any] | None, spec: SamplerSpec, out: Output) -> dict[str, Any]:
    """Write a sample for each prompt with the weights that a run of this manifest has at step 0. No data is read."""
    sampler = _OfflineSampler(manifest)
    meta_model, world = sampler.meta_model, sampler.world
    with tempfile.TemporaryDirectory(prefix="runner-") as scratch:
        init = None
        if parent and manifest.init:
            init = InitWeights.of(parent, manifest.init, manifest, meta_model, Path(scratch), world)
        if init and init.is_encoder:
            raise UserError(f"init.from gives only the {', '.join(init.encoders)}, and no weights to sample from.")
        pretrained, _ = checked_pretrained_weights(init, [meta_model], manifest, world)
        provided = ChainedWeights(*((init.ema, init.weights) if init else ()), pretrained)
        fresh = {key: meta for key, meta in meta_model.parameters().items() if key not in provided.meta_tensors}
        if untrained := [key.partition("/")[2] for key in fresh if not is_adapter(key)]:
            print(f"Note: {len(untrained)} tensors are randomly initialized, such as {untrained[0]}.")
        requests = sampler.build_requests(spec, init.assets if init else {})
        return {"files": sampler.write(requests, ChainedWeights(provided, RandomInit(manifest, fresh, provided)), out)}
