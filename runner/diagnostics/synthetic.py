"""The real training loop without a run or data: random weights, and the model's largest sample in every row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from runner.manifest.schema import Manifest
from runner.parallel.pieces import Pieces
from runner.parallel.world import World
from runner.train import auto
from runner.train.kernels import configure_torch, set_process_defaults
from runner.train.loader import Loader, Work, counts_of
from runner.train.loop import Loop, StepResult
from runner.train.meter import Meter
from runner.train.networks.ensemble import Ensemble
from runner.train.precision import Formats, Guard
from runner.train.weights.sources import Layered, Source


class Noise:
    """Weights of any size in seconds. They are for measuring, not for learning."""

    def __init__(self, outlines: Mapping[str, Tensor]) -> None:
        self.outlines = outlines
        self._values = 0.02 * torch.randn(1 << 24, generator=torch.Generator().manual_seed(0))

    def fill(self, targets: Pieces) -> None:
        for target in targets.values():
            for part in target.values.view(-1).split(len(self._values)):
                part.copy_(self._values[: len(part)])


def largest_loop(manifest: Manifest, world: World, weights: Callable[[Mapping[str, Tensor]], Source] = Noise) -> Loop:
    set_process_defaults()
    formats = Formats.choose(manifest.precision, world.device)
    manifest = auto.decide(manifest, formats, world)
    configure_torch(manifest)
    networks = Ensemble(manifest, formats, world)
    networks.place(weights(networks.frozen))
    trained = {key: piece.values for network in networks.placed.values() for key, piece in network.parameters.items()}
    networks.load(weights(trained), Layered())
    rows: Any = [manifest.model.largest_sample(manifest.data)]
    order: Any = SimpleNamespace(steps=10**6, rows=lambda step, positions: [0] * len(positions))
    samples: Any = SimpleNamespace(on_the_fly=None, fetching_ahead=lambda later: contextlib.nullcontext())
    loader = Loader(manifest, manifest.objective.build(manifest), rows, order, samples, world)
    guard = Guard(formats, manifest.train)
    return Loop(manifest.seed, loader.objective, networks, loader, formats, guard, world, Meter(world.device))


def one_step(loop: Loop, work: list[Work] | None = None) -> StepResult:
    work = work or loop.loader[loop.done]
    result = loop.update(loop.accumulate(work, counts_of(work)))
    loop.done += 1
    return result
