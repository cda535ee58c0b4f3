"""The real training loop without a run or a dataset: random weights, and the model's largest sample in every row."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.load import TrainedWeights
from runner.data.order import Order
from runner.data.prepared import IndexedData
from runner.distributed.shards import Shards
from runner.distributed.world import World
from runner.hub.weights import WeightSource
from runner.models.meta_model import build_meta_models, frozen_tensors
from runner.models.precision import PrecisionPolicy
from runner.plugin import Dataset, Manifest
from runner.train import auto
from runner.train.kernels import configure_torch, set_process_defaults
from runner.train.loader import LoadedMicroBatch, Loader, local_counts
from runner.train.loop import Loop, StepResult
from runner.train.meter import Meter
from runner.train.model_set import ModelSet
from runner.train.precision import LossScaler


class TiledRandomWeights:
    """Fills weights of any size in seconds by repeating one random tensor. They suit measurements, not learning."""

    def __init__(self, meta_tensors: Mapping[str, Tensor]) -> None:
        self.meta_tensors = meta_tensors
        self._values = 0.02 * torch.randn(1 << 24, generator=torch.Generator().manual_seed(0))

    def fill(self, targets: Shards) -> None:
        for target in targets.values():
            for part in target.values.view(-1).split(len(self._values)):
                part.copy_(self._values[: len(part)])


class _ConstantDataset(Dataset):
    """Returns the same sample for every row."""

    def __init__(self, sample: Any) -> None:
        self._sample = sample

    def __getitem__(self, row: int) -> Any:
        return self._sample


class _ConstantOrder(Order):
    """Picks row 0 for every position, for more steps than any measurement takes."""

    def __init__(self) -> None:
        self.steps = 10**6

    def rows(self, step: int, positions: range) -> list[int]:
        return [0] * len(positions)


class _NoFiles(IndexedData):
    """Data that has nothing to encode or download."""

    def __init__(self) -> None:
        self.on_the_fly = None

    @contextlib.contextmanager
    def fetching_ahead(self, later: Callable[[], list[int]]) -> Iterator[None]:
        yield


def synthetic_loop(
    manifest: Manifest, world: World, weights: Callable[[Mapping[str, Tensor]], WeightSource] = TiledRandomWeights
) -> Loop:
    """Build the loop for a manifest. `weights` makes a source for the given meta tensors."""
    set_process_defaults()
    precision = PrecisionPolicy.choose(manifest.precision, world.device)
    manifest = auto.decide(manifest, precision, world)
    configure_torch(manifest)
    meta_models = build_meta_models(manifest, precision, world.sequence)
    networks = ModelSet(
        manifest=manifest, meta_models=meta_models, frozen_weights=weights(frozen_tensors(meta_models)), world=world
    )
    parameters = {key: meta for model in meta_models.values() for key, meta in model.parameters().items()}
    networks.load(TrainedWeights(weights=weights(parameters)))
    loader = Loader(
        manifest=manifest,
        objective=manifest.objective.build(manifest),
        dataset=_ConstantDataset(manifest.model.largest_sample(manifest.data)),
        order=_ConstantOrder(),
        data=_NoFiles(),
        world=world,
    )
    return Loop(
        seed=manifest.seed,
        objective=loader.objective,
        networks=networks,
        loader=loader,
        precision=precision,
        loss_scaler=LossScaler(precision, manifest.train),
        world=world,
        meter=Meter(world.device),
    )


def one_step(loop: Loop, micro_batches: list[LoadedMicroBatch] | None = None) -> StepResult:
    """Run one training step without callbacks, on the given micro-batches or else on the loader's next ones."""
    micro_batches = micro_batches or loop.loader[loop.steps_done]
    result = loop.update(loop.accumulate(micro_batches, local_counts(micro_batches)))
    loop.steps_done += 1
    return result
