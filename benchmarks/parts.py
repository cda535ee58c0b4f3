"""The product's parts, put together in this process, for what a whole launch cannot show."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from runner.data.indexing import build_index
from runner.data.interfaces import Dataset
from runner.data.samples import Samples
from runner.manifest.schema import Manifest
from runner.parallel.pieces import Pieces
from runner.parallel.world import World
from runner.storage import Location
from runner.train.data import Setting, open_data
from runner.train.loader import Loader, Work, counts_of
from runner.train.loop import Loop, StepResult
from runner.train.meter import Meter
from runner.train.networks.ensemble import Ensemble
from runner.train.precision import Formats, Guard, configure_torch
from runner.train.weights.sources import Layered

CPU = torch.device("cpu")


def opened_data(manifest: Manifest, folder: Path) -> tuple[Samples, Dataset]:
    cache = Location.of(folder / "runs/.cache")
    summary = build_index(manifest.data, manifest.model.columns(), cache)
    with contextlib.redirect_stdout(io.StringIO()):
        return open_data(Setting(manifest, summary, {}, cache, folder), World(CPU))


class Noise:
    """Weights of any size in seconds. They are for measuring, not for learning."""

    def __init__(self, outlines: Mapping[str, Tensor]) -> None:
        self.outlines = outlines
        self._values = 0.02 * torch.randn(1 << 24, generator=torch.Generator().manual_seed(0))

    def fill(self, targets: Pieces) -> None:
        for target in targets.values():
            for part in target.values.view(-1).split(len(self._values)):
                part.copy_(self._values[: len(part)])


def largest_loop(manifest: Manifest, device: torch.device) -> Loop:
    """The real loop on random weights, where every row is the model's largest sample."""
    world, formats = World(device), Formats.choose(manifest.precision, device)
    configure_torch(manifest)
    networks = Ensemble(manifest, formats, world)
    networks.place(Noise(networks.frozen))
    trained = {key: piece.values for network in networks.placed.values() for key, piece in network.parameters.items()}
    networks.load(Noise(trained), Layered())
    rows: Any = [manifest.model.largest_sample(manifest.data)]
    order: Any = SimpleNamespace(steps=10**6, rows=lambda step, positions: [0] * len(positions))
    samples: Any = SimpleNamespace(fetching_ahead=lambda later: contextlib.nullcontext())
    loader = Loader(manifest, manifest.objective.build(manifest), rows, order, samples, world)
    guard = Guard(formats, manifest.train)
    return Loop(manifest.seed, loader.objective, networks, loader, formats, guard, world, Meter(device))


def one_step(loop: Loop, work: list[Work] | None = None) -> StepResult:
    work = work or loop.loader[loop.done]
    result = loop.update(loop.accumulate(work, counts_of(work)))
    loop.done += 1
    return result
