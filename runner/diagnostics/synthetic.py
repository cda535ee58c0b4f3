"""The real training loop without a run or data: random weights, and the model's largest sample in every row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from runner.distributed.shards import Shards
from runner.distributed.world import World
from runner.hub.weights import ChainedWeights, WeightSource
from runner.plugin import Manifest
from runner.train import auto
from runner.train.kernels import configure_torch, set_process_defaults
from runner.train.loader import LoadedMicroBatch, Loader, counts_of
from runner.train.loop import Loop, StepResult
from runner.train.meter import Meter
from runner.train.model_set import ModelSet
from runner.train.precision import LossScaler, PrecisionPolicy


class Noise:
    """Weights of any size in seconds. They are for measuring, not for learning."""

    def __init__(self, meta_tensors: Mapping[str, Tensor]) -> None:
        self.meta_tensors = meta_tensors
        self._values = 0.02 * torch.randn(1 << 24, generator=torch.Generator().manual_seed(0))

    def fill(self, targets: Shards) -> None:
        for target in targets.values():
            for part in target.values.view(-1).split(len(self._values)):
                part.copy_(self._values[: len(part)])


def largest_loop(
    manifest: Manifest, world: World, weights: Callable[[Mapping[str, Tensor]], WeightSource] = Noise
) -> Loop:
    set_process_defaults()
    formats = PrecisionPolicy.choose(manifest.precision, world.device)
    manifest = auto.decide(manifest, formats, world)
    configure_torch(manifest)
    networks = ModelSet(manifest, formats, world)
    networks.place(weights(networks.frozen))
    trained = {
        key: shard.values for network in networks.materialized.values() for key, shard in network.parameters.items()
    }
    networks.load(weights(trained), ChainedWeights())
    rows: Any = [manifest.model.largest_sample(manifest.data)]
    order: Any = SimpleNamespace(steps=10**6, rows=lambda step, positions: [0] * len(positions))
    samples: Any = SimpleNamespace(on_the_fly=None, fetching_ahead=lambda later: contextlib.nullcontext())
    loader = Loader(manifest, manifest.objective.build(manifest), rows, order, samples, world)
    loss_scaler = LossScaler(formats, manifest.train)
    return Loop(manifest.seed, loader.objective, networks, loader, formats, loss_scaler, world, Meter(world.device))


def one_step(loop: Loop, work: list[LoadedMicroBatch] | None = None) -> StepResult:
    work = work or loop.loader[loop.done]
    result = loop.update(loop.accumulate(work, counts_of(work)))
    loop.done += 1
    return result
